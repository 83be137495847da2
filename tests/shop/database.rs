//! Databases that are not as a role needs them.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
};

use nix::sys::signal::Signal;
use serde_json::json;
use sqlx::{Connection, PgConnection};
use txshop_protocol::Code;
use txshop_runtime::db::Connections;

use crate::harness::*;

/// Gives the path of the server's certificate, which is for `localhost`.
async fn turn_tls_on(shop: &Shop) -> String {
    let (data, certified) =
        (shop.dir().join("postgres/data"), rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap());
    for (name, pem) in [("server.crt", certified.cert.pem()), ("server.key", certified.signing_key.serialize_pem())] {
        fs::write(data.join(name), pem).unwrap();
        fs::set_permissions(data.join(name), fs::Permissions::from_mode(0o600)).unwrap();
        chown(data.join(name), Some(fs::metadata(&data).unwrap().uid()), None).unwrap();
    }
    shop.sql("postgres", "ALTER SYSTEM SET ssl = on").await;
    shop.signal("postgres", Signal::SIGHUP).unwrap();
    let encrypted = shop.database_url("postgres").replace("disable", "require");
    until("it speaks TLS", async || PgConnection::connect(&encrypted).await.is_ok()).await;
    data.join("server.crt").display().to_string()
}

#[tokio::test]
async fn a_shop_runs_on_someone_elses_server_over_verified_tls() {
    with_shop(&[], async |host| {
        // Like a managed server's, this login is no superuser.
        host.sql("postgres", "CREATE ROLE admin LOGIN CREATEROLE CREATEDB PASSWORD 'secret'").await;
        let port = reqwest::Url::parse(&host.database_url("postgres")).unwrap().port().unwrap();
        let untrusting = format!("postgres://admin:secret@localhost:{port}/postgres?sslmode=verify-full");
        let trusting = format!("{untrusting}&sslrootcert={}", turn_tls_on(host).await);

        let dir = tempfile::tempdir().unwrap();
        for (url, cause) in
            [(untrusting, "certificate"), (format!("{trusting}&channel_binding=require"), "channel_binding")]
        {
            let (ok, _, errors) =
                run(txshop(&["up", "--port=0", "--postgres-url", &url, "--data-dir", dir.path().to_str().unwrap()]))
                    .await;
            assert!(!ok && errors.contains(cause) && !errors.contains("secret"), "{errors}");
        }
        with_shop(&["--postgres-url", &trusting, "--database-prefix=managed"], async |guest| {
            assert_eq!(guest.order("xa", &[PATIENT], &guest.goods(1, 100).await.basket()).await.status, 201);
            let sessions = "pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename LIKE 'managed%' AND";
            assert!(host.count("postgres", &format!("{sessions} ssl")).await >= 4);
            assert_eq!(host.count("postgres", &format!("{sessions} NOT ssl")).await, 0);
        })
        .await;
    })
    .await;
}

#[tokio::test]
async fn a_role_stops_at_once_on_a_database_that_waiting_cannot_mend() {
    with_shop(&[], async |shop| {
        let (right, wrong) = (turn_tls_on(shop).await, shop.dir().join("other.crt"));
        fs::write(&wrong, rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap().cert.pem()).unwrap();
        shop.sql("postgres", "CREATE DATABASE latin OWNER txshop_stock TEMPLATE template0 ENCODING 'LATIN1'").await;
        let url = shop.database_url("stock");
        let with = |settings: &str| url.replace("sslmode=disable", settings);
        let cases = [
            (with(&format!("sslmode=require&sslrootcert={}", wrong.display())), "certificate"),
            (with(&format!("sslmode=verify-full&sslrootcert={right}")), "certificate"),
            (with("sslmode=require&sslrootcert=/no/such.pem"), "cannot read the file in sslrootcert"),
            (with("channel_binding=require"), "\"channel_binding\""),
            (with("target_session_attrs=standby"), "a server that it can write to"),
            (with("password=guess"), "password authentication failed"),
            (url.replace("/txshop_stock?", "/latin?"), "encoding LATIN1"),
        ];
        for (url, cause) in cases {
            let (ok, _, errors) = run(shop.serve("stock", &["--port=0", "--database-url", &url])).await;
            assert!(!ok && errors.contains(cause) && !errors.contains("guess"), "{errors}");
        }
        // As in libpq, this checks the issuer and not the name.
        let verified = with(&format!("sslmode=require&sslrootcert={right}&application_name=mine"));
        let _stock = shop.replica("stock", &["--database-url", &verified]).await;
        assert!(shop.count("postgres", "pg_stat_activity WHERE application_name = 'mine'").await > 0);
    })
    .await;
}

#[tokio::test]
async fn a_role_that_cannot_write_is_not_ready_and_keeps_no_read_only_session() {
    with_shop(&[], async |shop| {
        let restock = async || shop.post("/products/pen/restock", &[], &json!({"quantity": 1})).await.status;
        let reconnect = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'txshop_stock'";
        // Sessions that start now stay read-only, like those on the old primary of a failover.
        shop.sql("postgres", "ALTER DATABASE txshop_stock SET default_transaction_read_only = on").await;
        shop.sql("postgres", reconnect).await;
        shop.until_not_ready("stock", "read-only").await;
        assert_eq!(restock().await, 503);
        shop.sql("postgres", "ALTER DATABASE txshop_stock RESET default_transaction_read_only").await;
        shop.until_ready("stock").await;
        assert_eq!(restock().await, 200);

        // These are writable sessions that stop being so.
        shop.sql("postgres", "ALTER SYSTEM SET default_transaction_read_only = on").await;
        shop.signal("postgres", Signal::SIGHUP).unwrap();
        for role in ROLES {
            shop.until_not_ready(role, "read-only").await;
        }
        shop.sql("postgres", "ALTER SYSTEM RESET default_transaction_read_only").await;
        shop.signal("postgres", Signal::SIGHUP).unwrap();
        shop.until_ready("stock").await;
        assert_eq!(restock().await, 200);
    })
    .await;
}

#[tokio::test]
async fn a_connection_that_was_in_use_when_the_others_were_dropped_is_not_kept() {
    with_shop(&[], async |shop| {
        let pool = Connections::from(&shop.database("postgres").unwrap()).reserve(2);
        let backend = async || sqlx::query_scalar::<_, i32>("SELECT pg_backend_pid()").fetch_one(&pool).await.unwrap();
        let first = backend().await;
        assert_eq!(backend().await, first);
        let ((in_use, turn), (broken, its_turn)) = (pool.acquire().await.unwrap(), pool.acquire().await.unwrap());
        its_turn.give_back(broken, Some(Code::Unavailable)).await;
        turn.give_back(in_use, None).await;
        let second = backend().await;
        assert_ne!(second, first);
        assert_eq!(backend().await, second);
    })
    .await;
}
