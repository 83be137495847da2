//! Claims one topic's due messages under a lease, and delivers each on its own, with its own back-off. If this
//! process dies, the leases run out and the messages fall due again.

use std::{
    collections::HashMap,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::FutureExt;
use metrics::{Counter, Histogram};
use sqlx::PgConnection;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep},
};
use txshop_protocol::STUCK_AFTER;
use txshop_runtime::{
    backoff,
    batcher::MAX_BATCH_BYTES,
    db::{Churn, Pool, column},
    outage::Outage,
    with_connection,
};
use uuid::Uuid;

use crate::{Failure, Message, Settings, Transport};

const LEASE: Duration = Duration::from_millis(2_500);
const RENEW_AFTER: Duration = Duration::from_millis(800);
/// Deliveries that end within this time of each other share a statement.
const SHORTEST_PAUSE: Duration = Duration::from_millis(3);
const MAX_UNDER_WAY: usize = 8_192;
const MAX_BYTES_UNDER_WAY: usize = 32 << 20;

const SECONDS_UNTIL_DUE: &str = "
    SELECT date_part('epoch', least((SELECT min(due_at) FROM txshop_outbox_batches WHERE topic = $1),
                                    (SELECT min(due_at) FROM txshop_outbox WHERE topic = $1)) - now())";

const UNPACK: &str = "
    WITH due AS (
        DELETE FROM txshop_outbox_batches WHERE batch_id = ANY(ARRAY(
            SELECT batch_id FROM txshop_outbox_batches WHERE topic = $1 AND due_at <= now() FOR UPDATE SKIP LOCKED
        )) RETURNING *
    )
    INSERT INTO txshop_outbox (topic, created_at, due_at, id, payload)
    SELECT topic, created_at, due_at, unnest(ids), unnest(payloads) FROM due";

/// It keeps no cursor, which would skip rows that commit out of order.
const CLAIM: &str = "
    WITH due AS (
        SELECT number, octet_length(payload) AS bytes FROM txshop_outbox
        WHERE topic = $1 AND due_at <= now() ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED
    ), measured AS (
        SELECT number, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) - bytes AS bytes_before FROM due
    )
    UPDATE txshop_outbox SET is_leased = true, attempts = least(attempts, 2e9::int) + 1, due_at = now() + make_interval(secs => $4)
    WHERE number = ANY(ARRAY(SELECT number FROM measured WHERE bytes_before < $3))
    RETURNING number, id, payload, attempts, date_part('epoch', now() - created_at)";

const RENEW: &str = "UPDATE txshop_outbox SET due_at = now() + make_interval(secs => $2) WHERE number = ANY($1)";

/// A wait of over a minute is one that the receiver has asked for.
const HURRY: &str = "
    UPDATE txshop_outbox SET due_at = now() WHERE number = ANY(ARRAY(
        SELECT number FROM txshop_outbox
        WHERE topic = $1 AND due_at BETWEEN now() + interval '2 seconds' AND now() + interval '1 minute' AND NOT is_leased
        FOR UPDATE SKIP LOCKED
    ))";

const FINISH: &str = "
    WITH delivered AS (DELETE FROM txshop_outbox WHERE number = ANY($1))
    UPDATE txshop_outbox AS old
    SET is_leased = false, due_at = now() + make_interval(secs => wait_s), last_error = cause,
        payload = coalesce(failed.payload, old.payload)
    FROM unnest($2::int8[], $3::float8[], $4::text[], $5::text[]) AS failed (number, wait_s, cause, payload)
    WHERE old.number = ANY($2) AND old.number = failed.number";

pub(crate) struct Topic {
    pub name: String,
    pub transport: Box<dyn Transport>,
    pub connections: Pool,
    pub settings: Settings,
    pub wake: Notify,
    /// A message that had been failing for long has got through, so the others may well too.
    has_recovered: AtomicBool,
    churn: Churn,
    lag: Histogram,
    retries: Counter,
}

/// A row's number, and if its delivery failed, why and how long it is to wait.
type Ended = (i64, Option<(Failure, Duration)>);

#[derive(Default)]
struct Deliveries {
    under_way: JoinSet<Ended>,
    ended: Vec<Ended>,
    /// The size of each message in either of those.
    leased: HashMap<i64, usize>,
}

impl Topic {
    pub fn new(name: &str, transport: Box<dyn Transport>, connections: Pool, settings: Settings, churn: Churn) -> Self {
        let lag = metrics::histogram!("txshop_message_lag_seconds", "destination" => name.to_owned());
        let retries = metrics::counter!("txshop_retries_total", "service" => name.to_owned());
        Self {
            name: name.into(),
            transport,
            connections,
            settings,
            wake: Notify::new(),
            has_recovered: AtomicBool::new(false),
            churn,
            lag,
            retries,
        }
    }

    fn count_delivered(&self, age_s: f64, is_delivered: bool) {
        if is_delivered {
            self.churn.add(1);
            self.lag.record(age_s);
        }
    }

    pub fn deliver_at_once(&self, message: Message, since: std::time::Instant) -> impl Future<Output = bool> {
        let delivered = self.transport.deliver_at_once(message);
        delivered.inspect(move |is_delivered| self.count_delivered(since.elapsed().as_secs_f64(), *is_delivered))
    }

    pub async fn deliver_forever(self: Arc<Self>) {
        let (mut deliveries, outage) = (Deliveries::default(), Outage::default());
        let [mut next_look, mut next_renewal, mut next_hurry] = [Instant::now(); 3];
        loop {
            deliveries.ended.extend(std::iter::from_fn(|| deliveries.under_way.try_join_next()).flatten());
            let round = with_connection!(self.connections, |connection| async {
                if self.finish(connection, &mut deliveries).await? && !self.settings.only_polls {
                    next_look = Instant::now();
                }
                if Instant::now() >= next_renewal && !deliveries.leased.is_empty() {
                    let numbers: Vec<i64> = deliveries.leased.keys().copied().collect();
                    sqlx::query(RENEW).bind(numbers).bind(LEASE.as_secs_f64()).execute(&mut *connection).await?;
                    next_renewal = Instant::now() + RENEW_AFTER;
                }
                if Instant::now() >= next_hurry && self.has_recovered.swap(false, Ordering::Relaxed) {
                    sqlx::query(HURRY).bind(&self.name).execute(&mut *connection).await?;
                    next_hurry = Instant::now() + STUCK_AFTER;
                }
                if Instant::now() >= next_look {
                    next_look = Instant::now() + self.look(connection, &mut deliveries).await?;
                }
                Ok::<_, sqlx::Error>(())
            });
            let round = round.await;
            outage.note(format_args!("relaying to {}", self.name), &round);
            if round.is_err() {
                sleep(RENEW_AFTER).await;
            }
            let until_look = next_look.saturating_duration_since(Instant::now());
            tokio::select! {
                () = sleep(if deliveries.leased.is_empty() { until_look } else { until_look.min(RENEW_AFTER) }) => {}
                () = self.wake.notified(), if !self.settings.only_polls => next_look = Instant::now(),
                Some(ended) = deliveries.under_way.join_next() => {
                    deliveries.ended.extend(ended);
                    sleep(SHORTEST_PAUSE).await;
                }
            }
        }
    }

    /// Writes how deliveries have ended, and says whether any had.
    async fn finish(&self, connection: &mut PgConnection, deliveries: &mut Deliveries) -> sqlx::Result<bool> {
        let ended = &deliveries.ended;
        if ended.is_empty() {
            return Ok(false);
        }
        let failed: Vec<_> = ended.iter().filter_map(|(number, failure)| Some((*number, failure.as_ref()?))).collect();
        let cause = |failure: &Failure| format!("message to {}: {}", self.name, failure.cause.replace('\0', " "));
        sqlx::query(FINISH)
            .bind(column(ended.iter().filter(|(_, failure)| failure.is_none()), |(number, _)| number))
            .bind(column(&failed, |(number, _)| number))
            .bind(column(&failed, |(_, (_, wait))| wait.as_secs_f64()))
            .bind(column(&failed, |(_, (failure, _))| cause(failure)))
            .bind(column(&failed, |(_, (failure, _))| failure.payload.as_deref()))
            .execute(connection)
            .await?;
        self.churn.add(2 * ended.len());
        self.retries.increment(failed.len() as u64);
        for (number, _) in deliveries.ended.drain(..) {
            deliveries.leased.remove(&number);
        }
        Ok(true)
    }

    /// Starts to deliver what is due, and says how soon to look again.
    async fn look(
        self: &Arc<Self>,
        connection: &mut PgConnection,
        deliveries: &mut Deliveries,
    ) -> sqlx::Result<Duration> {
        let (Settings { max_batch, poll, only_polls }, leased) = (self.settings, &mut deliveries.leased);
        if leased.len() >= MAX_UNDER_WAY || leased.values().sum::<usize>() >= MAX_BYTES_UNDER_WAY {
            return Ok(poll);
        }
        match sqlx::query_scalar(SECONDS_UNTIL_DUE).bind(&self.name).fetch_one(&mut *connection).await? {
            Some(..=0.0) => {}
            Some(seconds) if !only_polls => return Ok(Duration::from_secs_f64(poll.as_secs_f64().min(seconds))),
            _ => return Ok(poll),
        }
        sqlx::query(UNPACK).bind(&self.name).execute(&mut *connection).await?;
        let claim = sqlx::query_as(CLAIM).bind(&self.name).bind(max_batch as i64).bind(MAX_BATCH_BYTES as i64);
        let claimed: Vec<(i64, Uuid, String, i32, f64)> = claim.bind(LEASE.as_secs_f64()).fetch_all(connection).await?;
        let is_full =
            claimed.len() == max_batch || claimed.iter().map(|row| row.2.len()).sum::<usize>() >= MAX_BATCH_BYTES;
        for (number, id, payload, attempts, age_s) in claimed {
            if leased.insert(number, payload.len()).is_none() {
                let message = Message { id, topic: self.name.clone(), payload };
                deliveries.under_way.spawn(Arc::clone(self).deliver(number, message, attempts, age_s));
            }
        }
        Ok(if is_full {
            Duration::ZERO
        } else if only_polls {
            poll
        } else {
            SHORTEST_PAUSE
        })
    }

    async fn deliver(self: Arc<Self>, number: i64, message: Message, attempts: i32, age_s: f64) -> Ended {
        let delivered = AssertUnwindSafe(async { self.transport.deliver(message).await }).catch_unwind().await;
        let delivered = delivered.unwrap_or_else(|_| {
            Err(Failure { cause: "the transport panicked".into(), payload: None, retry_after: None })
        });
        self.count_delivered(age_s, delivered.is_ok());
        let (attempts, age) =
            (attempts.unsigned_abs() as usize, Duration::try_from_secs_f64(age_s).unwrap_or_default());
        if delivered.is_ok() && attempts > 1 && age >= STUCK_AFTER {
            self.has_recovered.store(true, Ordering::Relaxed);
        }
        // A message that is old because no relay ran has not been failing all that time.
        let wait = backoff::after_long(attempts, if attempts > 3 { age } else { Duration::ZERO });
        (
            number,
            delivered.err().map(|failure| {
                let wait = wait.max(failure.retry_after.unwrap_or_default());
                (failure, wait)
            }),
        )
    }
}
