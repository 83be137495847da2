//! Under heavy load, transactions are let in as batches of one size, one for each core and one more.
//!
//! Left alone, batches bunch like buses: the small ones catch up with a large one, and in the end one
//! huge batch keeps one core busy while tiny ones waste commits. Equal batches stay apart.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// A smaller batch is not worth any wait, so under a light load there is no target.
const SMALLEST_TARGET: usize = 32;
/// A Saga has five steps, and each step takes one batch at a time.
const MOST_BATCHES: usize = 4;
/// A transaction counts for one or two of these. One that is slow or stuck says nothing about what is coming.
const GENERATION: Duration = Duration::from_millis(100);

pub struct Pacer {
    count: usize,
    generations: Mutex<Generations>,
}

struct Generations {
    latest: Ticket,
    previous: Ticket,
    latest_began: Instant,
}

/// A transaction holds it for as long as it is in flight.
#[derive(Clone, Default)]
pub struct Ticket(Arc<()>);

impl Ticket {
    fn others(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

impl Pacer {
    pub fn new(batches: usize) -> Self {
        let generations =
            Generations { latest: Ticket::default(), previous: Ticket::default(), latest_began: Instant::now() };
        Self { count: batches.min(MOST_BATCHES), generations: Mutex::new(generations) }
    }

    /// Counts a new transaction in, and gives the size of batch that the load calls for.
    pub fn join(&self, now: Instant) -> (Ticket, Option<usize>) {
        let mut generations = self.generations.lock();
        let age = now.saturating_duration_since(generations.latest_began);
        if age >= GENERATION {
            let previous = (age < 2 * GENERATION).then_some(std::mem::take(&mut generations.latest));
            (generations.previous, generations.latest_began) = (previous.unwrap_or_default(), now);
        }
        let ticket = generations.latest.clone();
        let target = (generations.latest.others() + generations.previous.others()).div_ceil(self.count);
        (ticket, Some(target).filter(|target| *target >= SMALLEST_TARGET))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_recent_transactions_in_flight_set_a_target() {
        let (pacer, start) = (Pacer::new(3), Instant::now());
        let mut tickets: Vec<_> = (0..300).map(|_| pacer.join(start)).collect();
        assert_eq!([0, 90, 299].map(|index| tickets[index].1), [None, None, Some(100)]);
        tickets.truncate(149);
        assert_eq!(pacer.join(start + GENERATION).1, Some(50));
        assert_eq!(pacer.join(start + 2 * GENERATION).1, None);

        let _stuck: Vec<_> = (0..300).map(|_| pacer.join(start + 2 * GENERATION)).collect();
        assert_eq!(pacer.join(start + 10 * GENERATION).1, None);
    }
}
