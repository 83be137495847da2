//! The first attempt at a parcel, straight from the process that has just committed it. That spares a
//! claim and its commit on every hop. The row stays as the guarantee: it falls due a moment later, and
//! then the relay delivers whatever this did not.

use std::{
    iter::repeat_n,
    sync::Arc,
    time::{Duration, Instant},
};

use txshop_runtime::{
    batcher::{Batcher, Job, Limits, answer_all},
    db::column,
    link::Lane,
    with_connection,
};
use txshop_wire::{Problem, Role};

use crate::relay::{Relay, is_taken};

/// How long a new parcel is left to this attempt.
pub const HEAD_START: Duration = Duration::from_millis(500);
/// Nobody waits for a delivered parcel to go, so more of them may gather.
const PAUSE_BETWEEN_PURGES: Duration = Duration::from_millis(100);

/// A row that has just been inserted.
#[derive(sqlx::FromRow)]
pub struct Parcel {
    pub(crate) id: i64,
    pub(crate) destination: Role,
    pub(crate) alone: bool,
    pub(crate) calls: Vec<String>,
}

pub(crate) struct Express {
    pub relay: Arc<Relay>,
    lane: Lane,
    purges: Arc<Batcher<i64, ()>>,
}

impl Express {
    pub fn new(relay: Arc<Relay>) -> Self {
        let (purger, limits) = (Arc::clone(&relay), Limits::for_max_batch(relay.max_batch));
        let purges = Batcher::new("purge", limits, move |jobs| purge(Arc::clone(&purger), jobs));
        Self { lane: Lane::to(&relay.link.peer, relay.max_batch), relay, purges }
    }

    pub fn deliver(&self, Parcel { id, calls, .. }: Parcel) {
        let (relay, purges, committed) = (Arc::clone(&self.relay), Arc::clone(&self.purges), Instant::now());
        let sent: Vec<_> = calls.into_iter().map(|call| self.lane.submit(call)).collect();
        tokio::spawn(async move {
            let mut taken = Vec::with_capacity(sent.len());
            for answer in sent {
                taken.push(is_taken(&answer.await));
            }
            let delivered = taken.iter().filter(|taken| **taken).count();
            relay.measure(repeat_n(committed.elapsed().as_secs_f64(), delivered));
            // If this fails, the parcel falls due and its receiver sees duplicates.
            let _ =
                if delivered == taken.len() { purges.submit(id, 0).await } else { hand_over(&relay, id, &taken).await };
        });
    }
}

async fn hand_over(relay: &Relay, id: i64, taken: &[bool]) -> Result<(), Problem> {
    let update = sqlx::query("UPDATE parcels SET taken = $2, due_at = now() WHERE id = $1").bind(id).bind(taken);
    with_connection!(relay.connections, |connection| update.execute(connection)).await?;
    relay.wake.notify_one();
    Ok(())
}

async fn purge(relay: Arc<Relay>, jobs: Vec<Job<i64, ()>>) {
    let delete = sqlx::query("DELETE FROM parcels WHERE id = ANY($1)").bind(column(&jobs, |job| job.input));
    let deleted = with_connection!(relay.connections, |connection| delete.execute(connection)).await;
    let count = jobs.len();
    answer_all(jobs, deleted.map(|_| vec![(); count]));
    if count < relay.max_batch {
        tokio::time::sleep(PAUSE_BETWEEN_PURGES).await;
    }
}
