//! Calls to a participant that takes batches. All that are waiting travel as one `POST /batch`.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use tokio::{sync::Semaphore, time::sleep};
use txshop_protocol::{Answer, Call, Code, Mode, Step};

use crate::{
    batcher::{Batcher, Job, Limits, answer_all},
    peer::Peer,
};

/// Bounds the rate of requests to a peer that is down, however many calls wait for it.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(20);
/// A call whose row is locked tries again in later batches, each time after a longer pause, for 0.36 s in all. That
/// outlasts an XA branch. Calls that wait alone lock rows in turn, which sends ever more of their neighbours to wait too.
const ATTEMPTS_IN_BATCHES: u32 = 10;
const PAUSE_AFTER_BUSY: Duration = Duration::from_millis(10);

/// Whatever answers a participant's calls.
pub trait Endpoint: Send + Sync {
    /// One attempt, which must end by itself.
    fn call<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Answer>;
}

pub struct Link {
    pub peer: Arc<Peer>,
    /// For fresh calls, and for repeats. The semaphore bounds the connections of those that wait for a lock.
    queues: [(Queue, Semaphore); 2],
    prepares: Queue,
    /// They free locks, and so must never queue behind a call that wants one.
    xa_commits: Queue,
}

type Queue = Arc<Batcher<String, Answer>>;

impl Endpoint for Link {
    fn call<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Answer> {
        Box::pin(async move {
            let (queue, turns) = &self.queues[usize::from(call.is_repeat)];
            let (queue, attempts) = match (call.op.mode, call.op.step, call.is_repeat) {
                (Mode::Xa, Step::Forward, false) => (&self.prepares, 1),
                (Mode::Xa, Step::Commit, false) => (&self.xa_commits, 1),
                // A rollback may wait for a duplicate of its prepare.
                (Mode::Xa, ..) => (queue, 0),
                (.., true) => (queue, 1),
                (.., false) => (queue, ATTEMPTS_IN_BATCHES),
            };
            for attempt in 0..attempts {
                // Another replica's batch has let go by the second time.
                if attempt > 1 {
                    Box::pin(sleep(PAUSE_AFTER_BUSY * (attempt - 1))).await;
                }
                match submit(queue, call.to_json()).await {
                    Answer::Unknown(problem) if problem.code == Code::Busy => {}
                    answer => return answer,
                }
            }
            // With every turn taken, the row is unlikely to come free soon. XA has a bound of its own.
            let Ok(_turn) = turns.try_acquire_many((call.op.mode != Mode::Xa).into()) else {
                return Code::Busy.because("a row is locked, and many calls are waiting for locks").into();
            };
            let answers = Box::pin(self.peer.send_batch(&[&call.to_json()], true)).await;
            answers.map_or_else(Answer::Unknown, |mut answers| answers.swap_remove(0))
        })
    }
}

impl Link {
    pub fn new(peer: &Arc<Peer>, max_batch: usize) -> Self {
        let queue = |limits: Limits| {
            let (name, receiver) = (format!("to_{}", peer.name), Arc::clone(peer));
            Batcher::new(&name, limits, move |jobs| send_jobs(Arc::clone(&receiver), jobs))
        };
        // Each is a transaction of its own, whose locks last until the slowest of its batch has ended.
        let xa = Limits { max_batch: max_batch.min(4), workers: 16 };
        let repeats = Limits::for_max_batch(max_batch);
        // One batch crosses the network while the participant writes the other.
        let fresh = Limits { workers: repeats.workers.max(2), ..repeats };
        Self {
            peer: Arc::clone(peer),
            queues: [(fresh, 256), (repeats, 64)].map(|(limits, turns)| (queue(limits), Semaphore::new(turns))),
            prepares: queue(xa),
            xa_commits: queue(xa),
        }
    }

    /// Queues a call, given as JSON, for the next batch. It does not wait for a row that is locked.
    pub fn call_in_batch(&self, call: String, is_repeat: bool) -> impl Future<Output = Answer> + use<> {
        submit(&self.queues[usize::from(is_repeat)].0, call)
    }
}

fn submit(queue: &Queue, call: String) -> impl Future<Output = Answer> + use<> {
    let bytes = call.len();
    queue.submit(call, bytes).map(|answer| answer.unwrap_or_else(Answer::Unknown))
}

async fn send_jobs(peer: Arc<Peer>, jobs: Vec<Job<String, Answer>>) {
    let calls: Vec<&str> = jobs.iter().map(|job| job.input.as_str()).collect();
    let answers = peer.send_batch(&calls, false).await;
    let failed = answers.is_err();
    answer_all(jobs, answers);
    if failed {
        sleep(PAUSE_AFTER_FAILURE).await;
    }
}

#[cfg(test)]
mod tests {
    use axum::{Router, routing::post};
    use tokio::{
        net::TcpListener,
        sync::{Barrier, Notify},
    };

    use super::*;

    #[tokio::test]
    async fn a_second_batch_leaves_while_the_first_is_unanswered() {
        let gate = Arc::new((Notify::new(), Barrier::new(2)));
        let shared = Arc::clone(&gate);
        let answer_once_both_are_here = async move || {
            shared.0.notify_one();
            shared.1.wait().await;
            r#"{"results":[{"status":200}]}"#
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let peer = Peer::at("hotel", &format!("http://{}", listener.local_addr().unwrap()), None).unwrap();
        tokio::spawn(
            axum::serve(listener, Router::new().route("/batch", post(answer_once_both_are_here))).into_future(),
        );

        let link = Link::new(&Arc::new(peer), 512);
        let first = link.call_in_batch("{}".into(), false);
        gate.0.notified().await;
        let second = link.call_in_batch("{}".into(), false);
        assert!(first.await.is_yes() && second.await.is_yes());
    }
}
