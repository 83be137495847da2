//! The outbox, or local message table. The point of no return is the local commit: the business change
//! and its message are rows of one transaction, so either both exist or neither does.
//!
//! ```text
//! producer             its database          relay               consumer
//!    |-- BEGIN, change ---->|                  |                    |
//!    |-- insert message --->|                  |                    |
//!    |-- COMMIT ----------->|                  |                    |
//!    |-- hand over --------------------------->|-- deliver -------->|    the quick way, which may be skipped
//!    |                      |<---- delete -----|<-- answer ---------|
//!    |                      |<---- claim ------|-- deliver again -->|    whatever is left; see `retries`
//! ```

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use chrono::{DateTime, Utc};
use futures::{
    FutureExt,
    future::{OptionFuture, join_all},
};
use serde::Serialize;
use sqlx::{Postgres, Transaction};
use txshop_protocol::{Code, Problem, Stuck};
use txshop_runtime::{
    batcher::{Batcher, Job, Limits, answer_all},
    db::{Churn, Connections, Pool, Writes, column},
    with_connection,
};
use uuid::Uuid;

use crate::{Message, Source, Transport, retries::Topic, subscription::consume_forever};

/// Nobody waits for a delivered batch to go, so more of them may gather.
const PAUSE_BETWEEN_DELETES: Duration = Duration::from_millis(100);

const INSERT_BATCH: &str = "
    INSERT INTO txshop_outbox_batches (batch_id, topic, ids, payloads, due_at)
    VALUES ($1, $2, $3, $4, now() + make_interval(secs => $5))";

const DELETE_BATCHES: &str = "DELETE FROM txshop_outbox_batches WHERE batch_id = ANY($1)";

/// `$2` says which of the batch's messages were delivered.
const KEEP_UNDELIVERED: &str = "
    WITH batch AS (DELETE FROM txshop_outbox_batches WHERE batch_id = $1 RETURNING *)
    INSERT INTO txshop_outbox (topic, created_at, id, payload)
    SELECT topic, created_at, id, payload
    FROM batch, unnest(ids, payloads, $2::bool[]) AS message (id, payload, is_delivered) WHERE NOT is_delivered";

/// Adds a message to the outbox as part of `tx`, and gives its id.
pub async fn enqueue(
    tx: &mut Transaction<'_, Postgres>,
    topic: &str,
    payload: &impl Serialize,
) -> Result<Uuid, Problem> {
    let Message { id, topic, payload } = Message::new(topic, payload)?;
    let insert = sqlx::query("INSERT INTO txshop_outbox (id, topic, payload) VALUES ($1, $2, $3)");
    insert.bind(id).bind(topic).bind(payload).execute(&mut **tx).await?;
    Ok(id)
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The most messages that are claimed at a time.
    pub max_batch: usize,
    /// How often the relay looks for messages that it was not handed.
    pub poll: Duration,
    /// Even the messages of [`Relay::enqueue_all`] wait for the next look.
    pub only_polls: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { max_batch: 512, poll: Duration::from_millis(100), only_polls: false }
    }
}

/// Delivers the messages in one database's outbox. Each topic is on its own, so one that is down holds up no other.
#[derive(Clone)]
pub struct Relay {
    pub(crate) connections: Connections,
    settings: Settings,
    churn: Churn,
    topics: Vec<(Arc<Topic>, Deletes)>,
}

/// Takes the ids of rows whose messages have been delivered.
pub(crate) type Deletes = Arc<Batcher<Uuid, ()>>;

/// The messages that a transaction has written for one topic.
#[derive(sqlx::FromRow)]
pub struct Enqueued {
    batch_id: Uuid,
    topic: String,
    ids: Vec<Uuid>,
    payloads: Vec<String>,
}

/// A message that has not been delivered yet.
#[derive(sqlx::FromRow)]
pub struct Waiting {
    pub id: Uuid,
    /// Its topic, or the producer that has to give a verdict on it.
    pub awaited: String,
    pub payload: String,
    pub created_at: DateTime<Utc>,
    #[sqlx(flatten)]
    pub stuck: Stuck,
}

impl Relay {
    /// `database` is a `&sqlx::PgPool`.
    pub fn new(database: impl Into<Connections>) -> Self {
        Self::with_settings(database, Settings::default())
    }

    pub fn with_settings(database: impl Into<Connections>, settings: Settings) -> Self {
        let (connections, settings) = (database.into(), Settings { max_batch: settings.max_batch.max(1), ..settings });
        let churn = connections.vacuum_as_it_churns("txshop_outbox_batches, txshop_outbox");
        Self { connections, settings, churn, topics: Vec::new() }
    }

    /// The messages of `topic` go through `transport`.
    #[must_use = "a relay does nothing until it is started"]
    pub fn topic(mut self, topic: &str, transport: impl Transport) -> Self {
        let limits = Limits::for_max_batch(self.settings.max_batch);
        let connections = self.connections.reserve(2 * limits.workers.min(4));
        let deletes = deletes(DELETE_BATCHES, connections.clone(), limits);
        let topic = Topic::new(topic, Box::new(transport), connections, self.settings, self.churn.clone());
        self.topics.push((Arc::new(topic), deletes));
        self
    }

    /// It runs in the background from now on, even if this value is dropped.
    pub fn start(&self) {
        for (topic, _) in &self.topics {
            tokio::spawn(Arc::clone(topic).deliver_forever());
        }
    }

    /// From now on, hands what comes from a broker to the transport of `topic`. A message that fails there is kept in
    /// this relay's database, and is retried like any other once the relay is started.
    pub fn subscribe(&self, topic: &str, source: impl Source) -> Result<(), Problem> {
        let found = self.topics.iter().find(|(known, _)| known.name == topic);
        let (topic, _) = found.ok_or_else(|| Code::NotFound.because(format!("the relay has no topic {topic}")))?;
        tokio::spawn(consume_forever(Arc::clone(topic), source));
        Ok(())
    }

    /// The quick way to enqueue: one row for each topic, and no wait for the next look. Give the result to
    /// [`Self::committed`] once `writes` have been committed, and never otherwise.
    pub fn enqueue_all(&self, writes: &mut Writes, mut messages: Vec<Message>) -> Vec<Enqueued> {
        let mut batches = Vec::new();
        while let Some(topic) = messages.first().map(|message| message.topic.clone()) {
            let together = messages.extract_if(.., |message| message.topic == topic);
            let (ids, payloads): (Vec<_>, Vec<_>) = together.map(|message| (message.id, message.payload)).unzip();
            let batch_id = Uuid::now_v7();
            writes.push(INSERT_BATCH).bind(batch_id).bind(&topic).bind(&ids).bind(&payloads).bind(self.head_start_s());
            batches.push(Enqueued { batch_id, topic, ids, payloads });
        }
        batches
    }

    /// How long a new batch is left to [`Self::committed`], before it falls due like any other message.
    pub(crate) fn head_start_s(&self) -> f64 {
        if self.settings.only_polls { 0.0 } else { 0.5 }
    }

    /// Makes the first attempt at once, which spares a claim and its commit. If this is never reached, the rows fall due.
    pub fn committed(&self, batches: Vec<Enqueued>) {
        for batch in batches {
            if let Some((topic, deletes)) = self.prompt_topic(&batch.topic) {
                tokio::spawn(deliver_at_once(Arc::clone(topic), Arc::clone(deletes), batch));
            }
        }
    }

    /// The same for messages that are stored elsewhere. Says of each whether it was delivered.
    pub(crate) async fn attempt_at_once(&self, messages: Vec<Message>) -> Vec<bool> {
        let started = Instant::now();
        let attempt = |message: Message| {
            let delivery = self.prompt_topic(&message.topic).map(|(topic, _)| topic.deliver_at_once(message, started));
            OptionFuture::from(delivery).map(Option::unwrap_or_default)
        };
        join_all(messages.into_iter().map(attempt)).await
    }

    /// `None` if its messages wait for the next look.
    fn prompt_topic(&self, name: &str) -> Option<&(Arc<Topic>, Deletes)> {
        self.topics.iter().find(|(topic, _)| topic.name == name && !self.settings.only_polls)
    }

    /// Looks for due messages now.
    pub(crate) fn wake(&self) {
        self.topics.iter().for_each(|(topic, _)| topic.wake.notify_one());
    }

    pub async fn waiting(&self, ids: &[Uuid]) -> sqlx::Result<Vec<Waiting>> {
        let select = sqlx::query_as(
            "SELECT id, topic AS awaited, payload, created_at, last_error,
                    CASE WHEN last_error IS NOT NULL THEN attempts END AS attempts,
                    CASE WHEN last_error IS NOT NULL THEN due_at END AS next_retry_at
             FROM txshop_outbox_waiting WHERE id = ANY($1)",
        );
        select.bind(ids).fetch_all(&self.connections.pool).await
    }

    /// Makes a message that has failed due now.
    pub async fn retry(&self, id: Uuid) -> sqlx::Result<()> {
        let update = sqlx::query("UPDATE txshop_outbox SET due_at = now() WHERE id = $1 AND NOT is_leased");
        update.bind(id).execute(&self.connections.pool).await?;
        self.wake();
        Ok(())
    }
}

/// If one of its statements fails, the batch falls due and its receiver sees duplicates.
async fn deliver_at_once(topic: Arc<Topic>, deletes: Deletes, batch: Enqueued) -> Result<(), Problem> {
    let (Enqueued { batch_id, ids, payloads, .. }, started) = (batch, Instant::now());
    let messages =
        ids.into_iter().zip(payloads).map(|(id, payload)| Message { id, topic: topic.name.clone(), payload });
    let delivered = join_all(messages.map(|message| topic.deliver_at_once(message, started))).await;
    if !delivered.contains(&false) {
        return deletes.submit(batch_id, 0).await;
    }
    let keep = sqlx::query(KEEP_UNDELIVERED).bind(batch_id).bind(delivered);
    with_connection!(topic.connections, |connection| keep.execute(connection)).await?;
    topic.wake.notify_one();
    Ok(())
}

/// `statement` deletes the rows whose ids are in `$1`.
pub(crate) fn deletes(statement: &'static str, connections: Pool, limits: Limits) -> Deletes {
    Batcher::new("purge", limits, move |jobs: Vec<Job<Uuid, ()>>| {
        let (ids, connections) = (column(&jobs, |job| job.input), connections.clone());
        async move {
            let delete = sqlx::query(statement).bind(&ids);
            let deleted = with_connection!(connections, |connection| delete.execute(connection)).await;
            answer_all(jobs, deleted.map(|_| vec![(); ids.len()]));
            if ids.len() < limits.max_batch {
                tokio::time::sleep(PAUSE_BETWEEN_DELETES).await;
            }
        }
    })
}
