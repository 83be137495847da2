//! A durable queue of messages. Each service's outbox is one, and so is the broker's list of committed
//! messages.
//!
//! A transaction writes its messages as a parcel for each destination, and `express` sends them as soon
//! as it has committed. Whatever that leaves, the `relay` unpacks and retries message by message.
//! Delivery is at least once: a message goes only when its receiver has answered for it.

mod detour;
mod express;
mod relay;

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use sqlx::{
    AssertSqlSafe, FromRow, PgConnection, PgPool, Postgres,
    postgres::{PgArguments, PgRow},
    query::QueryAs,
};
use tokio::sync::Notify;
use txshop_runtime::{db::Database, link::Link, options::RoleOptions};
use txshop_wire::{
    Problem, Role, Stuck,
    message::{Message, Undelivered},
};
use uuid::Uuid;

pub use express::Parcel;

use crate::{express::Express, relay::Relay};

const PACK: &str = "
    packed AS (
        SELECT destination, alone, array_agg(tx_id), array_agg(call)
        FROM new AS message (destination, tx_id, alone, call) GROUP BY destination, alone
    )";

pub struct Queue {
    pool: PgPool,
    /// One for each destination.
    lines: Vec<Express>,
}

impl Queue {
    /// Each destination has its own relay, so one that is down holds up no other.
    pub fn new(
        database: &Database,
        options: &RoleOptions,
        destinations: impl IntoIterator<Item = Role>,
        poll_only: Option<Duration>,
    ) -> anyhow::Result<Self> {
        let churn = database.vacuum_as_it_churns("parcels, messages");
        let max_batch = usize::from(options.tuning.max_batch);
        let mut lines = Vec::new();
        for destination in destinations {
            let relay = Relay {
                destination,
                link: Link::of_role(destination, options)?,
                connections: database.reserve(2 * Relay::lanes(max_batch)),
                pool: database.pool.clone(),
                wake: Notify::new(),
                churn: churn.clone(),
                max_batch,
                poll_only,
            };
            lines.push(Express::new(Arc::new(relay)));
        }
        Ok(Self { pool: database.pool.clone(), lines })
    }

    pub fn start(&self) {
        self.lines.iter().for_each(|line| line.relay.start());
    }

    /// Adds messages as part of the caller's transaction. Call [`Self::committed`] once it has.
    pub async fn insert(&self, connection: &mut PgConnection, mut messages: Vec<Message>) -> sqlx::Result<Vec<Parcel>> {
        let mut parcels = Vec::new();
        while let Some(&Message { destination, alone, .. }) = messages.first() {
            let together = messages.extract_if(.., |next| (next.destination, next.alone) == (destination, alone));
            let (tx_ids, calls): (Vec<Uuid>, Vec<String>) = together.map(|next| (next.tx_id, next.call)).unzip();
            let insert = self.store("packed AS (SELECT $2, $3, $4, $5)", "id");
            let (id,) =
                insert.bind(destination).bind(alone).bind(tx_ids).bind(&calls).fetch_one(&mut *connection).await?;
            parcels.push(Parcel { id, destination, alone, calls });
        }
        Ok(parcels)
    }

    /// The same, for messages that `with` selects as `new`, in the order of [`Message`]'s fields. Its
    /// parameters start at `$2`.
    pub fn insert_from(&self, with: &'static str) -> QueryAs<'static, Postgres, Parcel, PgArguments> {
        self.store(&format!("{with}, {PACK}"), "id, destination, alone, calls")
    }

    /// Inserts the parcels that `with` selects as `packed`.
    fn store<Row: for<'r> FromRow<'r, PgRow>>(
        &self,
        with: &str,
        returning: &str,
    ) -> QueryAs<'static, Postgres, Row, PgArguments> {
        let insert = format!(
            "WITH {with}
             INSERT INTO parcels (destination, alone, tx_ids, calls, due_at)
             SELECT *, CASE WHEN alone THEN now() ELSE now() + make_interval(secs => $1) END
             FROM packed AS parcel (destination, alone) RETURNING {returning}"
        );
        let head_start = if self.express_lines().next().is_some() { express::HEAD_START } else { Duration::ZERO };
        sqlx::query_as(AssertSqlSafe(insert)).bind(head_start.as_secs_f64())
    }

    fn express_lines(&self) -> impl Iterator<Item = &Express> {
        self.lines.iter().filter(|line| line.relay.poll_only.is_none())
    }

    pub fn committed(&self, parcels: Vec<Parcel>) {
        for parcel in parcels {
            match self.express_lines().find(|line| line.relay.destination == parcel.destination) {
                Some(line) if parcel.alone => line.relay.wake.notify_one(),
                Some(line) => line.deliver(parcel),
                None => {}
            }
        }
    }

    pub async fn count(&self) -> Result<u64, Problem> {
        let count: i64 = sqlx::query_scalar("SELECT count(*) FROM undelivered_messages").fetch_one(&self.pool).await?;
        Ok(count.unsigned_abs())
    }

    pub async fn undelivered(&self, tx_ids: &[Uuid]) -> Result<Vec<Undelivered>, Problem> {
        #[derive(FromRow)]
        struct Row {
            tx_id: Uuid,
            created_at: DateTime<Utc>,
            call: String,
            #[sqlx(flatten)]
            stuck: Stuck,
        }
        let rows: Vec<Row> = sqlx::query_as(
            "SELECT tx_id, created_at, call, nullif(attempts, 0) AS attempts, last_error,
                    CASE WHEN last_error IS NOT NULL THEN due_at END AS next_retry_at
             FROM undelivered_messages WHERE tx_id = ANY($1)",
        )
        .bind(tx_ids)
        .fetch_all(&self.pool)
        .await?;
        let undelivered = rows.into_iter().map(|row| Undelivered::new(row.tx_id, row.created_at, &row.call, row.stuck));
        Ok(undelivered.collect())
    }

    /// Makes an order's failed messages due now.
    pub async fn retry(&self, tx_id: Uuid) -> Result<(), Problem> {
        sqlx::query(
            "UPDATE messages SET due_at = now()
             WHERE id IN (SELECT id FROM messages WHERE tx_id = $1 AND last_error IS NOT NULL FOR UPDATE SKIP LOCKED)",
        )
        .bind(tx_id)
        .execute(&self.pool)
        .await?;
        self.lines.iter().for_each(|line| line.relay.wake.notify_one());
        Ok(())
    }
}
