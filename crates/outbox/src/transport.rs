//! Messages, and what carries them.

use std::time::Duration;

use axum::http::Method;
use futures::{FutureExt, future::BoxFuture};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;
use txshop_protocol::{Code, Problem};
use txshop_runtime::{extract::IDEMPOTENCY_KEY, peer::Peer};
use uuid::Uuid;

const MAX_PAYLOAD_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    /// The same in every delivery.
    pub id: Uuid,
    pub topic: String,
    /// JSON, which is passed on unread.
    pub payload: String,
}

impl Message {
    /// With a new id.
    pub fn new(topic: &str, payload: &impl Serialize) -> Result<Self, Problem> {
        let payload = serde_json::to_string(payload).map_err(|error| Code::InvalidJson.because(error.to_string()))?;
        let too_large =
            || Code::BodyTooLarge.because(format!("a message is over the limit of {MAX_PAYLOAD_BYTES} bytes"));
        (payload.len() <= MAX_PAYLOAD_BYTES).ok_or_else(too_large)?;
        Ok(Self { id: Uuid::now_v7(), topic: topic.into(), payload })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        txshop_protocol::json::parse_text(&self.payload)
    }
}

/// Takes a relay's messages to their receiver. Many deliveries are under way at once, and each must end by itself.
pub trait Transport: Send + Sync + 'static {
    /// Succeeds only once the receiver has the message for good.
    fn deliver(&self, message: Message) -> BoxFuture<'_, Result<(), Failure>>;

    /// The attempt straight after [`Relay::enqueue_all`](crate::Relay::enqueue_all). The messages of one transaction
    /// end it together, so one that would take long had better fail. Says whether the receiver has the message.
    fn deliver_at_once(&self, message: Message) -> BoxFuture<'_, bool> {
        self.deliver(message).map(|delivered| delivered.is_ok()).boxed()
    }
}

/// A consumer in the relay's own process.
impl<F, Taken> Transport for F
where
    F: Fn(Message) -> Taken + Send + Sync + 'static,
    Taken: Future<Output = Result<(), Problem>> + Send + 'static,
{
    fn deliver(&self, message: Message) -> BoxFuture<'_, Result<(), Failure>> {
        self(message).map(|taken| Ok(taken?)).boxed()
    }
}

/// Why a message must be delivered again.
#[derive(Debug)]
pub struct Failure {
    pub cause: String,
    /// What to send from now on, if that has changed.
    pub payload: Option<String>,
    /// The least time until the next attempt, if the receiver has asked for one.
    pub retry_after: Option<Duration>,
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self { cause: problem.detail, payload: None, retry_after: problem.advice.and_then(|advice| advice.retry_after) }
    }
}

/// Posts each payload to a URL, with the message's id as its `Idempotency-Key`, up to 32 at a time. A 2xx within 3 s
/// takes the message.
pub struct Http {
    peer: Peer,
    turns: Semaphore,
}

impl Http {
    pub fn new(url: &str) -> Result<Self, Problem> {
        Self::with_token(url, None)
    }

    /// `token` is sent as a bearer token.
    pub fn with_token(url: &str, token: Option<&str>) -> Result<Self, Problem> {
        Ok(Self { peer: Peer::at("the consumer", url, token)?, turns: Semaphore::new(32) })
    }
}

impl Transport for Http {
    fn deliver(&self, Message { id, payload, .. }: Message) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async move {
            let _turn = self.turns.acquire().await;
            let sent = self.peer.send(Method::POST, &[], |request| {
                request.headers.extend(id.to_string().parse().map(|id| (IDEMPOTENCY_KEY, id)));
                request.body = payload.into();
            });
            let response = sent.await?;
            response.status.is_success().ok_or_else(|| Failure {
                retry_after: response.retry_after(),
                ..self.peer.unanswered(response.status, &response.body).into()
            })
        })
    }
}
