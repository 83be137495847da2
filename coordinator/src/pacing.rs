//! Under load, transactions are let in as batches of one size, one for each core.
//!
//! Left alone, batches bunch like buses: the small ones catch up with a large one, and in the end one
//! huge batch keeps one core busy while tiny ones waste commits. Equal batches stay apart.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// A smaller batch is not worth any wait, so under a light load there is no target.
const SMALLEST_TARGET: usize = 32;
/// With so many arrivals in a generation, a batch fills so soon that a much smaller one is worth it.
const BUSY_ARRIVALS: usize = 100;
const SMALLEST_BUSY_TARGET: usize = 6;
/// A Saga has five steps, and each step takes one batch at a time.
const MOST_BATCHES: usize = 4;
/// A transaction counts for one or two of these. One that is slow or stuck says nothing about what is coming.
const GENERATION: Duration = Duration::from_millis(100);
/// Past this, a batch spends so long on the network or the disk that the cores have time for one more.
const QUICK_WRITE: Duration = Duration::from_millis(2);

pub struct Pacer {
    cores: usize,
    is_log_near: AtomicBool,
    generations: Mutex<Generations>,
}

struct Generations {
    latest: Generation,
    previous: Generation,
    latest_began: Instant,
}

#[derive(Default)]
struct Generation {
    ticket: Ticket,
    arrivals: usize,
    most_in_flight: usize,
}

/// A transaction holds it for as long as it is in flight.
#[derive(Clone, Default)]
pub struct Ticket(Arc<()>);

impl Generation {
    fn in_flight(&self) -> usize {
        Arc::strong_count(&self.ticket.0) - 1
    }
}

impl Pacer {
    pub fn new(cores: usize) -> Self {
        let generations = Generations {
            latest: Generation::default(),
            previous: Generation::default(),
            latest_began: Instant::now(),
        };
        Self { cores, is_log_near: false.into(), generations: Mutex::new(generations) }
    }

    /// Takes in how long a small write to the log has taken. A slow one may only have waited for a core.
    pub fn note_write(&self, took: Duration) {
        self.is_log_near.fetch_or(took < QUICK_WRITE, Relaxed);
    }

    /// Counts a new transaction in, and gives the size of batch that the load calls for.
    pub fn join(&self, now: Instant) -> (Ticket, Option<usize>) {
        let mut generations = self.generations.lock();
        let age = now.saturating_duration_since(generations.latest_began);
        if age >= GENERATION {
            let previous = (age < 2 * GENERATION).then_some(std::mem::take(&mut generations.latest));
            (generations.previous, generations.latest_began) = (previous.unwrap_or_default(), now);
        }
        let Generations { latest, previous, .. } = &mut *generations;
        latest.arrivals += 1;
        let ticket = latest.ticket.clone();
        let batches = (self.cores + usize::from(!self.is_log_near.load(Relaxed))).clamp(2, MOST_BATCHES);
        let in_flight = latest.in_flight() + previous.in_flight();
        latest.most_in_flight = latest.most_in_flight.max(in_flight);
        // The count of the moment lacks the clients that have just been answered, and are about to come back.
        let target = latest.most_in_flight.max(previous.most_in_flight).div_ceil(batches).min(in_flight);
        let smallest = if previous.arrivals >= BUSY_ARRIVALS { SMALLEST_BUSY_TARGET } else { SMALLEST_TARGET };
        (ticket, (target >= smallest).then_some(target))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_quick_write_shows_that_the_log_is_near_and_needs_no_extra_batch() {
        let (pacer, start) = (Pacer::new(2), Instant::now());
        let _tickets: Vec<_> = (0..299).map(|_| pacer.join(start)).collect();
        let target_after = |write_ms| {
            pacer.note_write(Duration::from_millis(write_ms));
            pacer.join(start).1
        };
        assert_eq!([5, 1, 5].map(target_after), [Some(100), Some(150), Some(150)]);
    }

    #[test]
    fn a_small_batch_is_waited_for_only_if_it_will_fill_soon() {
        let target = |arrivals: usize, in_flight: usize| {
            let (pacer, start) = (Pacer::new(2), Instant::now());
            let _tickets: Vec<_> = (1..in_flight).map(|_| pacer.join(start)).collect();
            (in_flight..=arrivals).for_each(|_| drop(pacer.join(start)));
            pacer.join(start + GENERATION).1
        };
        assert_eq!([target(100, 30), target(99, 30), target(100, 15)], [Some(10), None, None]);
    }

    #[test]
    fn only_many_recent_transactions_in_flight_set_a_target() {
        let (pacer, start) = (Pacer::new(2), Instant::now());
        let mut tickets: Vec<_> = (0..300).map(|_| pacer.join(start)).collect();
        assert_eq!([0, 90, 299].map(|index| tickets[index].1), [None, None, Some(100)]);
        // The latest peak counts, but a batch never waits for more than are in flight.
        for (others, target) in [(149, Some(100)), (49, Some(50)), (0, None)] {
            tickets.truncate(others);
            assert_eq!(pacer.join(start + GENERATION).1, target);
        }

        let _stuck: Vec<_> = (0..300).map(|_| pacer.join(start + 2 * GENERATION)).collect();
        assert_eq!(pacer.join(start + 10 * GENERATION).1, None);
    }
}
