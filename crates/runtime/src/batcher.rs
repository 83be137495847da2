//! Take whatever is waiting: an idle system adds no delay, and a busy one pays for one round trip and
//! one commit a batch. It waits for more only where a caller knows that more are coming.

use std::{collections::VecDeque, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::timeout,
};
use txshop_protocol::{Code, Problem};

/// A batch is closed once it holds this much, so it is at most one job larger.
pub const MAX_BATCH_BYTES: usize = 1 << 20;
const MAX_WAITING_JOBS: usize = 32_768;
/// The longest wait for a batch to reach its target.
const FILL_PATIENCE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_batch: usize,
    /// How many batches may be under way at once.
    pub workers: usize,
}

impl Limits {
    /// One batch at a time makes the largest batches. Unbatched work needs concurrency instead.
    pub fn for_max_batch(max_batch: usize) -> Self {
        Self { max_batch, workers: ((4 * cores()).min(16) / max_batch).max(1) }
    }
}

/// The size of batch that a caller asks for. A smaller one waits a moment to fill up.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// Within a quarter either way, so a much larger one is cut.
    About(usize),
    AtLeast(usize),
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(2, usize::from)
}

pub struct Job<I, O> {
    pub input: I,
    bytes: usize,
    reply: oneshot::Sender<Result<O, Problem>>,
}

impl<I, O> Job<I, O> {
    pub fn answer(self, result: Result<O, Problem>) {
        // Whoever asked may have stopped waiting.
        let _ = self.reply.send(result);
    }

    pub fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }
}

/// Gives each job its own result, or all of them the same failure.
pub fn answer_all<I, O>(jobs: Vec<Job<I, O>>, results: Result<Vec<O>, Problem>) {
    match results {
        Ok(results) => jobs.into_iter().zip(results).for_each(|(job, result)| job.answer(Ok(result))),
        Err(problem) => jobs.into_iter().for_each(|job| job.answer(Err(problem.clone()))),
    }
}

/// One bad job must not fail its neighbours, so a batch that fails is tried again in halves.
pub struct Halves<T>(Vec<Vec<T>>);

impl<T> Halves<T> {
    pub fn of(batch: Vec<T>) -> Self {
        Self(vec![batch])
    }

    /// Both halves come next, in their order.
    pub fn split(&mut self, mut batch: Vec<T>) {
        self.again(batch.split_off(batch.len() / 2));
        self.again(batch);
    }

    /// It comes next, whole.
    pub fn again(&mut self, batch: Vec<T>) {
        self.0.push(batch);
    }
}

impl<T> Iterator for Halves<T> {
    type Item = Vec<T>;

    fn next(&mut self) -> Option<Vec<T>> {
        self.0.pop()
    }
}

type Work<I, O> = Box<dyn Fn(Vec<Job<I, O>>) -> BoxFuture<'static, ()> + Send + Sync>;

pub struct Batcher<I, O> {
    limits: Limits,
    work: Work<I, O>,
    sizes: metrics::Histogram,
    queue: Mutex<Queue<I, O>>,
    target_reached: Notify,
}

struct Queue<I, O> {
    waiting: VecDeque<Job<I, O>>,
    busy_workers: usize,
    /// How many jobs a batch waits for, and how many it may have, as the latest job asked.
    least: usize,
    most: usize,
}

impl<I, O> Queue<I, O> {
    fn awaits_more(&self) -> bool {
        (1..self.least).contains(&self.waiting.len())
    }
}

impl<I: Send + 'static, O: Send + 'static> Batcher<I, O> {
    /// `work` gets batches in arrival order, and answers each job.
    pub fn new<F>(name: &str, limits: Limits, work: impl Fn(Vec<Job<I, O>>) -> F + Send + Sync + 'static) -> Arc<Self>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Arc::new(Self {
            limits,
            work: Box::new(move |jobs| work(jobs).boxed()),
            sizes: metrics::histogram!("txshop_batch_size", "lane" => name.to_owned()),
            queue: Mutex::new(Queue { waiting: VecDeque::new(), busy_workers: 0, least: 0, most: limits.max_batch }),
            target_reached: Notify::new(),
        })
    }

    /// Queues the job at once. Dropping the future withdraws it, unless its batch has started.
    pub fn submit(self: &Arc<Self>, input: I, bytes: usize) -> impl Future<Output = Result<O, Problem>> + use<I, O> {
        self.submit_with_target(input, bytes, None)
    }

    pub fn submit_with_target(
        self: &Arc<Self>,
        input: I,
        bytes: usize,
        target: Option<Target>,
    ) -> impl Future<Output = Result<O, Problem>> + use<I, O> {
        let (reply, result) = oneshot::channel();
        let job = Job { input, bytes, reply };
        let mut queue = self.queue.lock();
        if queue.waiting.len() >= MAX_WAITING_JOBS {
            job.answer(Err(Code::Overloaded.because("too many calls are waiting")));
        } else {
            queue.waiting.push_back(job);
            let (had_target, limit) = (queue.least > 1, self.limits.max_batch);
            (queue.least, queue.most) = match target {
                // Batches that keep coming round are never equal, and what is cut off one has to wait for the next.
                Some(Target::About(size)) => (size.min(limit) - size.min(limit) / 4, (size + size / 4).clamp(1, limit)),
                Some(Target::AtLeast(size)) => (size.min(limit), limit),
                None => (0, limit),
            };
            if had_target && !queue.awaits_more() {
                self.target_reached.notify_waiters();
            }
            if queue.busy_workers < self.limits.workers {
                queue.busy_workers += 1;
                tokio::spawn(Arc::clone(self).run_worker());
            }
        }
        result.map(|result| result.unwrap_or_else(|_| Err(Code::Internal.because("the batch was dropped"))))
    }

    async fn run_worker(self: Arc<Self>) {
        loop {
            let target_reached = self.target_reached.notified();
            if self.queue.lock().awaits_more() {
                let _ = timeout(FILL_PATIENCE, target_reached).await;
            }
            let Some(batch) = self.next_batch() else { return };
            self.sizes.record(batch.len() as f64);
            // A panic fails its own batch, and the worker goes on.
            let _ = AssertUnwindSafe((self.work)(batch)).catch_unwind().await;
        }
    }

    /// Ends the worker when nothing is waiting.
    fn next_batch(&self) -> Option<Vec<Job<I, O>>> {
        let mut queue = self.queue.lock();
        let most = queue.most;
        let mut batch = Vec::with_capacity(queue.waiting.len().min(most));
        let mut bytes = 0;
        while batch.len() < most
            && bytes < MAX_BATCH_BYTES
            && let Some(job) = queue.waiting.pop_front()
        {
            if !job.is_abandoned() {
                bytes += job.bytes;
                batch.push(job);
            }
        }
        if batch.is_empty() {
            queue.busy_workers -= 1;
            return None;
        }
        Some(batch)
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    /// Answers each job with the size of its batch, and panics on input 13.
    fn sizer(max_batch: usize) -> Arc<Batcher<u32, usize>> {
        Batcher::new("test", Limits { max_batch, workers: 1 }, |jobs: Vec<Job<u32, usize>>| async move {
            assert!(jobs.iter().all(|job| job.input != 13));
            let sizes = vec![jobs.len(); jobs.len()];
            answer_all(jobs, Ok(sizes));
        })
    }

    #[tokio::test]
    async fn batches_are_bounded_in_jobs_and_in_bytes() {
        let batcher = sizer(3);
        let by_count = join_all((0..4).map(|job| batcher.submit(job, 1))).await;
        assert_eq!(by_count, [Ok(3), Ok(3), Ok(3), Ok(1)]);
        let by_bytes = join_all((0..3).map(|job| batcher.submit(job, MAX_BATCH_BYTES / 2))).await;
        assert_eq!(by_bytes, [Ok(2), Ok(2), Ok(1)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_waits_for_its_target_but_not_for_ever() {
        let (batcher, start) = (sizer(9), tokio::time::Instant::now());
        let submit =
            |jobs: u32| join_all((0..jobs).map(|job| batcher.submit_with_target(job, 1, Some(Target::About(3)))));
        let early = submit(2);
        tokio::time::sleep(FILL_PATIENCE / 2).await;
        let late = submit(2);
        assert_eq!((early.await, start.elapsed()), (vec![Ok(3); 2], FILL_PATIENCE / 2));
        assert_eq!((late.await, start.elapsed()), (vec![Ok(3), Ok(1)], FILL_PATIENCE * 3 / 2));
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_within_a_quarter_of_its_target_neither_waits_nor_is_cut() {
        let (batcher, start) = (sizer(99), tokio::time::Instant::now());
        let submit = |jobs| join_all((0..jobs).map(|job| batcher.submit_with_target(job, 1, Some(Target::About(8)))));
        assert_eq!((submit(6).await, submit(10).await), (vec![Ok(6); 6], vec![Ok(10); 10]));
        assert_eq!(start.elapsed(), Duration::ZERO);
        assert_eq!((submit(11).await.pop(), start.elapsed()), (Some(Ok(1)), FILL_PATIENCE));
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_with_a_least_size_is_not_cut_to_it() {
        let (batcher, start) = (sizer(9), tokio::time::Instant::now());
        let submit = |jobs| join_all((0..jobs).map(|job| batcher.submit_with_target(job, 1, Some(Target::AtLeast(3)))));
        assert_eq!((submit(5).await, start.elapsed()), (vec![Ok(5); 5], Duration::ZERO));
        assert_eq!((submit(2).await, start.elapsed()), (vec![Ok(2); 2], FILL_PATIENCE));
    }

    #[tokio::test]
    async fn a_withdrawn_job_is_not_run() {
        let batcher = sizer(3);
        drop(batcher.submit(13, 1));
        assert_eq!(batcher.submit(1, 1).await, Ok(1));
    }

    #[tokio::test]
    async fn the_worker_outlives_a_panic() {
        let batcher = sizer(3);
        assert_eq!(batcher.submit(13, 1).await.unwrap_err().code, Code::Internal);
        assert_eq!(batcher.submit(1, 1).await, Ok(1));
    }
}
