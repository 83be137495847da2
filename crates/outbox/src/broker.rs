//! A broker in Postgres. A half message waits in one table, where no consumer looks. Its verdict
//! either delivers its messages or drops them, and the first verdict is final. What cannot be delivered at once moves to
//! the broker's own outbox. If no verdict comes, the broker asks the producer, for as long as it takes.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    routing::post,
};
use futures::future::{BoxFuture, join_all};
use tokio::{sync::Semaphore, time::timeout};
use txshop_protocol::{Batch, Code, Problem};
use txshop_runtime::{
    batcher::Limits,
    db::{Churn, Pool, Writes, column},
    extract::{AnyJson, NoBrowser},
    peer::{CALL_TIMEOUT, Peer},
    recent::Recent,
    with_connection,
};
use uuid::Uuid;

use crate::{
    Commit, Failure, HalfMessage, HalfTransport, Message, Relay, Transport, Verdict, Waiting,
    relay::{Deletes, deletes},
};

const HALF_MESSAGE_TIMEOUT: Duration = Duration::from_secs(1);
/// The producer waits for this first attempt. What takes longer is enqueued.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);
const RECENT_HALVES_BYTES: usize = 4 << 20;

const STORE: &str = "
    INSERT INTO txshop_half_messages (id, producer, topics, ids, payloads) VALUES ($1, $2, $3, $4, $5)
    ON CONFLICT DO NOTHING";

/// Takes the half message `$1` away. If `$2` says that it was committed, this enqueues its messages, but for those that
/// `$4` says were delivered.
const RESOLVE: &str = "
    WITH resolved AS (DELETE FROM txshop_half_messages WHERE id = $1 RETURNING topics, ids, payloads)
    INSERT INTO txshop_outbox_batches (topic, ids, payloads, due_at)
    SELECT topic, array_agg(id), array_agg(payload), now() + make_interval(secs => $3)
    FROM (SELECT unnest(topics), unnest(ids), unnest(payloads), unnest($4::bool[]) FROM resolved WHERE $2)
        AS message (topic, id, payload, is_delivered)
    WHERE is_delivered IS NOT TRUE
    GROUP BY topic RETURNING batch_id, topic, ids, payloads";

const DELETE: &str = "DELETE FROM txshop_half_messages WHERE id = ANY($1)";

const CLAIM_SILENT: &str = "
    UPDATE txshop_half_messages SET check_at = now() + interval '1 second', checks = checks + 1
    WHERE id = ANY(ARRAY(
        SELECT id FROM txshop_half_messages WHERE check_at <= now() ORDER BY check_at LIMIT 64 FOR UPDATE SKIP LOCKED
    )) RETURNING id, producer, ids";

/// Keeps half messages until their verdict, and delivers those that were committed.
///
/// ```no_run
/// use txshop_outbox::{Broker, Http, Relay};
///
/// # async fn example(pool: sqlx::PgPool) -> anyhow::Result<()> {
/// let relay = Relay::new(&pool).topic("bookings", Http::new("http://127.0.0.1:8092/miles")?);
/// let broker = Broker::new(relay).producer("hotel", "http://127.0.0.1:8091", None)?;
/// broker.start();
/// axum::serve(tokio::net::TcpListener::bind("127.0.0.1:8095").await?, broker.routes()).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Broker {
    /// It delivers the messages that were committed.
    pub relay: Relay,
    pub producers: Vec<Arc<Peer>>,
    connections: Pool,
    churn: Churn,
    /// A verdict that finds its messages here has them delivered before anything is written.
    recent: Arc<Recent<Option<HalfMessage>>>,
    deletes: Deletes,
}

impl Broker {
    pub const CHECK_BACK_INTERVAL: Duration = Duration::from_millis(500);

    /// It lives in the database of `relay`.
    pub fn new(relay: Relay) -> Self {
        let churn = relay.connections.vacuum_as_it_churns("txshop_half_messages");
        let (connections, recent) = (relay.connections.reserve(8), Arc::new(Recent::new(RECENT_HALVES_BYTES)));
        let deletes = deletes(DELETE, connections.clone(), Limits { max_batch: 4_096, workers: 1 });
        Self { connections, producers: Vec::new(), churn, recent, deletes, relay }
    }

    /// Says where a [`Producer`](crate::Producer) serves its routes. `token` is sent there as a bearer token.
    pub fn producer(mut self, name: &'static str, url: &str, token: Option<&str>) -> Result<Self, Problem> {
        self.producers.push(Arc::new(Peer::at(name, url, token)?));
        Ok(self)
    }

    /// Delivers and checks back in the background from now on.
    pub fn start(&self) {
        self.relay.start();
        let broker = self.clone();
        tokio::spawn(async move {
            loop {
                broker.check_back(|_, _, _| {}).await;
                tokio::time::sleep(Self::CHECK_BACK_INTERVAL).await;
            }
        });
    }

    /// What [`RemoteBroker`] calls. They check no credentials.
    pub fn routes(&self) -> Router {
        let store = async |State(broker): State<Arc<Self>>, _: NoBrowser, AnyJson(half): AnyJson<HalfMessage>| {
            // Nobody could be asked for its verdict.
            broker.find_producer(&half.producer)?;
            broker.store(half).await.map(Json)
        };
        let resolve = async |State(broker): State<Arc<Self>>, _: NoBrowser, AnyJson(verdict): AnyJson<Verdict>| {
            broker.resolve(verdict).await.map(Json)
        };
        let publish = async |State(broker): State<Arc<Self>>, _: NoBrowser, AnyJson(message): AnyJson<Message>| {
            let mut writes = Writes::default();
            let enqueued = broker.relay.enqueue_all(&mut writes, vec![message]);
            let sent = with_connection!(broker.connections, |connection| writes.send(connection)).await;
            sent.map(|()| broker.relay.committed(enqueued)).map(Json)
        };
        let routes = Router::new().route("/half", post(store)).route("/verdict", post(resolve));
        routes
            .route("/publish", post(publish))
            .layer(DefaultBodyLimit::max(Batch::MAX_BYTES))
            .with_state(Arc::new(self.clone()))
    }

    fn find_producer(&self, name: &str) -> Result<&Peer, Problem> {
        let producer = self.producers.iter().find(|producer| *producer.name == *name);
        producer
            .map(Arc::as_ref)
            .ok_or_else(|| Code::InvalidField.because(format!("the broker knows no producer {name}")))
    }

    async fn store(&self, half: HalfMessage) -> Result<(), Problem> {
        self.churn.add(half.messages.len());
        let insert = sqlx::query(STORE)
            .bind(half.id)
            .bind(&half.producer)
            .bind(column(&half.messages, |message| &message.topic))
            .bind(column(&half.messages, |message| message.id))
            .bind(column(&half.messages, |message| &message.payload));
        with_connection!(self.connections, |connection| insert.execute(connection)).await?;
        let bytes = half.messages.iter().map(|message| message.payload.len()).sum();
        self.recent.keep(Some(half), bytes);
        Ok(())
    }

    async fn resolve(&self, Verdict { id, committed }: Verdict) -> Result<(), Problem> {
        let mut attempted = None;
        if let Some(half) = self.recent.find(|half| half.take_if(|half| half.id == id)).filter(|_| committed) {
            let delivered = timeout(ATTEMPT_TIMEOUT, self.relay.attempt_at_once(half.messages)).await;
            if delivered.as_ref().is_ok_and(|delivered| !delivered.contains(&false)) {
                // If this is lost, a check-back delivers them again or drops them. Neither does harm.
                tokio::spawn(self.deletes.submit(id, 0));
                return Ok(());
            }
            attempted = Some(delivered.unwrap_or_default());
        }
        let head_start_s = if attempted.is_some() { 0.0 } else { self.relay.head_start_s() };
        let resolve = sqlx::query_as(RESOLVE).bind(id).bind(committed).bind(head_start_s).bind(&attempted);
        let enqueued = with_connection!(self.connections, |connection| resolve.fetch_all(connection)).await?;
        match attempted {
            Some(_) => self.relay.wake(),
            None => self.relay.committed(enqueued),
        }
        Ok(())
    }

    /// Asks once for the verdicts that are overdue. `heard` gets each, with its producer and its messages' ids.
    pub async fn check_back(&self, heard: impl Fn(&Peer, Verdict, &[Uuid])) {
        let claim = sqlx::query_as::<_, (Uuid, String, Vec<Uuid>)>(CLAIM_SILENT);
        let silent = with_connection!(self.connections, |connection| claim.fetch_all(connection)).await;
        let asked = silent.unwrap_or_default().into_iter().map(|(id, producer, ids)| {
            let heard = &heard;
            async move {
                let producer = self.find_producer(&producer)?;
                let verdict = producer.post("check-back", &id, CALL_TIMEOUT).await?;
                heard(producer, verdict, &ids);
                self.resolve(verdict).await
            }
        });
        for problem in join_all(asked).await.into_iter().filter_map(Result::err) {
            tracing::debug!("a check-back will be made again: {problem}");
        }
    }

    /// Those of `ids` that wait for their receiver, or for an answer to a check-back.
    pub async fn waiting(&self, ids: &[Uuid]) -> sqlx::Result<Vec<Waiting>> {
        let silent = sqlx::query_as(
            "SELECT message.id, producer AS awaited, payload, created_at, checks AS attempts, NULL::timestamptz AS next_retry_at,
                    format('half message: %s has not answered the check-back', producer) AS last_error
             FROM txshop_half_messages, unnest(ids, payloads) AS message (id, payload) WHERE checks > 0 AND message.id = ANY($1)",
        );
        let mut waiting = silent.bind(ids).fetch_all(&self.relay.connections.pool).await?;
        waiting.extend(self.relay.waiting(ids).await?);
        Ok(waiting)
    }
}

/// A [`Broker`] in another process, for a [`Producer`](crate::Producer) or a [`Relay`] to send to.
pub struct RemoteBroker(Arc<Peer>, Semaphore);

impl From<Arc<Peer>> for RemoteBroker {
    fn from(peer: Arc<Peer>) -> Self {
        Self(peer, Semaphore::new(32))
    }
}

impl RemoteBroker {
    /// `token` is sent as a bearer token.
    pub fn new(url: &str, token: Option<&str>) -> Result<Self, Problem> {
        Ok(Arc::new(Peer::at("the broker", url, token)?).into())
    }
}

impl HalfTransport for RemoteBroker {
    fn store<'a>(&'a self, half: &'a HalfMessage) -> BoxFuture<'a, Result<Commit, Problem>> {
        let (peer, verdict) = (Arc::clone(&self.0), Verdict { id: half.id, committed: true });
        let commit: Commit = Box::pin(async move { peer.post("verdict", &verdict, CALL_TIMEOUT).await });
        Box::pin(async move { self.0.post("half", half, HALF_MESSAGE_TIMEOUT).await.map(|()| commit) })
    }
}

impl Transport for RemoteBroker {
    fn deliver(&self, message: Message) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async move {
            let _turn = self.1.acquire().await;
            Ok(self.0.post("publish", &message, CALL_TIMEOUT).await?)
        })
    }
}
