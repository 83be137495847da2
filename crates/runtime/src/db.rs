//! A role's own database.

use std::{
    ops::{Deref, DerefMut},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use backon::Retryable;
use parking_lot::Mutex;
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, Executor, PgConnection, PgPool, Postgres,
    migrate::{MigrateError, Migrator},
    pool::PoolConnection,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::sync::{Semaphore, SemaphorePermit};
use txshop_wire::{Code, Problem, Role};

use crate::{backoff, outage::Outage};

static COMMON_MIGRATIONS: Migrator = sqlx::migrate!("../../migrations/common");

/// A paused process must not keep its locks, and a commit must be durable whatever the server's default.
const EVERY_SESSION: &str = "
    SET idle_in_transaction_session_timeout = '5s';
    SET default_transaction_isolation = 'read committed';
    SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';";

/// Batch statements are planned once, perhaps on an empty table. This leaves the planner only the plan
/// that is right at every size: fetch `key = ANY($1)` by index, and hash-join it to the batch.
const BATCH_SESSION: &str = "
    SET plan_cache_mode = force_generic_plan;
    SET enable_seqscan = off;
    SET enable_bitmapscan = off;
    SET enable_nestloop = off;
    SET enable_mergejoin = off;
    SET lock_timeout = '500ms';";

const QUERY_SESSION: &str = "SET plan_cache_mode = force_custom_plan; SET lock_timeout = '2s';";

/// The connections of [`Database::pool`].
pub const POOL_SIZE: u32 = 6;

/// After this long the server is taken to be cut off, which TCP alone may never notice.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Database {
    options: PgConnectOptions,
    /// For everything that is not on an order's path: listing, the catalogue, the audit.
    pub pool: PgPool,
}

impl Database {
    /// Connects later, when needed, so that roles and databases can start in any order.
    pub fn open(url: &str, role: Role) -> anyhow::Result<Self> {
        let options: PgConnectOptions = url.parse().context("--database-url is not a Postgres URL")?;
        let options = options.application_name(&format!("txshop {role}")).disable_statement_logging();
        let pool = pool_options(POOL_SIZE, QUERY_SESSION).connect_lazy_with(options.clone());
        Ok(Self { options, pool })
    }

    pub fn name(&self) -> &str {
        self.options.get_database().unwrap_or(self.options.get_username())
    }

    /// Runs the migrations that every database has, and these. Waits for the server for as long as it takes.
    pub async fn migrate(&self, folders: &[&Migrator]) -> anyhow::Result<()> {
        let migrations = folders.iter().flat_map(|folder| folder.iter()).chain(COMMON_MIGRATIONS.iter());
        let migrator = Migrator::with_migrations(migrations.cloned().collect());
        let attempt = || async {
            let mut connection = self.options.connect().await?;
            migrator.run_direct(None, &mut connection, false).await?;
            Ok(connection.close().await?)
        };
        attempt
            .retry(backoff::schedule())
            .when(|error| match error {
                MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => is_outage(error),
                _ => false,
            })
            .notify(|error, _| tracing::warn!("waiting for the database: {error}"))
            .await
            .context("cannot migrate the database")
    }

    /// Connections for one kind of batch work, which nothing else can use up.
    pub fn reserve(&self, size: usize) -> Connections {
        let options = pool_options(size as u32, BATCH_SESSION).test_before_acquire(false);
        Connections {
            pool: options.connect_lazy_with(self.options.clone()),
            turns: Semaphore::new(size),
            kept: Mutex::default(),
        }
    }

    /// Keeps queue-like tables small. Autovacuum comes once a minute, by when such a table holds a
    /// million dead rows. Whoever deletes rows adds them to the returned count.
    pub fn vacuum_as_it_churns(&self, tables: &'static str) -> Churn {
        let (churn, pool) = (Churn::default(), self.pool.clone());
        let dead_rows = Arc::clone(&churn.0);
        tokio::spawn(async move {
            let outage = Outage::default();
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                if dead_rows.load(Ordering::Relaxed) > 2_000 {
                    dead_rows.store(0, Ordering::Relaxed);
                    let vacuum = format!("VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON, TRUNCATE false) {tables}");
                    let vacuumed = pool.execute(AssertSqlSafe(vacuum)).await;
                    outage.note(format_args!("vacuuming {tables}"), &vacuumed);
                }
            }
        });
        churn
    }
}

fn is_outage(error: &sqlx::Error) -> bool {
    Problem::database_code(error) == Code::Unavailable
}

fn pool_options(size: u32, session: &'static str) -> PgPoolOptions {
    PgPoolOptions::new().max_connections(size).acquire_timeout(Duration::from_secs(2)).after_connect(
        move |connection, _| {
            Box::pin(async move {
                connection.execute(AssertSqlSafe(format!("{EVERY_SESSION}{session}"))).await?;
                Ok(())
            })
        },
    )
}

#[derive(Clone, Default)]
pub struct Churn(Arc<AtomicUsize>);

impl Churn {
    pub fn add(&self, dead_rows: usize) {
        self.0.fetch_add(dead_rows, Ordering::Relaxed);
    }
}

/// A pool that keeps a connection after good use, since handing it back to sqlx costs a round trip.
pub struct Connections {
    pool: PgPool,
    turns: Semaphore,
    kept: Mutex<Vec<PoolConnection<Postgres>>>,
}

impl Connections {
    pub async fn acquire(&self) -> Result<Borrowed<'_>, Problem> {
        let turn = self.turns.acquire().await.map_err(|closed| Code::Internal.because(closed.to_string()))?;
        let kept = self.kept.lock().pop();
        let connection = match kept {
            Some(connection) => connection,
            None => self.pool.acquire().await?,
        };
        Ok(Borrowed { connection, owner: self, _turn: turn })
    }
}

/// Dropping it returns the connection to sqlx, which rolls it back and tests it.
pub struct Borrowed<'a> {
    connection: PoolConnection<Postgres>,
    owner: &'a Connections,
    _turn: SemaphorePermit<'a>,
}

impl Borrowed<'_> {
    /// Passes `result` on, and keeps the connection if it was a success.
    pub fn finish<T>(mut self, result: Result<T, Problem>) -> Result<T, Problem> {
        match &result {
            Ok(_) => self.owner.kept.lock().push(self.connection),
            // After a restart of the server, the other kept connections are dead too.
            Err(problem) if problem.code == Code::Unavailable => {
                self.connection.close_on_drop();
                self.owner.kept.lock().clear();
            }
            Err(_) => {}
        }
        result
    }
}

impl Deref for Borrowed<'_> {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.connection
    }
}

impl DerefMut for Borrowed<'_> {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.connection
    }
}

/// Runs `$work`, a future that uses the connection `$name`, on one of `$connections`.
///
/// A macro, because the compiler cannot yet prove an async closure that borrows its argument `Send`.
#[macro_export]
macro_rules! with_connection {
    ($connections:expr, |$name:ident| $work:expr) => {
        async {
            let mut borrowed = $connections.acquire().await?;
            let $name: &mut ::sqlx::PgConnection = &mut borrowed;
            let result = $crate::db::unless_silent($work).await;
            borrowed.finish(result)
        }
    };
}

pub async fn unless_silent<T>(work: impl Future<Output = Result<T, impl Into<Problem>>>) -> Result<T, Problem> {
    match tokio::time::timeout(SILENCE_LIMIT, work).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(Code::Unavailable.because("database: no answer")),
    }
}

/// One column of a batch, to bind as an array for `unnest`.
pub fn column<'a, T: 'a, V>(rows: impl IntoIterator<Item = &'a T>, value: impl FnMut(&'a T) -> V) -> Vec<V> {
    rows.into_iter().map(value).collect()
}
