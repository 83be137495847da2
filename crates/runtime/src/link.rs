//! Calls to another role. All that are waiting travel as one `POST /batch`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use axum::http::{Method, StatusCode, header};
use bytes::Bytes;
use futures::FutureExt;
use reqwest::{Client, ClientBuilder, RequestBuilder, redirect};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;
use txshop_wire::{Answer, Call, Code, Mode, Name, Problem, Replies, Reply, Role, json};
use url::Url;

use crate::{
    batcher::{Batcher, Job, Limits, answer_all},
    extract::TRACEPARENT,
    options::{RoleOptions, Secret},
    outage::Outage,
};

/// Longer than a service waits for a locked row, and shorter than a transaction may stay idle.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(3);
/// Bounds the rate of requests to a peer that is down, however many orders wait for it.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(20);

/// A client that goes where it is told: no proxy and no redirects.
pub fn client_for(urls: &[Url]) -> ClientBuilder {
    let builder = Client::builder()
        .no_proxy()
        .redirect(redirect::Policy::none())
        .timeout(CALL_TIMEOUT)
        .connect_timeout(Duration::from_secs(1))
        .pool_idle_timeout(Duration::from_secs(15));
    // Loading the system's certificates is slow, and fails where there are none.
    if urls.iter().any(|url| url.scheme() == "https") { builder } else { builder.tls_certs_only([]) }
}

/// `base` with each of `segments` percent-encoded and appended.
pub fn join(base: &Url, segments: &[&str]) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(segments);
    }
    url
}

/// Another role's replicas. Requests stay with one until it fails.
pub struct Peer {
    pub name: Name,
    urls: Vec<Url>,
    current: AtomicUsize,
    outage: Outage,
    client: Client,
    token: Option<Secret>,
}

impl Peer {
    pub fn new(name: Name, urls: Vec<Url>, token: Option<Secret>) -> anyhow::Result<Self> {
        anyhow::ensure!(!urls.is_empty(), "{name} has no URL");
        let client = client_for(&urls).pool_max_idle_per_host(256).build().context("cannot set up an HTTP client")?;
        Ok(Self { name, urls, current: AtomicUsize::new(0), outage: Outage::default(), client, token })
    }

    pub fn of_role(role: Role, options: &RoleOptions) -> anyhow::Result<Self> {
        // The coordinator keeps the routes that services call apart from those of its clients.
        let prefix: &[&str] = if role == Role::Coordinator { &["internal"] } else { &[] };
        let urls = options.peers.urls(role).iter().map(|url| join(url, prefix)).collect();
        Self::new(role.name(), urls, options.service_token.clone())
    }

    pub async fn send(
        &self,
        method: Method,
        path: &[&str],
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<(StatusCode, axum::http::HeaderMap, Bytes), Problem> {
        let replica = self.current.load(Ordering::Relaxed);
        let mut request = self.client.request(method, join(&self.urls[replica], path));
        if let Some(token) = &self.token {
            request = request.bearer_auth(&token.0);
        }
        let request = complete(request.header(header::CONTENT_TYPE, "application/json"));
        let exchange = async {
            let mut response = request.send().await?;
            Ok((response.status(), std::mem::take(response.headers_mut()), response.bytes().await?))
        };
        let result = exchange.await.map_err(|error: reqwest::Error| {
            let cause = anyhow::Error::from(error.without_url());
            Code::Unavailable.because(format!("{} did not answer: {}", self.name, cause.root_cause()))
        });
        if !result.as_ref().is_ok_and(|(status, ..)| *status != StatusCode::SERVICE_UNAVAILABLE) {
            self.current.store((replica + 1) % self.urls.len(), Ordering::Relaxed);
        }
        self.outage.note(format_args!("calling {}", self.name), &result);
        result
    }

    /// Posts to a route that answers 200 with JSON.
    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
        limit: Duration,
    ) -> Result<T, Problem> {
        self.post_text(path, json::text(body), limit).await
    }

    async fn post_text<T: DeserializeOwned>(&self, path: &str, body: String, limit: Duration) -> Result<T, Problem> {
        let (status, _, bytes) = self.send(Method::POST, &[path], |request| request.body(body).timeout(limit)).await?;
        let failed = |cause: String| Code::Unavailable.because(format!("{} answered {status}: {cause}", self.name));
        match Answer::from(Reply::of_response(status.as_u16(), if status == StatusCode::OK { b"" } else { &bytes })) {
            Ok(_) => json::parse(&bytes).map_err(|problem| failed(problem.detail)),
            Err(problem) => Err(failed(problem.detail)),
        }
    }

    /// Sends calls that are already JSON, and gives an answer for each.
    pub async fn send_batch(&self, calls: &[&str], wait: bool) -> Result<Vec<Answer>, Problem> {
        let body = [&format!(r#"{{"wait":{wait},"calls":["#), &calls.join(","), "]}"].concat();
        let replies: Replies = self.post_text("batch", body, CALL_TIMEOUT).await?;
        if replies.results.len() != calls.len() {
            return Err(Code::Unavailable.because(format!("{} did not answer every call of a batch", self.name)));
        }
        Ok(replies.results.into_iter().map(Answer::from).collect())
    }
}

/// The calls that are waiting for a peer's next batch.
pub struct Lane(Arc<Batcher<String, Answer>>);

impl Lane {
    pub fn to(peer: &Arc<Peer>, max_batch: usize) -> Self {
        let (name, peer) = (format!("to_{}", peer.name), Arc::clone(peer));
        Self(Batcher::new(&name, Limits::for_max_batch(max_batch), move |jobs| send_jobs(Arc::clone(&peer), jobs)))
    }

    /// Queues a call, given as JSON.
    pub fn submit(&self, call: String) -> impl Future<Output = Answer> + use<> {
        let bytes = call.len();
        self.0.submit(call, bytes).map(Result::flatten)
    }
}

pub struct Link {
    pub peer: Arc<Peer>,
    /// `None` for a participant that has only the single-call routes.
    lane: Option<Lane>,
    /// Bounds the connections of calls that wait for a lock, or cannot be batched.
    turns: Semaphore,
}

impl Link {
    pub fn batched(peer: Peer, max_batch: usize) -> Self {
        let peer = Arc::new(peer);
        Self { lane: Some(Lane::to(&peer, max_batch)), peer, turns: Semaphore::new(256) }
    }

    pub fn unbatched(peer: Peer) -> Self {
        Self { peer: Arc::new(peer), lane: None, turns: Semaphore::new(64) }
    }

    pub fn of_role(role: Role, options: &RoleOptions) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self::batched(Peer::of_role(role, options)?, options.tuning.max_batch.into())))
    }

    pub async fn call(&self, call: &Call) -> Answer {
        if let Some(lane) = &self.lane {
            // A prepare may wait for locks, and a second phase must never queue behind it.
            if call.op.mode == Mode::Xa {
                return Box::pin(self.call_alone(call)).await;
            }
            // Another replica's batch has let go by the second time. A prepared branch may not have.
            for _ in 0..2 {
                match lane.submit(json::text(call)).await {
                    Err(problem) if problem.code == Code::Busy => {}
                    answer => return answer,
                }
            }
        }
        Box::pin(self.call_in_turn(call)).await
    }

    /// Outside the main lane, once a connection is free for it.
    pub async fn call_in_turn(&self, call: &Call) -> Answer {
        let _turn = self.turns.acquire().await;
        self.call_alone(call).await
    }

    async fn call_alone(&self, call: &Call) -> Answer {
        if self.lane.is_some() {
            let mut answers = self.peer.send_batch(&[&json::text(call)], true).await?;
            return answers.swap_remove(0);
        }
        let path = [call.op.mode.as_str(), call.op.word().unwrap_or_default()];
        let complete = |request: RequestBuilder| {
            let request = request.body(json::text(&call.body));
            call.traceparent.iter().fold(request, |request, parent| request.header(TRACEPARENT, parent))
        };
        let (status, _, body) = self.peer.send(Method::POST, &path, complete).await?;
        Reply::of_response(status.as_u16(), &body).into()
    }
}

async fn send_jobs(peer: Arc<Peer>, jobs: Vec<Job<String, Answer>>) {
    let calls: Vec<&str> = jobs.iter().map(|job| job.input.as_str()).collect();
    let answers = peer.send_batch(&calls, false).await;
    let failed = answers.is_err();
    answer_all(jobs, answers);
    if failed {
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}
