//! Who may call what.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
};

use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::json;
use sqlx::{Connection, PgConnection};

use crate::harness::*;

#[tokio::test]
async fn without_a_token_foreign_pages_and_hosts_are_refused() {
    with_shop(&["--no-lab"], async |shop| {
        let basket = json!({"customer": "alice", "items": [{"sku": "book", "quantity": 1}]});
        for header in [
            ("origin", "https://elsewhere.example"),
            ("origin", "null"),
            ("sec-fetch-site", "cross-site"),
            ("host", "elsewhere.example"),
        ] {
            for target in ["/orders", "stock/tcc/try"] {
                assert_eq!(shop.post(target, &[header], &basket).await.brief(), "403 forbidden", "{header:?}");
            }
        }
        assert_eq!(shop.post("/orders", &[("origin", &shop.url("coordinator"))], &basket).await.status, 201);
        assert_eq!(shop.order("none", &[], &basket).await.brief(), "400 lab_only");
        assert_eq!(shop.order("tcc", &[("x-tx-fault", "stock.try=crash")], &basket).await.brief(), "400 lab_only");

        let trespass = shop.part("stock").unwrap().database_url.replace("/txshop_stock?", "/txshop_payment?");
        assert!(PgConnection::connect(&trespass).await.unwrap_err().to_string().contains("permission denied"));
    })
    .await;
}

#[tokio::test]
async fn a_role_refuses_to_listen_beyond_loopback_without_a_token() {
    for arguments in [&["serve", "stock", "--database-url=postgres://127.0.0.1/unused"][..], &["up"]] {
        let (ok, _, errors) = run(txshop(&[arguments, &["--host=0.0.0.0"]].concat())).await;
        assert!(!ok && errors.contains("refusing to listen"), "{errors}");
    }
}

#[tokio::test]
async fn clients_and_services_have_different_tokens_and_neither_is_logged() {
    let shop = Shop::start(txshop(&["up", "--log=debug"]), Some("client-secret")).await;
    let service_token = shop.part("stock").unwrap().token.unwrap();
    let status = async |method: Method, target: &str, token: &str| {
        Reply::of(shop.request(method, target).bearer_auth(token)).await.status
    };
    for target in ["/orders", "/metrics", "/openapi.json", "/products/book", "/audit"] {
        assert_eq!(shop.get(target).await.status, 401);
        assert_eq!(
            (status(Method::GET, target, &service_token).await, status(Method::GET, target, "client-secret").await),
            (401, 200)
        );
    }
    for target in ["stock/tcc/cancel", "payment/batch", "/internal/verdict"] {
        assert_eq!(
            (status(Method::POST, target, "client-secret").await, status(Method::POST, target, &service_token).await),
            (401, 400)
        );
    }
    for target in ["/", "/console/style.css", "/docs", "/healthz", "stock/readyz"] {
        assert_eq!(shop.get(target).await.status, 200, "{target}");
    }
    let stranger = shop.replica("coordinator", &[]).await;
    let relayed = shop.get(&format!("{}/products/book", stranger.url)).await;
    assert!(
        relayed.status == 503 && relayed.json["detail"].as_str().unwrap().contains("--service-token"),
        "{relayed:?}"
    );
    drop(stranger);
    let mut load = txshop(&["load", "--url", &shop.url("coordinator"), "--mode=tcc,saga,xa,outbox,mq", "--orders=20"]);
    load.env("TXSHOP_TOKEN", "client-secret");
    assert!(run(load).await.0);

    let password =
        reqwest::Url::parse(&shop.part("stock").unwrap().database_url).unwrap().password().unwrap().to_owned();
    let log = shop.log();
    assert!(
        log.contains("order_id")
            && !["client-secret", &service_token, &password].iter().any(|secret| log.contains(secret))
    );
    assert_eq!(fs::metadata(shop.dir().join("run.json")).unwrap().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn a_shop_runs_on_someone_elses_server_over_verified_tls() {
    with_shop(&[], async |host| {
        let (data, certified) =
            (host.dir().join("postgres/data"), rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap());
        for (name, pem) in [("server.crt", certified.cert.pem()), ("server.key", certified.signing_key.serialize_pem())]
        {
            fs::write(data.join(name), pem).unwrap();
            fs::set_permissions(data.join(name), fs::Permissions::from_mode(0o600)).unwrap();
            chown(data.join(name), Some(fs::metadata(&data).unwrap().uid()), None).unwrap();
        }
        // Like a managed server's, this login is no superuser.
        host.sql("postgres", "CREATE ROLE admin LOGIN CREATEROLE CREATEDB PASSWORD 'secret'").await;
        host.sql("postgres", "ALTER SYSTEM SET ssl = on").await;
        host.signal("postgres", Signal::SIGHUP).unwrap();
        let port = reqwest::Url::parse(&host.part("postgres").unwrap().database_url).unwrap().port().unwrap();
        let untrusting = format!("postgres://admin:secret@localhost:{port}/postgres?sslmode=verify-full");
        let trusting = format!("{untrusting}&sslrootcert={}", data.join("server.crt").display());
        until("it speaks TLS", async || PgConnection::connect(&trusting).await.is_ok()).await;

        let dir = tempfile::tempdir().unwrap();
        let (ok, _, errors) =
            run(txshop(&["up", "--port=0", "--postgres-url", &untrusting, "--data-dir", dir.path().to_str().unwrap()]))
                .await;
        assert!(!ok && errors.contains("certificate") && !errors.contains("secret"), "{errors}");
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
