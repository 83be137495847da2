//! Calls to other servers, against ones that are written out byte for byte.

use std::sync::Arc;

use axum::http::Method;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpSocket, TcpStream},
};
use tokio_rustls::TlsAcceptor;
use txshop_runtime::peer::Peer;

use crate::{flows::START, harness::*};

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}";

/// Reads one request, answers it, and gives the lines of its head.
async fn answer(stream: &mut BufReader<impl AsyncRead + AsyncWrite + Unpin>, response: &str) -> Vec<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        assert_ne!(stream.read_line(&mut head).await.unwrap(), 0, "the client has left");
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    stream.read_exact(&mut vec![0; length.unwrap_or_default()]).await.unwrap();
    stream.write_all(response.as_bytes()).await.unwrap();
    head.lines().map(String::from).collect()
}

async fn accept(listener: &TcpListener) -> BufReader<TcpStream> {
    BufReader::new(listener.accept().await.unwrap().0)
}

async fn until_closed(stream: &mut BufReader<TcpStream>) {
    assert_eq!(stream.read(&mut [0]).await.unwrap_or_default(), 0);
}

#[tokio::test]
async fn a_connection_is_used_again_only_while_it_is_sound_and_no_request_is_sent_twice() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let peer = Peer::at("hotel", &format!("http://{}", listener.local_addr().unwrap()), None).unwrap();
    let call = async |path: &str| {
        let answered = peer.send(Method::POST, &[path], |request| request.limit = 4).await;
        answered.map_or_else(|problem| problem.detail, |response| String::from_utf8(response.body).unwrap())
    };
    let on_a_new_connection = async |path: &str, response: &str, said: &str| {
        let serve = async {
            let mut stream = accept(&listener).await;
            assert_eq!(answer(&mut stream, response).await[0], format!("POST /{path} HTTP/1.1"));
            stream
        };
        let (stream, heard) = tokio::join!(serve, call(path));
        assert_eq!(heard, said);
        stream
    };

    let chunked = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n2\r\nbc\r\n0\r\n\r\n";
    let mut kept = on_a_new_connection("first", chunked, "abc").await;
    assert_eq!(tokio::join!(answer(&mut kept, OK), call("again")).1, "{}");
    kept.shutdown().await.unwrap();
    until_closed(&mut kept).await;

    let endless = "HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\nabcdef";
    until_closed(&mut on_a_new_connection("long", endless, "abcd").await).await;

    let mut last = on_a_new_connection("whole", OK, "{}").await;
    let (_, lost) = tokio::join!(async move { answer(&mut last, "").await }, call("lost"));
    assert_eq!(lost, "hotel did not answer: connection closed before message completed");
    on_a_new_connection("next", OK, "{}").await;
}

#[tokio::test]
async fn a_login_in_a_url_is_sent_as_basic_authentication_unless_there_is_a_token() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    for (token, sent) in [(None, "Basic YWRhOmFAYg=="), (Some("sesame"), "Bearer sesame")] {
        let peer = Peer::at("hotel", &format!("http://ada:a%40b@{address}/v1?x=1#top"), token).unwrap();
        let serve = async { answer(&mut accept(&listener).await, OK).await };
        let (head, answered) = tokio::join!(serve, peer.send(Method::GET, &["a b"], |_| {}));
        assert_eq!((&*head[0], answered.unwrap().status.as_u16()), ("GET /v1/a%20b?x=1 HTTP/1.1", 200));
        let mut named: Vec<_> =
            head.iter().filter(|line| line.starts_with("host") || line.starts_with("auth")).collect();
        named.sort();
        assert_eq!(named, [&format!("authorization: {sent}"), &format!("host: {address}")]);
        assert_eq!(peer.redacted(sent.as_bytes()).split_once(' ').unwrap().1, "[hidden]");
    }
    let refusal = Peer::at("hotel", "http://localhost", Some("a\nb")).err().unwrap();
    assert_eq!(refusal.detail, "the token for hotel has a control character");
}

#[tokio::test]
async fn a_call_that_cannot_connect_takes_a_connection_that_falls_idle() {
    if !cfg!(target_os = "linux") {
        return skip("the backlog test, which counts on the size of a backlog in Linux");
    }
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(1).unwrap();
    let peer = Peer::at("hotel", &format!("http://{}", listener.local_addr().unwrap()), None).unwrap();
    let call = async || peer.send(Method::POST, &[], |_| {}).await.unwrap().status;
    let (mut first, mut second) = (Box::pin(call()), Box::pin(call()));
    let mut only = tokio::select! {
        _ = &mut first => panic!("nobody has answered"),
        stream = accept(&listener) => stream,
    };
    // These fill the backlog, so the next attempt gets no reply.
    let _queued = [(); 2].map(|()| std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    assert!(futures::poll!(&mut second).is_pending());
    let serve = async { [answer(&mut only, OK).await, answer(&mut only, OK).await] };
    let (first, second, _) = tokio::join!(first, second, serve);
    assert_eq!([first, second], [200, 200]);
}

/// Gives its URL and its certificate.
async fn https_participant() -> (String, String) {
    let certified = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, tls) = (format!("https://localhost:{}", listener.local_addr().unwrap().port()), tls_acceptor(&certified));
    tokio::spawn(async move {
        loop {
            if let Ok(stream) = tls.accept(listener.accept().await.unwrap().0).await {
                answer(&mut BufReader::new(stream), &OK.replace("OK", "OK\r\nConnection: close")).await;
            }
        }
    });
    (url, certified.cert.pem())
}

pub fn tls_acceptor(certified: &rcgen::CertifiedKey<rcgen::KeyPair>) -> TlsAcceptor {
    txshop_runtime::client::install_crypto();
    let provider = rustls::crypto::CryptoProvider::get_default().unwrap().clone();
    let config = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let key = certified.signing_key.serialize_der().try_into().unwrap();
    Arc::new(config.with_no_client_auth().with_single_cert(vec![certified.cert.der().clone()], key).unwrap()).into()
}

#[tokio::test]
async fn a_participant_is_called_over_https_only_if_its_certificate_is_trusted() {
    if !cfg!(target_os = "linux") {
        return skip("the HTTPS test, which needs Linux to trust its own certificate");
    }
    let (work, (known, certificate), (unknown, _)) =
        (tempfile::tempdir().unwrap(), https_participant().await, https_participant().await);
    let (flow, trusted) = (work.path().join("trip.toml"), work.path().join("trusted.pem"));
    let participants = format!("[{{name = 'known', url = '{known}'}}, {{name = 'unknown', url = '{unknown}'}}]");
    std::fs::write(&flow, format!("name = 'trip'\ntimeout = '1h'\nparticipant = {participants}")).unwrap();
    std::fs::write(&trusted, certificate).unwrap();
    let mut up = txshop(&["up", "--no-shop", "--flow", flow.to_str().unwrap()]);
    up.env("SSL_CERT_FILE", trusted);
    let shop = Shop::start(up, None).await;

    let started = shop.post(START, &[ASYNC], &json!({})).await;
    let is_refused =
        |it: &serde_json::Value| it["last_error"].as_str().is_some_and(|it| it.starts_with("unknown action"));
    let seen = crate::flows::when(&shop, &started.id(), "the second is tried", is_refused).await;
    assert!(seen["last_error"].as_str().unwrap().contains("invalid peer certificate"), "{seen}");
    assert_eq!(seen["outputs"], json!({"known": {}}));
}
