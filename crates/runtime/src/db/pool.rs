//! A pool in which every wait has a deadline. sqlx's own has none on a statement, or on the round trip
//! that it spends on each connection that comes back, and it retries a refused connection for each waiter.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, future::BoxFuture, stream, stream::BoxStream};
use parking_lot::Mutex;
use sqlx::{
    Connection, Describe, Either, Execute, Executor, PgConnection, Postgres, SqlStr,
    postgres::{PgQueryResult, PgRow, PgStatement, PgTypeInfo},
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};
use txshop_protocol::{Code, Problem};

use super::{connector::Connector, within};

const PING_LIMIT: Duration = Duration::from_secs(1);
const KEEP_IDLE: Duration = Duration::from_mins(10);

/// What a pool's connections are for.
pub(super) struct Purpose {
    pub session: &'static str,
    pub planner: &'static str,
    /// How long a caller waits for one of the connections to come free.
    pub turn_limit: Option<Duration>,
    /// After this long the server is taken to be cut off, which TCP alone may never notice.
    pub silence_limit: Duration,
    /// A connection that has been idle for longer is tested before it is used.
    pub trusted_for: Duration,
}

/// The idle connections of all of a role's pools. What has broken one of them has broken them all.
#[derive(Default)]
pub(super) struct Idle(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    pools: Vec<Vec<(PgConnection, Instant)>>,
    /// How often all were dropped. One that was in use then is as suspect as the rest, and is not taken back.
    generation: u64,
}

impl Idle {
    pub fn drop_all(&self) {
        let mut kept = self.0.lock();
        kept.generation += 1;
        kept.pools.iter_mut().for_each(Vec::clear);
    }

    pub fn take_unused(&self) -> Vec<PgConnection> {
        let pools = &mut self.0.lock().pools;
        let unused = pools.iter_mut().flat_map(|idle| idle.extract_if(.., |(_, since)| since.elapsed() > KEEP_IDLE));
        unused.map(|(connection, _)| connection).collect()
    }
}

/// A single statement runs on `&Pool`, and anything longer through [`crate::with_connection`].
#[derive(Clone)]
pub struct Pool {
    connector: Arc<Connector>,
    purpose: &'static Purpose,
    turns: Arc<Semaphore>,
    idle: Arc<Idle>,
    /// Of this pool's connections in `idle`.
    index: usize,
}

impl Pool {
    pub(super) fn new(connector: &Arc<Connector>, idle: &Arc<Idle>, size: usize, purpose: &'static Purpose) -> Self {
        let pools = &mut idle.0.lock().pools;
        pools.push(Vec::new());
        let (connector, turns, idle) = (Arc::clone(connector), Arc::new(Semaphore::new(size)), Arc::clone(idle));
        Self { connector, purpose, turns, idle, index: pools.len() - 1 }
    }

    pub async fn acquire(&self) -> sqlx::Result<(PgConnection, Turn<'_>)> {
        let permit = Arc::clone(&self.turns).acquire_owned();
        let permit = match self.purpose.turn_limit {
            Some(limit) => timeout(limit, permit).await.map_err(|_| sqlx::Error::PoolTimedOut)?,
            None => permit.await,
        };
        let permit = permit.map_err(|_| sqlx::Error::PoolClosed)?;
        let mut turn = Turn { pool: self, permit, generation: self.idle.0.lock().generation };
        let kept = self.idle.0.lock().pools[self.index].pop();
        if let Some((mut connection, since)) = kept {
            if since.elapsed() < self.purpose.trusted_for || within(PING_LIMIT, connection.ping()).await.is_ok() {
                return Ok((connection, turn));
            }
            self.idle.drop_all();
            turn.generation += 1;
        }
        Ok((Box::pin(self.connector.connect(self.purpose)).await?, turn))
    }

    fn keep(&self, connection: PgConnection, generation: u64) {
        let mut kept = self.idle.0.lock();
        if kept.generation == generation {
            kept.pools[self.index].push((connection, Instant::now()));
        }
    }

    /// The rollback of a dropped transaction is sent only with the next message.
    async fn flush_and_keep(&self, mut connection: PgConnection, generation: u64) {
        match within(self.purpose.silence_limit, connection.ping()).await {
            Ok(()) => self.keep(connection, generation),
            Err::<_, sqlx::Error>(_) => self.idle.drop_all(),
        }
    }
}

/// The right to one of a pool's connections. A connection that is not given back is closed.
pub struct Turn<'a> {
    pool: &'a Pool,
    permit: OwnedSemaphorePermit,
    generation: u64,
}

impl Turn<'_> {
    pub fn silence_limit(&self) -> Duration {
        self.pool.purpose.silence_limit
    }

    /// `failure` is how the work on the connection ended.
    pub async fn give_back(self, connection: PgConnection, failure: Option<Code>) {
        let Self { pool, permit, generation } = self;
        match failure {
            // Work that has succeeded need not wait for the end of a transaction that it has dropped.
            None if connection.should_flush() => {
                let pool = pool.clone();
                tokio::spawn(async move { pool.flush_and_keep(connection, generation).map(|()| drop(permit)).await });
            }
            None => pool.keep(connection, generation),
            Some(Code::Unavailable) => pool.idle.drop_all(),
            Some(_) => pool.flush_and_keep(connection, generation).await,
        }
    }
}

/// Runs `$work`, a future that uses the connection `$name`, on one of the connections of `$pool`.
///
/// A macro, because the compiler cannot yet prove an async closure that borrows its argument `Send`.
#[macro_export]
macro_rules! with_connection {
    ($pool:expr, |$name:ident| $work:expr) => {
        async {
            let (mut connection, turn) = $pool.acquire().await?;
            let $name = &mut connection;
            let result = $crate::db::within(turn.silence_limit(), $work).await.map_err($crate::Problem::from);
            turn.give_back(connection, result.as_ref().err().map(|problem| problem.code)).await;
            result
        }
    };
}

/// The same for the methods of [`Executor`], whose errors are sqlx's own.
macro_rules! on_a_connection {
    ($pool:expr, |$name:ident| $work:expr) => {
        async move {
            let (mut $name, turn) = $pool.acquire().await?;
            let result = within(turn.silence_limit(), $work).await;
            turn.give_back($name, result.as_ref().err().map(Problem::database_code)).await;
            result
        }
    };
}

impl<'c> Executor<'c> for &'c Pool {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Either<PgQueryResult, PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        let all = on_a_connection!(self, |connection| connection.fetch_many(query).try_collect::<Vec<_>>());
        all.map_ok(|all| stream::iter(all).map(Ok)).try_flatten_stream().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        on_a_connection!(self, |connection| connection.fetch_optional(query)).boxed()
    }

    fn prepare_with<'e>(self, sql: SqlStr, types: &'e [PgTypeInfo]) -> BoxFuture<'e, sqlx::Result<PgStatement>>
    where
        'c: 'e,
    {
        on_a_connection!(self, |connection| connection.prepare_with(sql, types)).boxed()
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<Postgres>>>
    where
        'c: 'e,
    {
        on_a_connection!(self, |connection| connection.describe(sql)).boxed()
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Pool").finish_non_exhaustive()
    }
}
