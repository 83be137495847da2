//! Requests to another role or participant.

use std::{
    convert::Infallible,
    fmt,
    ops::Range,
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, SystemTime},
};

use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use parking_lot::Mutex;
use reqwest::{Client, ClientBuilder, RequestBuilder, redirect, retry};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use txshop_protocol::{Answer, Code, Name, Problem, json, request::Request, rules};
use url::Url;
use uuid::Uuid;

use crate::{
    db::{Database, Identity},
    outage::Outage,
};

/// `ROLE@DEPLOYMENT`: whom a call is for.
pub const ADDRESSEE: HeaderName = HeaderName::from_static("x-tx-to");

/// Longer than a service waits for a locked row, and shorter than a transaction may stay idle.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const GREETING_TIMEOUT: Duration = Duration::from_millis(1_500);
/// How much is read of the answer to one call.
pub const MAX_ANSWER_BYTES: usize = 64 << 10;
/// The same for a batch, or a page of records.
pub const MAX_PAGE_BYTES: usize = 16 << 20;

/// A token or a URL with a password. It has no `Display`, and `Debug` hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("[hidden]")
    }
}

impl FromStr for Secret {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.to_owned()))
    }
}

pub fn http_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| "write a URL such as http://127.0.0.1:8080".to_owned())
}

/// Lets HTTPS work, unless the program has chosen a provider already.
pub fn install_crypto() {
    #[expect(deprecated, reason = "sqlx brings ring anyway, and it builds with no more than a C compiler")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// A client that goes where it is told: no proxy and no redirects.
pub fn client_for(urls: &[Url]) -> ClientBuilder {
    install_crypto();
    let builder = Client::builder()
        .no_proxy()
        .redirect(redirect::Policy::none())
        // Only HTTP/2 has anything to retry, and it would copy every request.
        .retry(retry::never())
        .timeout(CALL_TIMEOUT)
        .connect_timeout(Duration::from_secs(1))
        .pool_idle_timeout(Duration::from_secs(15));
    // Loading the system's certificates is slow, and fails where there are none.
    if urls.iter().any(|url| url.scheme() == "https") { builder } else { builder.tls_certs_only([]) }
}

/// `base` with each of `segments` percent-encoded and appended.
pub fn join(base: &Url, segments: &[&str]) -> Url {
    let mut url = base.clone();
    if !segments.is_empty()
        && let Ok(mut path) = url.path_segments_mut()
    {
        path.pop_if_empty().extend(segments);
    }
    url
}

/// The body, or its first `limit` bytes.
pub async fn read_prefix(mut response: reqwest::Response, limit: usize) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() < limit
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk[..chunk.len().min(limit - body.len())]);
    }
    Ok(body)
}

/// A peer's replicas. Requests stay with one until it fails.
pub struct Peer {
    pub name: Name,
    urls: Vec<Url>,
    current: AtomicUsize,
    outage: Outage,
    client: Mutex<Arc<Client>>,
    token: Option<Secret>,
    /// The caller's own, which knows its deployment. `None` for a caller that is not one of our roles.
    pub caller: Option<Arc<Database>>,
    /// Whether the peer is one of our roles, whose codes can be believed.
    pub is_member: bool,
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

/// What answers at a URL.
pub enum Greeting {
    Known(Identity),
    /// It may be down, or starting.
    Silent,
    Wrong(String),
}

#[derive(Deserialize)]
struct Results<'a> {
    #[serde(borrow)]
    results: Vec<&'a RawValue>,
}

fn new_client(urls: &[Url]) -> reqwest::Result<Arc<Client>> {
    client_for(urls).pool_max_idle_per_host(256).build().map(Arc::new)
}

impl Peer {
    pub fn new(name: Name, urls: Vec<Url>, token: Option<Secret>) -> Result<Self, Problem> {
        (!urls.is_empty()).ok_or_else(|| Code::InvalidField.because(format!("{name} has no URL")))?;
        let client = new_client(&urls).map_err(|error| Code::Internal.because(format!("no HTTP client: {error}")))?;
        let (current, outage, client) = (AtomicUsize::new(0), Outage::default(), Mutex::new(client));
        Ok(Self { name, urls, current, outage, client, token, caller: None, is_member: false })
    }

    pub fn called_by(self, caller: &Arc<Database>, is_member: bool) -> Arc<Self> {
        Arc::new(Self { caller: Some(Arc::clone(caller)), is_member, ..self })
    }

    /// From a library user's URL and bearer token.
    pub fn at(name: &'static str, url: &str, token: Option<&str>) -> Result<Self, Problem> {
        let url = http_url(url).map_err(|advice| Code::InvalidField.because(format!("the URL of {name}: {advice}")))?;
        Self::new(Name::fixed(name), vec![url], token.map(|token| Secret(token.into())))
    }

    pub fn replicas(&self) -> Range<usize> {
        0..self.urls.len()
    }

    /// A replica's URL, without any login in it.
    pub fn origin(&self, replica: usize) -> String {
        self.urls[replica].origin().ascii_serialization()
    }

    /// `said` without our token, which a participant's error page may repeat.
    pub fn redacted(&self, said: &[u8]) -> String {
        let said = String::from_utf8_lossy(said);
        self.token
            .iter()
            .filter(|token| !token.0.is_empty())
            .fold(said.into(), |said: String, token| said.replace(&token.0, "[hidden]"))
    }

    /// Reads at most `limit` bytes of the answer.
    pub async fn send(
        &self,
        method: Method,
        path: &[&str],
        limit: usize,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Problem> {
        let replica = self.current.load(Ordering::Relaxed);
        let complete = |request| complete(self.address(request));
        let result = self.exchange(method, join(&self.urls[replica], path), &HeaderMap::new(), limit, complete).await;
        let is_useless = |status| matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::MISDIRECTED_REQUEST);
        if !result.as_ref().is_ok_and(|response| !is_useless(response.status)) {
            self.current.store((replica + 1) % self.urls.len(), Ordering::Relaxed);
        }
        self.outage.note(format_args!("calling {}", self.name), &result);
        result
    }

    fn address(&self, request: RequestBuilder) -> RequestBuilder {
        let Some(caller) = &self.caller else { return request };
        let deployment = caller.deployment().unwrap_or_default();
        request.header(ADDRESSEE, format!("{}@{deployment}", self.name))
    }

    /// Sends a request that has its own URL. Its answer is cut one byte past [`MAX_ANSWER_BYTES`].
    pub async fn send_request(&self, request: &Request, timeout: Duration) -> Result<Response, Problem> {
        let Request { method, url, headers, body } = request;
        let complete = |request| self.address(request).body(body.clone()).timeout(timeout);
        let result = self.exchange(method.clone(), url.clone(), headers, MAX_ANSWER_BYTES + 1, complete).await;
        self.outage.note(format_args!("calling {}", self.name), &result);
        result
    }

    async fn exchange(
        &self,
        method: Method,
        url: Url,
        own_headers: &HeaderMap,
        limit: usize,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Problem> {
        let client = Arc::clone(&self.client.lock());
        let mut request = reqwest::Request::new(method, url);
        // With room for those that reqwest and hyper add.
        *request.headers_mut() = HeaderMap::with_capacity(own_headers.len() + 6);
        request.headers_mut().extend(own_headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        request.headers_mut().entry(header::CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        let mut request = RequestBuilder::from_parts(Client::clone(&client), request);
        if let Some(token) = self.token.as_ref().filter(|_| !own_headers.contains_key(header::AUTHORIZATION)) {
            request = request.bearer_auth(&token.0);
        }
        let request = complete(request);
        let exchange = async {
            let mut response = request.send().await?;
            let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
            Ok(Response { status, headers, body: read_prefix(response, limit).await? })
        };
        exchange.await.map_err(|error: reqwest::Error| {
            // A firewall that has forgotten this connection has forgotten the idle ones too.
            let mut current = self.client.lock();
            if error.is_timeout()
                && !error.is_connect()
                && Arc::ptr_eq(&current, &client)
                && let Ok(fresh) = new_client(&self.urls)
            {
                *current = fresh;
            }
            let cause = anyhow::Error::from(error.without_url());
            Code::Unavailable.because(format!("{} did not answer: {}", self.name, cause.root_cause()))
        })
    }

    /// Asks a replica of one of our roles who it is. With a `deployment`, a member that has none joins it.
    pub async fn greet(&self, replica: usize, deployment: Option<Uuid>) -> Greeting {
        let complete = |request: RequestBuilder| request.body(json::text(&deployment)).timeout(GREETING_TIMEOUT);
        let answered = self
            .exchange(
                Method::POST,
                join(&self.urls[replica], &["identity"]),
                &HeaderMap::new(),
                MAX_ANSWER_BYTES,
                complete,
            )
            .await;
        let Ok(Response { status, body, .. }) = answered else { return Greeting::Silent };
        Greeting::Wrong(match status {
            StatusCode::OK if let Ok(identity) = json::parse(&body) => return Greeting::Known(identity),
            _ if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => return Greeting::Silent,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                format!("refuses this role ({status}); check --service-token and --allowed-hosts")
            }
            _ => format!("does not lead to {} of this version of txshop: it answers {status}", self.name),
        })
    }

    /// Posts to a route that answers 200 with JSON.
    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
        timeout: Duration,
    ) -> Result<T, Problem> {
        self.read(&self.post_text(path, json::text(body), timeout, MAX_PAGE_BYTES).await?)
    }

    async fn post_text(&self, path: &str, body: String, timeout: Duration, limit: usize) -> Result<Response, Problem> {
        self.send(Method::POST, &[path], limit, |request| request.body(body).timeout(timeout)).await
    }

    fn read<'a, T: Deserialize<'a>>(&self, Response { status, body, .. }: &'a Response) -> Result<T, Problem> {
        status.is_success().ok_or_else(|| self.unanswered(*status, body))?;
        json::parse(body).map_err(|unreadable| self.unanswered(*status, unreadable.detail.as_bytes()))
    }

    pub fn unanswered(&self, status: StatusCode, said: &[u8]) -> Problem {
        Problem::unanswered(&self.name, status.as_u16(), &self.redacted(said))
    }

    /// Sends calls that are already JSON, and gives an answer for each.
    pub async fn send_batch(&self, calls: &[&str], wait: bool) -> Result<Vec<Answer>, Problem> {
        let body = [&format!(r#"{{"wait":{wait},"calls":["#), &calls.join(","), "]}"].concat();
        let limit = MAX_PAGE_BYTES.min(calls.len() * MAX_ANSWER_BYTES);
        let response = self.post_text("batch", body, CALL_TIMEOUT, limit).await?;
        let Results { results } = self.read(&response)?;
        if results.len() != calls.len() {
            return Err(Code::Unavailable.because(format!("{} did not answer every call of a batch", self.name)));
        }
        let answer = |result: &RawValue| match self.is_member {
            true => Answer::read_own(result),
            false => rules::read_result(&self.name, result.get(), |said| self.redacted(said.as_bytes())),
        };
        Ok(results.into_iter().map(answer).collect())
    }
}
