//! Fetching Postgres, against a local stand-in for GitHub. The download's host is fixed, so the stand-in
//! is an HTTPS proxy that answers everything itself.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader},
    net::TcpListener,
};
use tokio_rustls::TlsAcceptor;

use crate::{client::tls_acceptor, harness::*};

/// An archive laid out like the real ones, whose programs hand over to those in `bin`.
fn archive(work: &Path, bin: &Path) -> Vec<u8> {
    fs::create_dir_all(work.join("postgresql/bin")).unwrap();
    for program in ["initdb", "postgres"] {
        let path = work.join("postgresql/bin").join(program);
        fs::write(&path, format!("#!/bin/sh\nexec '{}' \"$@\"\n", bin.join(program).display())).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    Command::new("tar").args(["-czf", "-", "postgresql"]).current_dir(work).output().unwrap().stdout
}

fn respond(request: &str, archive: &[u8]) -> Vec<u8> {
    let host = Command::new("rustc").arg("-vV").output().unwrap().stdout;
    let host = String::from_utf8(host)
        .unwrap()
        .lines()
        .find_map(|line| line.strip_prefix("host: ").map(String::from))
        .unwrap();
    let assets = ["", ".sha256"].map(|ending| {
        json!({"url": "", "id": 1, "node_id": "", "label": "", "content_type": "", "state": "", "size": 0,
               "name": format!("postgresql-17.1.0-{host}.tar.gz{ending}"), "browser_download_url": format!("https://api.github.com/file{ending}")})
    });
    let release = json!({"url": "", "assets_url": "", "upload_url": "", "html_url": "", "id": 1, "tag_name": "17.1.0",
                         "name": "", "draft": false, "prerelease": false, "assets": assets});
    match request.split(' ').nth(1).unwrap() {
        "/file" => archive.to_vec(),
        "/file.sha256" => Sha256::digest(archive).iter().flat_map(|byte| format!("{byte:02x}").into_bytes()).collect(),
        path if path.contains("?page=1&") => json!([release]).to_string().into(),
        path if path.contains("?page=") => b"[]".into(),
        _ => release.to_string().into(),
    }
}

async fn request_line(stream: impl AsyncRead + Unpin) -> String {
    let mut lines = BufReader::new(stream).lines();
    let first = lines.next_line().await.unwrap().unwrap();
    while lines.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
    first
}

async fn serve(listener: TcpListener, tls: TlsAcceptor, archive: Vec<u8>) {
    while let Ok((mut stream, _)) = listener.accept().await {
        request_line(&mut stream).await;
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        let mut stream = tls.accept(stream).await.unwrap();
        let body = respond(&request_line(&mut stream).await, &archive);
        let head = format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
        stream.write_all(&[head.as_bytes(), &body].concat()).await.unwrap();
        stream.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn postgres_is_downloaded_once_and_a_failure_names_the_install_command() {
    if !cfg!(target_os = "linux") {
        return skip("the download test, which needs Linux to trust its own certificate");
    }
    let work = tempfile::tempdir().unwrap();
    fs::set_permissions(work.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let mut contents = Vec::new();
    with_shop(&[], async |shop| {
        let program = fs::read_link(format!("/proc/{}/exe", shop.part("postgres").unwrap().pid)).unwrap();
        contents = archive(work.path(), program.parent().unwrap());
    })
    .await;
    let certified = rcgen::generate_simple_self_signed(["api.github.com".to_owned()]).unwrap();
    fs::write(work.path().join("trusted.pem"), certified.cert.pem()).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = format!("http://{}", listener.local_addr().unwrap());
    let github = tokio::spawn(serve(listener, tls_acceptor(&certified), contents));

    let up = |cache: &str| {
        let mut up = txshop(&["up", "--download-postgres"]);
        up.arg("--cache-dir")
            .arg(work.path().join(cache))
            .env("HTTPS_PROXY", &proxy)
            .env("SSL_CERT_FILE", work.path().join("trusted.pem"));
        for name in ["NO_PROXY", "no_proxy", "https_proxy", "GITHUB_TOKEN", "TXSHOP_POSTGRES_BIN"] {
            up.env_remove(name);
        }
        up
    };
    let first = Shop::start(up("cache"), None).await;
    assert!(first.log().contains("Downloading Postgres"));
    assert_eq!(first.order("tcc", &[PATIENT], &first.goods(1, 100).await.basket()).await.status, 201);
    github.abort();
    let _ = github.await;
    assert!(!Shop::start(up("cache"), None).await.log().contains("Downloading"));

    let mut offline = up("empty");
    offline.args(["--port=0", "--data-dir"]).arg(work.path().join("data"));
    let (ok, _, errors) = run(offline).await;
    assert!(!ok && errors.contains("Install it with `"), "{errors}");
}
