//! Which batch a call joins. The main queue never waits for a lock, so a row that XA holds delays only
//! the calls that need it. Those wait in a queue for that row, on one connection between them.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet, HashSetExt};
use futures::FutureExt;
use parking_lot::Mutex;
use sqlx::PgConnection;
use txshop_protocol::{Answer, Call, Code, Mode, Name, Problem, Step};
use txshop_runtime::{
    batcher::{Batcher, Halves, Job, Limits, answer_all},
    db::{Connections, Pool, column},
    with_connection,
};

use crate::{
    Applied, BatchService, Wait,
    batch::{Barrier, Unit},
    outcomes::Outcomes,
    task::Task,
    xa::PhaseTwo,
};

const WAITING_CONNECTIONS: usize = 12;
/// For rows that have stayed locked before. However many there are, they take no connection from a short wait.
const LONG_WAITING_CONNECTIONS: usize = 3;
const LONG_LOCK_MEMORY: Duration = Duration::from_mins(2);
/// With its turn for a connection, a wait is still shorter than the caller's timeout.
const QUEUE_LIMIT: Duration = Duration::from_millis(2_200);
const PHASE_TWO_CONNECTIONS: usize = 6;
/// A call that finds a new row locked this often stops being polite.
const MAX_BOUNCES: usize = 3;

type Shared<S> = Arc<Task<<S as BatchService>::Payload>>;
type Queue<S> = Batcher<Shared<S>, Applied>;
/// By what they wait for, and whether they are prepares.
type Waiting<S> = HashMap<(Wait, bool), Weak<Queue<S>>>;

pub struct Dispatcher<S: BatchService> {
    /// For the queues that wait.
    worker: Worker<S>,
    max_batch: usize,
    outcomes: Outcomes,
    main: Arc<Queue<S>>,
    prepares: Arc<Queue<S>>,
    waiting: Mutex<Waiting<S>>,
}

impl<S: BatchService> Dispatcher<S> {
    pub fn new(connections: &Connections, service: S, max_batch: usize) -> Self {
        let worker = Worker {
            barrier: Arc::new(Barrier::new(service)),
            phase_two: Arc::new(PhaseTwo::new(connections.reserve(PHASE_TWO_CONNECTIONS))),
            connections: connections.reserve(WAITING_CONNECTIONS),
            wait: Wait::Never,
            long_locks: Arc::new(LongLocks {
                since: Mutex::default(),
                connections: connections.reserve(LONG_WAITING_CONNECTIONS),
            }),
        };
        let queue = |name: &str, max_batch: usize| {
            let limits = Limits::for_max_batch(max_batch);
            worker.queue(name, limits, connections.reserve(limits.workers), Wait::Never)
        };
        Self {
            main: queue("main", max_batch),
            prepares: queue("prepare", 1),
            waiting: Mutex::default(),
            outcomes: Outcomes::default(),
            max_batch,
            worker,
        }
    }

    /// With `wait`, a call whose row is locked waits for a while instead of answering `busy` at once.
    ///
    /// Not an `async fn`, which would hold the whole call several times over.
    pub fn answer(&self, call: Result<Call, Problem>, wait: bool) -> impl Future<Output = Answer> {
        let (service, phase_two) = (&self.worker.barrier.service, &self.worker.phase_two);
        let task = call.and_then(|mut call| {
            let span = service.receive(&mut call)?;
            Task::new(call, S::BRANCH, |call| service.payload(call), span).map(Arc::new)
        });
        async move {
            let task = match task {
                Ok(task) => task,
                Err(problem) => return problem.into(),
            };
            let answer = match (task.call.op.mode, task.call.op.step) {
                (Mode::Xa, Step::Commit) => phase_two.commit(&task).boxed().await,
                (Mode::Xa, Step::Undo) => phase_two.rollback(&task).boxed().await,
                (Mode::Xa, Step::Status) => phase_two.status(&task).boxed().await,
                _ => self.submit(&task, wait).await,
            };
            let answer = answer.unwrap_or_else(Answer::Unknown);
            if let Answer::Unknown(Problem { code: Code::Internal, detail, .. }) = &answer {
                tracing::error!(tx_id = %task.key.0, "{detail}");
            }
            self.outcomes.count(task.call.op, answer.word());
            service.answered(&task.call, &answer);
            answer
        }
    }

    async fn submit(&self, task: &Shared<S>, wait: bool) -> Result<Answer, Problem> {
        let is_prepare = task.call.op.mode == Mode::Xa;
        let mut queue = Arc::clone(if is_prepare { &self.prepares } else { &self.main });
        let (mut bounces, mut awaited) = (0, None);
        loop {
            let submitted = queue.submit(Arc::clone(task), task.call.body.json.len());
            let applied = match &awaited {
                Some(name) => Box::pin(tokio::time::timeout(QUEUE_LIMIT, submitted)).await.map_err(|_| locked(name))?,
                None => submitted.await,
            };
            let name = match applied? {
                Applied::Answered(answer) => return Ok(answer),
                Applied::Locked(name) if !wait || task.has_waited_enough() => return Err(locked(&name)),
                Applied::Locked(name) => name,
            };
            bounces += usize::from(awaited.replace(name.clone()).is_some_and(|earlier| earlier != name));
            queue = self.waiting_queue(if bounces < MAX_BOUNCES { Wait::For(name) } else { Wait::Always }, is_prepare);
        }
    }

    fn waiting_queue(&self, wait: Wait, is_prepare: bool) -> Arc<Queue<S>> {
        let (mut queues, key) = (self.waiting.lock(), (wait.clone(), is_prepare));
        queues.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            queues.retain(|_, queue| queue.strong_count() > 0);
            let limits = Limits { max_batch: if is_prepare { 1 } else { self.max_batch }, workers: 1 };
            let queue = self.worker.queue("waiting", limits, self.worker.connections.clone(), wait);
            queues.insert(key, Arc::downgrade(&queue));
            queue
        })
    }
}

fn locked(name: &Name) -> Problem {
    Code::Busy.because(format!("{name} is locked by another transaction"))
}

struct Worker<S> {
    barrier: Arc<Barrier<S>>,
    phase_two: Arc<PhaseTwo>,
    connections: Pool,
    wait: Wait,
    long_locks: Arc<LongLocks>,
}

/// The rows for which the latest wait has timed out, and when.
struct LongLocks {
    since: Mutex<HashMap<Name, Instant>>,
    connections: Pool,
}

impl<S: BatchService> Worker<S> {
    fn queue(&self, name: &str, limits: Limits, connections: Pool, wait: Wait) -> Arc<Queue<S>> {
        let (barrier, phase_two) = (Arc::clone(&self.barrier), Arc::clone(&self.phase_two));
        let worker = Arc::new(Self { barrier, phase_two, connections, wait, long_locks: Arc::clone(&self.long_locks) });
        Batcher::new(name, limits, move |jobs| Arc::clone(&worker).work(jobs))
    }

    async fn work(self: Arc<Self>, jobs: Vec<Job<Shared<S>, Applied>>) {
        let mut batches = Halves::of(jobs);
        while let Some(mut jobs) = batches.next() {
            if self.wait != Wait::Never {
                self.answer_still_locked(jobs.extract_if(.., |job| job.input.has_waited_enough()).collect());
            }
            if jobs.is_empty() {
                continue;
            }
            // A second call for one transaction must see what the first has recorded.
            let mut seen = HashSet::with_capacity(jobs.len());
            batches.again(jobs.extract_if(.., |job| !seen.insert(job.input.key.0)).collect());
            match self.transact(&column(&jobs, |job| &*job.input)).await {
                Err(problem) if problem.code == Code::Busy && self.wait != Wait::Never => {
                    self.answer_still_locked(jobs)
                }
                Err(problem) if problem.code == Code::BrokerUnavailable && jobs.iter().any(is_mq::<S>) => {
                    answer_all(jobs.extract_if(.., |job| is_mq::<S>(job)).collect(), Err(problem));
                    batches.again(jobs);
                }
                Err(problem) if problem.code != Code::Unavailable && jobs.len() > 1 => batches.split(jobs),
                results => answer_all(jobs, results),
            }
        }
    }

    fn answer_still_locked(&self, jobs: Vec<Job<Shared<S>, Applied>>) {
        for job in jobs {
            job.answer(match &self.wait {
                Wait::For(name) => Ok(Applied::Locked(name.clone())),
                Wait::Never | Wait::Always => Err(locked(&Name::fixed("a row"))),
            });
        }
    }

    async fn transact(&self, tasks: &[&Task<S::Payload>]) -> Result<Vec<Applied>, Problem> {
        let Wait::For(row) = &self.wait else { return self.transact_on(&self.connections, tasks).await };
        let LongLocks { since, connections } = &*self.long_locks;
        let is_long = since.lock().contains_key(row);
        let result = self.transact_on(if is_long { connections } else { &self.connections }, tasks).await;
        let mut since = since.lock();
        since.retain(|name, at| name != row && at.elapsed() < LONG_LOCK_MEMORY);
        since.extend(
            result.as_ref().is_err_and(|problem| problem.code == Code::Busy).then(|| (row.clone(), Instant::now())),
        );
        result
    }

    async fn transact_on(&self, connections: &Pool, tasks: &[&Task<S::Payload>]) -> Result<Vec<Applied>, Problem> {
        with_connection!(connections, |connection| async {
            match tasks {
                [task] if task.call.op.mode == Mode::Xa => self.prepare(connection, task).await,
                _ if tasks.iter().any(|task| task.call.op.mode == Mode::Xa) => {
                    Err(Code::Internal.because("a prepare cannot share its transaction"))
                }
                _ => self.barrier.transact(connection, &Unit::Batch(tasks), &self.wait).await,
            }
        })
        .await
    }

    async fn prepare(&self, connection: &mut PgConnection, task: &Task<S::Payload>) -> Result<Vec<Applied>, Problem> {
        let mut first_attempt = None;
        if let Some(preparing) =
            self.phase_two.assume_unprepared().filter(|_| S::EXPECTS_NEW_CALLS && self.wait == Wait::Never)
        {
            match self.barrier.transact(connection, &Unit::Prepare(task, preparing), &self.wait).await {
                Ok(applied) if matches!(applied[..], [Applied::Answered(Answer::Yes(..) | Answer::No(_))]) => {
                    return Ok(applied);
                }
                Err(problem) if problem.code == Code::Unavailable => return Err(problem),
                // What stood in its way may be its own prepared transaction.
                result => first_attempt = result.ok(),
            }
        }
        match (self.phase_two.check_unprepared(connection, task).await?, first_attempt) {
            (Err(answer), _) => Ok(vec![Applied::Answered(answer)]),
            (Ok(_), Some(applied)) => Ok(applied),
            (Ok(preparing), None) => {
                self.barrier.transact(connection, &Unit::Prepare(task, preparing), &self.wait).await
            }
        }
    }
}

fn is_mq<S: BatchService>(job: &Job<Shared<S>, Applied>) -> bool {
    job.input.call.op.mode == Mode::Mq
}
