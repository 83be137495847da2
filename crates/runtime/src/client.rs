//! HTTP/1.1 requests on pooled connections, with no proxy and no redirects.
//!
//! It stands on hyper's own connections: reqwest's layers took a quarter of the coordinator's time on plain participants.

use std::{
    borrow::Cow,
    collections::VecDeque,
    pin::pin,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail};
use axum::{
    body::Bytes,
    http::{self, HeaderMap, HeaderValue, Method, StatusCode, Uri, header},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{
    TryFutureExt,
    future::{Either, select},
};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::http1::{self, SendRequest},
};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use rustls::{ClientConfig, RootCertStore, crypto::CryptoProvider};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::{
    sync::Notify,
    task::AbortHandle,
    time::{Instant, sleep, timeout, timeout_at},
};
use tower::ServiceExt;
use url::{Position, Url};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A connection that has been idle for this long is not used again.
pub const IDLE_LIMIT: Duration = Duration::from_secs(15);
const MAX_IDLE_CONNECTIONS: usize = 256;

pub struct Outgoing<'a> {
    pub method: Method,
    pub url: Cow<'a, Url>,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// For all of it, from connecting to the end of the answer.
    pub timeout: Duration,
    /// How many bytes of the answer are read.
    pub limit: usize,
}

pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Response {
    /// What `Retry-After` asks for, in seconds or as a date, up to 30 days.
    pub fn retry_after(&self) -> Option<Duration> {
        let asked = self.headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
        let until_date = || httpdate::parse_http_date(asked).ok()?.duration_since(SystemTime::now()).ok();
        Some(asked.parse().map(Duration::from_secs).ok().or_else(until_date)?.min(Duration::from_hours(30 * 24)))
    }
}

/// Lets HTTPS work, unless the program has chosen a provider already.
pub fn install_crypto() {
    #[expect(deprecated, reason = "sqlx brings ring anyway, and it builds with no more than a C compiler")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

pub struct Client {
    connector: HttpsConnector<HttpConnector>,
    origins: Mutex<Vec<Arc<Origin>>>,
}

struct Connection {
    sender: SendRequest<Full<Bytes>>,
    task: AbortHandle,
    /// `None` until it has waited in the pool, where its server may have closed it.
    idle_since: Option<Instant>,
}

impl Connection {
    fn has_expired(&self) -> bool {
        self.idle_since.is_some_and(|since| since.elapsed() >= IDLE_LIMIT)
    }
}

impl Drop for Connection {
    /// Left alone, it would go on writing to a server that has stopped reading.
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// One server, and its idle connections with the newest last.
struct Origin {
    /// All of a URL that comes before its path.
    prefix: String,
    address: Uri,
    host: HeaderValue,
    login: Option<HeaderValue>,
    idle: Mutex<VecDeque<Connection>>,
    freed: Notify,
}

impl Client {
    /// It trusts no certificate unless one of `urls` is HTTPS: loading the system's is slow, and fails where there are none.
    pub fn new(urls: &[Url]) -> anyhow::Result<Self> {
        install_crypto();
        let provider = CryptoProvider::get_default().context("rustls has no provider")?;
        let tls = ClientConfig::builder_with_provider(Arc::clone(provider)).with_safe_default_protocol_versions()?;
        let tls = match urls.iter().any(|url| url.scheme() == "https") {
            true => tls.with_platform_verifier()?,
            false => tls.with_root_certificates(RootCertStore::empty()),
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // It shares this time out between the addresses of a host.
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        // A call may be allowed days, and these notice within a minute that its server has vanished.
        tcp.set_keepalive(Some(IDLE_LIMIT));
        tcp.set_keepalive_interval(Some(IDLE_LIMIT));
        tcp.set_keepalive_retries(Some(3));
        #[cfg(target_os = "linux")]
        tcp.set_tcp_user_timeout(Some(2 * IDLE_LIMIT));
        let mut tls = tls.with_no_client_auth();
        tls.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Self { connector: (tcp, tls).into(), origins: Mutex::default() })
    }

    /// It is sent at most once. No error holds the URL, which may have a secret in it.
    pub async fn send(&self, outgoing: Outgoing<'_>) -> anyhow::Result<Response> {
        let (origin, limit, deadline) =
            (self.origin(&outgoing.url)?, outgoing.limit, Instant::now() + outgoing.timeout);
        let (request, mut is_connected) = (origin.request(outgoing)?, false);
        let exchange = async {
            let mut request = request;
            loop {
                let mut connection = match origin.take_idle() {
                    Some(idle) => idle,
                    None => Box::pin(self.new_or_freed(&origin)).await?,
                };
                is_connected = true;
                let mut error = match connection.sender.try_send_request(request).await {
                    Ok(response) => return origin.read(connection, response, limit).await,
                    Err(error) => error,
                };
                // It comes back if the server had closed the connection before anything was written.
                let unsent = error.take_message().filter(|_| connection.idle_since.is_some());
                request = unsent.ok_or_else(|| error.into_error())?;
            }
        };
        let ended = timeout_at(deadline, exchange).await;
        if ended.is_err() && is_connected {
            // A firewall that has forgotten this connection has forgotten the idle ones too.
            origin.idle.lock().clear();
        }
        ended.unwrap_or_else(|_| bail!("operation timed out"))
    }

    fn origin(&self, url: &Url) -> anyhow::Result<Arc<Origin>> {
        let mut origins = self.origins.lock();
        if let Some(known) = origins.iter().find(|origin| origin.prefix == url[..Position::BeforePath]) {
            return Ok(Arc::clone(known));
        }
        let origin = Arc::new(Origin::new(url)?);
        tokio::spawn(close_unused(Arc::downgrade(&origin)));
        origins.push(Arc::clone(&origin));
        Ok(origin)
    }

    /// Whichever comes first. A burst of new connections can overflow a server's backlog while its old ones fall idle.
    async fn new_or_freed(&self, origin: &Arc<Origin>) -> anyhow::Result<Connection> {
        let mut connecting = Box::pin(connect(self.connector.clone(), origin.address.clone()));
        loop {
            if let Either::Left((connected, _)) = select(&mut connecting, pin!(origin.freed.notified())).await {
                return connected;
            }
            if let Some(freed) = origin.take_idle() {
                let origin = Arc::clone(origin);
                tokio::spawn(connecting.map_ok(move |spare| origin.keep(spare)));
                return Ok(freed);
            }
        }
    }
}

async fn connect(connector: HttpsConnector<HttpConnector>, address: Uri) -> anyhow::Result<Connection> {
    let stream = timeout(CONNECT_TIMEOUT, connector.oneshot(address)).await.ok().context("connecting timed out")?;
    let (sender, connection) = http1::handshake(stream.map_err(anyhow::Error::from_boxed)?).await?;
    Ok(Connection { sender, task: tokio::spawn(connection).abort_handle(), idle_since: None })
}

/// A URL's login, as basic authentication writes it.
pub(crate) fn login_of(url: &Url) -> Option<String> {
    let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    (login != ":").then(|| BASE64_STANDARD.encode(Cow::from(percent_decode_str(&login))))
}

impl Origin {
    fn new(url: &Url) -> anyhow::Result<Self> {
        Ok(Self {
            prefix: url[..Position::BeforePath].into(),
            address: url.origin().ascii_serialization().parse()?,
            host: url[Position::BeforeHost..Position::AfterPort].parse()?,
            login: login_of(url).map(|login| format!("Basic {login}").parse()).transpose()?,
            idle: Mutex::default(),
            freed: Notify::new(),
        })
    }

    fn request(&self, outgoing: Outgoing) -> anyhow::Result<http::Request<Full<Bytes>>> {
        let Outgoing { method, url, mut headers, body, .. } = outgoing;
        headers.insert(header::HOST, self.host.clone());
        headers.entry(header::ACCEPT).or_insert(HeaderValue::from_static("*/*"));
        if let Some(login) = &self.login {
            headers.entry(header::AUTHORIZATION).or_insert_with(|| login.clone());
        }
        let mut request = http::Request::new(Full::new(body));
        *request.uri_mut() = url[Position::BeforePath..Position::AfterQuery].parse()?;
        (*request.method_mut(), *request.headers_mut()) = (method, headers);
        Ok(request)
    }

    /// One that is not ready is closed, or is still writing a request that was answered early.
    fn take_idle(&self) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let newest = idle.iter().rposition(|connection| connection.sender.is_ready())?;
        idle.remove(newest).filter(|connection| !connection.has_expired())
    }

    fn keep(&self, mut connection: Connection) {
        connection.idle_since = Some(Instant::now());
        let mut idle = self.idle.lock();
        if idle.len() == MAX_IDLE_CONNECTIONS {
            idle.pop_front();
        }
        idle.push_back(connection);
        self.freed.notify_one();
    }

    /// The connection is kept only if the whole answer was read.
    async fn read(
        &self,
        connection: Connection,
        response: http::Response<Incoming>,
        limit: usize,
    ) -> anyhow::Result<Response> {
        let ((head, mut rest), mut body) = (response.into_parts(), Vec::new());
        while body.len() < limit {
            let Some(frame) = rest.frame().await else {
                self.keep(connection);
                break;
            };
            let chunk = frame?.into_data().unwrap_or_default();
            body.extend_from_slice(&chunk[..chunk.len().min(limit - body.len())]);
        }
        Ok(Response { status: head.status, headers: head.headers, body })
    }
}

async fn close_unused(origin: Weak<Origin>) -> Option<()> {
    loop {
        sleep(IDLE_LIMIT / 3).await;
        origin.upgrade()?.idle.lock().retain(|connection| !connection.has_expired());
    }
}
