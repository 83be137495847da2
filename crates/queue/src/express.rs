//! The first attempt at a message, straight from the process that has just committed it. That spares a
//! claim and its commit on every hop. The row stays as the guarantee: it falls due a moment later, and
//! then the relay delivers whatever this did not.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use txshop_runtime::{
    batcher::{Batcher, Job, Limits, answer_all},
    with_connection,
};
use txshop_wire::Role;

use crate::relay::{Relay, is_taken};

/// How long a new row is left to this attempt.
pub const HEAD_START: Duration = Duration::from_millis(500);
/// Nobody waits for a delivered row to go, so more of them may gather.
const PAUSE_BETWEEN_PURGES: Duration = Duration::from_millis(40);

const REPORT: &str = "
    WITH delivered AS (DELETE FROM messages WHERE id = ANY($1))
    UPDATE messages SET due_at = now() WHERE id = ANY($2) AND attempts = 0";

/// A row that has just been inserted.
#[derive(sqlx::FromRow)]
pub struct Queued {
    pub(crate) id: i64,
    pub(crate) destination: Role,
    pub(crate) alone: bool,
    pub(crate) call: String,
}

/// The ids that were taken, and those that were not.
type Report = (Vec<i64>, Vec<i64>);

pub(crate) struct Express {
    pub relay: Arc<Relay>,
    reports: Arc<Batcher<Report, ()>>,
}

impl Express {
    pub fn new(relay: Arc<Relay>) -> Self {
        let (reporter, limits) = (Arc::clone(&relay), Limits::for_max_batch(relay.max_batch));
        Self { relay, reports: Batcher::new("purge", limits, move |jobs| report(Arc::clone(&reporter), jobs)) }
    }

    pub fn deliver(&self, messages: Vec<Queued>) {
        let (relay, reports, committed) = (Arc::clone(&self.relay), Arc::clone(&self.reports), Instant::now());
        let sent: Vec<_> = messages
            .into_iter()
            .filter_map(|message| Some((message.id, relay.link.submit(|| message.call)?)))
            .collect();
        tokio::spawn(async move {
            let (mut taken, mut left) = Report::default();
            for (id, answer) in sent {
                if is_taken(&answer.await) { taken.push(id) } else { left.push(id) }
            }
            relay.measure(taken.iter().map(|_| committed.elapsed().as_secs_f64()));
            // If this fails, the rows fall due and their receivers see duplicates.
            let _ = reports.submit((taken, left), 0).await;
        });
    }
}

async fn report(relay: Arc<Relay>, jobs: Vec<Job<Report, ()>>) {
    let taken: Vec<i64> = jobs.iter().flat_map(|job| &job.input.0).copied().collect();
    let left: Vec<i64> = jobs.iter().flat_map(|job| &job.input.1).copied().collect();
    let statement = sqlx::query(REPORT).bind(&taken).bind(&left);
    let reported = with_connection!(relay.connections, |connection| statement.execute(connection)).await;
    let results = reported.map(|_| vec![(); jobs.len()]);
    answer_all(jobs, results);
    if !left.is_empty() {
        relay.wake.notify_one();
    } else if taken.len() > 1 {
        tokio::time::sleep(PAUSE_BETWEEN_PURGES).await;
    }
}
