//! Connections to Postgres, in a pool for each kind of work.

mod connector;
mod identity;
mod pool;
mod role;
mod servers;
mod url;
mod writes;

use std::{
    io::{self, ErrorKind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use sqlx::{AssertSqlSafe, Executor, PgPool};
use tokio::time::{sleep, timeout};

use self::{
    connector::{Connector, Source},
    pool::{Idle, Purpose},
};
pub use self::{
    identity::Identity,
    pool::Pool,
    role::Database,
    servers::Servers,
    url::{connect_options, parse_url},
    writes::Writes,
};
use crate::outage::Outage;

/// The connections of [`Connections::pool`].
pub const POOL_SIZE: usize = 6;

const SILENCE_LIMIT: Duration = Duration::from_secs(10);

/// Batch statements are planned once, perhaps on an empty table. This leaves the planner only the plan
/// that is right at every size: fetch `key = ANY($1)` by index, and hash-join it to the batch. The default
/// compression would be a third of a large input's cost.
const BATCHES: Purpose = Purpose {
    session: "SET lock_timeout = '500ms'",
    planner: "
        SET plan_cache_mode = force_generic_plan;
        SET enable_seqscan = off;
        SET enable_bitmapscan = off;
        SET enable_nestloop = off;
        SET enable_mergejoin = off;
        SELECT set_config(name, 'lz4', false) FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)",
    turn_limit: None,
    silence_limit: SILENCE_LIMIT,
    trusted_for: Duration::from_secs(5),
};

/// Queries read pages in the order of an index. A bitmap scan loses that order, and reads all that matches.
const QUERIES: Purpose = Purpose {
    session: "SET lock_timeout = '2s'",
    planner: "SET plan_cache_mode = force_custom_plan; SET enable_bitmapscan = off",
    turn_limit: Some(Duration::from_secs(2)),
    silence_limit: SILENCE_LIMIT,
    trusted_for: Duration::ZERO,
};

const SCANS: Purpose = Purpose { turn_limit: None, silence_limit: Duration::from_mins(10), ..QUERIES };

/// Where connections come from. Made from a `&PgPool`, it takes them out of that pool for good, as they are needed.
#[derive(Clone)]
pub struct Connections {
    /// For everything that is not on a transaction's path, such as listing.
    pub pool: Pool,
    connector: Arc<Connector>,
    idle: Arc<Idle>,
    vacuums: Pool,
}

impl From<&PgPool> for Connections {
    fn from(pool: &PgPool) -> Self {
        Self::new(Source::Pool(pool.clone()))
    }
}

impl Connections {
    fn new(source: Source) -> Self {
        let (connector, idle) = (Arc::new(Connector::new(source)), Arc::default());
        let (pool, vacuums) =
            (Pool::new(&connector, &idle, POOL_SIZE, &QUERIES), Pool::new(&connector, &idle, 1, &SCANS));
        Self { pool, connector, idle, vacuums }
    }

    /// Connections for one kind of batch work, which nothing else can use up.
    pub fn reserve(&self, size: usize) -> Pool {
        Pool::new(&self.connector, &self.idle, size, &BATCHES)
    }

    /// The same for single statements that may wait for a lock.
    pub fn reserve_for_queries(&self, size: usize) -> Pool {
        Pool::new(&self.connector, &self.idle, size, &QUERIES)
    }

    /// The same for statements that read whole tables.
    pub fn reserve_for_scans(&self, size: usize) -> Pool {
        Pool::new(&self.connector, &self.idle, size, &SCANS)
    }

    /// Keeps queue-like tables small. Autovacuum comes once a minute, by when such a table holds a
    /// million dead rows. Whoever deletes rows adds them to the returned count.
    pub fn vacuum_as_it_churns(&self, tables: &'static str) -> Churn {
        let (churn, pool) = (Churn::default(), self.vacuums.clone());
        let dead_rows = Arc::clone(&churn.0);
        tokio::spawn(async move {
            let outage = Outage::default();
            loop {
                sleep(Duration::from_secs(1)).await;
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

#[derive(Clone, Default)]
pub struct Churn(Arc<AtomicUsize>);

impl Churn {
    pub fn add(&self, dead_rows: usize) {
        self.0.fetch_add(dead_rows, Ordering::Relaxed);
    }
}

/// Gives up on a server that has been silent for `limit`.
pub async fn within<T, E: From<sqlx::Error>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let silence = || sqlx::Error::from(io::Error::new(ErrorKind::TimedOut, format!("no answer within {limit:?}")));
    timeout(limit, work).await.unwrap_or_else(|_| Err(silence().into()))
}

/// One column of a batch, to bind as an array for `unnest`.
pub fn column<'a, T: 'a, V>(rows: impl IntoIterator<Item = &'a T>, value: impl FnMut(&'a T) -> V) -> Vec<V> {
    rows.into_iter().map(value).collect()
}

/// The same for a column that is often all null. `unnest` pads an empty array with nulls, and has less to read.
pub fn sparse_column<'a, T, V>(rows: &'a [T], value: impl FnMut(&'a T) -> Option<V>) -> Vec<Option<V>> {
    Some(column(rows, value)).filter(|values| values.iter().any(Option::is_some)).unwrap_or_default()
}

/// Runs a library's migration, which must be safe to repeat. Replicas that start together take turns.
pub async fn migrate(pool: &PgPool, migration: &str) -> sqlx::Result<()> {
    pool.execute(AssertSqlSafe(format!("SELECT pg_advisory_xact_lock(hashtext('txshop')); {migration}")))
        .await
        .map(drop)
}
