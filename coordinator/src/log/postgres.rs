//! The log in Postgres. Every write is one autocommit statement for a whole batch of transactions.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use sqlx::PgConnection;
use txshop_protocol::{Code, Problem};
use txshop_runtime::{
    batcher::{Batcher, Halves, Job, Limits, Target, answer_all},
    db::{Churn, Connections, Pool, column},
    with_connection,
};
use uuid::Uuid;

use super::{Begun, Checkpoint, Log, Reply, Settlement, Standing, Start, Stored, parking, read, write};

pub struct PostgresLog {
    /// This coordinator's id, which is new at each start.
    pub owner: Uuid,
    /// Recovery's tick shares them, and so weeds out dead ones before a transaction meets them.
    pub connections: Pool,
    pub pool: Pool,
    churn: Churn,
    /// Under heavy load, transactions that end one by one wait for this many, so as not to take a commit each.
    least_settled: AtomicUsize,
    begin: Arc<Batcher<(Uuid, Arc<Start>), Begun>>,
    checkpoint: Arc<Batcher<Checkpoint, Option<Standing>>>,
    park: Arc<Batcher<(Uuid, Duration, bool), ()>>,
    unpark: Arc<Batcher<(Uuid, Uuid), ()>>,
    settle: Arc<Batcher<Settlement, bool>>,
    find: Arc<Batcher<Uuid, Option<Stored>>>,
    keys: Arc<Batcher<Uuid, Option<(Uuid, i64)>>>,
    messages: Arc<Batcher<Uuid, bool>>,
}

type Statement<I, O> = for<'a> fn(&'a mut PgConnection, &'a [&'a I]) -> BoxFuture<'a, sqlx::Result<Vec<O>>>;

impl PostgresLog {
    pub fn new(database: &Connections, owner: Uuid, max_batch: usize) -> Self {
        let limits = Limits::for_max_batch(max_batch);
        let (own, pool) = (database.reserve(5 * limits.workers + 3), database.pool.clone());
        let together = Limits { max_batch: 4_096, workers: 1 };
        Self {
            begin: batched("log_begin", limits, &own, |to, batch| write::begin(to, batch).boxed()),
            checkpoint: batched("log_decide", limits, &own, |to, batch| write::checkpoint(to, batch).boxed()),
            settle: batched("log_settle", limits, &own, |to, batch| write::settle(to, batch).boxed()),
            find: batched("log_find", limits, &own, |to, batch| read::find(to, batch).boxed()),
            keys: batched("log_keys", limits, &own, |to, batch| read::keys(to, batch).boxed()),
            park: batched("log_park", together, &own, |to, batch| parking::park(to, batch).boxed()),
            unpark: batched("log_unpark", together, &own, |to, batch| parking::unpark(to, batch).boxed()),
            messages: batched("broker_find", together, &pool, |to, batch| read::messages(to, batch).boxed()),
            churn: database.vacuum_as_it_churns("open_transactions"),
            least_settled: AtomicUsize::new(0),
            connections: own,
            pool,
            owner,
        }
    }

    /// The transaction that was logged under a key, and its fingerprint.
    pub async fn find_key(&self, hash: Uuid) -> Result<Option<(Uuid, i64)>, Problem> {
        self.keys.submit(hash, 0).await
    }
}

impl Log for PostgresLog {
    fn begin(&self, start: Arc<Start>, target: Option<usize>) -> Reply<Begun> {
        let bytes = start.input.get().len();
        self.least_settled.store(target.unwrap_or_default() / 8, Ordering::Relaxed);
        self.begin.submit_with_target((self.owner, start), bytes, target.map(Target::About)).boxed()
    }

    fn checkpoint(&self, checkpoint: Checkpoint) -> Reply<Option<Standing>> {
        self.churn.add(1);
        let bytes = checkpoint.timeline.len();
        self.checkpoint.submit(checkpoint, bytes).boxed()
    }

    fn settle(&self, settlement: Settlement) -> Reply<bool> {
        self.churn.add(1);
        let (bytes, least) = (settlement.timeline.len(), self.least_settled.load(Ordering::Relaxed));
        self.settle.submit_with_target(settlement, bytes, Some(Target::AtLeast(least))).boxed()
    }

    fn park(&self, id: Uuid, wait: Duration, is_decided: bool) -> Reply<()> {
        self.churn.add(1);
        self.park.submit((id, wait, is_decided), 0).boxed()
    }

    fn unpark(&self, id: Uuid) -> Reply<()> {
        self.unpark.submit((self.owner, id), 0).boxed()
    }

    fn find(&self, id: Uuid) -> Reply<Option<Stored>> {
        self.find.submit(id, 0).boxed()
    }

    fn replace_timeline(&self, id: Uuid, timeline: String) -> Reply<()> {
        let update = sqlx::query("UPDATE transactions SET timeline = $2 WHERE id = $1 AND timeline IS NOT NULL");
        let (update, pool) = (update.bind(id).bind(timeline), self.pool.clone());
        async move { Ok(update.execute(&pool).await.map(drop)?) }.boxed()
    }

    fn has_message(&self, id: Uuid) -> Reply<bool> {
        self.messages.submit(id, 0).boxed()
    }
}

fn batched<I, O>(name: &str, limits: Limits, connections: &Pool, statement: Statement<I, O>) -> Arc<Batcher<I, O>>
where
    I: Send + Sync + 'static,
    O: Send + 'static,
{
    let connections = connections.clone();
    Batcher::new(name, limits, move |jobs: Vec<Job<I, O>>| {
        let connections = connections.clone();
        async move {
            let mut batches = Halves::of(jobs);
            while let Some(jobs) = batches.next() {
                let inputs = column(&jobs, |job| &job.input);
                match with_connection!(connections, |connection| statement(connection, &inputs)).await {
                    // The statement was rejected, so nothing happened.
                    Err(problem) if problem.code != Code::Unavailable && jobs.len() > 1 => batches.split(jobs),
                    results => answer_all(jobs, results),
                }
            }
        }
    })
}
