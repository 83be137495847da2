//! Requests to another role or participant.

use std::{
    borrow::Cow,
    convert::Infallible,
    fmt,
    ops::Range,
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use axum::{
    body::Bytes,
    http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header},
};
use futures::TryFutureExt;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use txshop_protocol::{Answer, Code, Name, Problem, json, request::Request, rules};
use url::Url;
use uuid::Uuid;

use crate::{
    client::{Client, Outgoing, Response, login_of},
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

/// A peer's replicas. Requests stay with one until it fails.
pub struct Peer {
    pub name: Name,
    urls: Vec<Url>,
    current: AtomicUsize,
    outage: Outage,
    client: Client,
    /// The token, and any login in a URL.
    secrets: Vec<String>,
    authorization: Option<HeaderValue>,
    /// The caller's own, which knows its deployment. `None` for a caller that is not one of our roles.
    pub caller: Option<Arc<Database>>,
    /// Whether the peer is one of our roles, whose codes can be believed.
    pub is_member: bool,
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

fn outgoing(method: Method, url: Cow<Url>) -> Outgoing {
    // Room for the usual headers, since growing the map costs more than filling it.
    let headers = HeaderMap::with_capacity(8);
    Outgoing { method, url, headers, body: Bytes::new(), timeout: CALL_TIMEOUT, limit: MAX_ANSWER_BYTES }
}

impl Peer {
    pub fn new(name: Name, urls: Vec<Url>, token: Option<Secret>) -> Result<Self, Problem> {
        (!urls.is_empty()).ok_or_else(|| Code::InvalidField.because(format!("{name} has no URL")))?;
        let client = Client::new(&urls).map_err(|error| Code::Internal.because(format!("no HTTP client: {error}")))?;
        let authorization = token.as_ref().map(|token| format!("Bearer {}", token.0).parse()).transpose();
        let authorization = authorization
            .map_err(|_| Code::InvalidField.because(format!("the token for {name} has a control character")))?;
        let secrets = token.map(|token| token.0).into_iter().chain(urls.iter().filter_map(login_of));
        let secrets = secrets.filter(|secret| !secret.is_empty()).collect();
        let (current, outage) = (AtomicUsize::new(0), Outage::default());
        Ok(Self { name, urls, current, outage, client, secrets, authorization, caller: None, is_member: false })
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

    /// `said` without our secrets, which a participant's error page may repeat.
    pub fn redacted(&self, said: &[u8]) -> String {
        let said = String::from_utf8_lossy(said);
        self.secrets.iter().fold(said.into(), |said: String, secret| said.replace(secret, "[hidden]"))
    }

    /// `complete` may change anything in the request, which is then sent to the current replica.
    pub async fn send(
        &self,
        method: Method,
        path: &[&str],
        complete: impl FnOnce(&mut Outgoing),
    ) -> Result<Response, Problem> {
        let replica = self.current.load(Ordering::Relaxed);
        let mut request = outgoing(method, Cow::Owned(join(&self.urls[replica], path)));
        complete(&mut request);
        let result = self.exchange(self.address(request)).await;
        let is_useless = |status| matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::MISDIRECTED_REQUEST);
        if !result.as_ref().is_ok_and(|response| !is_useless(response.status)) {
            self.current.store((replica + 1) % self.urls.len(), Ordering::Relaxed);
        }
        self.outage.note(format_args!("calling {}", self.name), &result);
        result
    }

    fn address<'a>(&self, mut request: Outgoing<'a>) -> Outgoing<'a> {
        if let Some(caller) = &self.caller {
            let (deployment, buffer) = (caller.deployment().unwrap_or_default(), &mut Uuid::encode_buffer());
            let addressee = [&self.name, "@", deployment.hyphenated().encode_lower(buffer)].concat();
            request.headers.extend(addressee.try_into().map(|addressee| (ADDRESSEE, addressee)));
        }
        request
    }

    /// Sends a request that has its own URL. Its answer is cut one byte past [`MAX_ANSWER_BYTES`].
    pub async fn send_request(&self, request: &Request, timeout: Duration) -> Result<Response, Problem> {
        let Request { method, url, headers, body } = request;
        let mut request = outgoing(method.clone(), Cow::Borrowed(url));
        request.headers.extend(headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        (request.body, request.timeout, request.limit) = (body.clone().into(), timeout, MAX_ANSWER_BYTES + 1);
        let result = self.exchange(self.address(request)).await;
        self.outage.note(format_args!("calling {}", self.name), &result);
        result
    }

    fn exchange(&self, mut request: Outgoing<'_>) -> impl Future<Output = Result<Response, Problem>> {
        request.headers.entry(header::CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        if let Some(authorization) = &self.authorization {
            request.headers.entry(header::AUTHORIZATION).or_insert_with(|| authorization.clone());
        }
        let unanswered = |error: anyhow::Error| {
            Code::Unavailable.because(format!("{} did not answer: {}", self.name, error.root_cause()))
        };
        self.client.send(request).map_err(unanswered)
    }

    /// Asks a replica of one of our roles who it is. With a `deployment`, a member that has none joins it.
    pub async fn greet(&self, replica: usize, deployment: Option<Uuid>) -> Greeting {
        let mut request = outgoing(Method::POST, Cow::Owned(join(&self.urls[replica], &["identity"])));
        (request.body, request.timeout) = (json::text(&deployment).into(), GREETING_TIMEOUT);
        let Ok(Response { status, body, .. }) = self.exchange(request).await else { return Greeting::Silent };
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
        let complete =
            |request: &mut Outgoing| (request.body, request.timeout, request.limit) = (body.into(), timeout, limit);
        self.send(Method::POST, &[path], complete).await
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
