//! The transactions that this process is driving, and the bound on them.

use std::{
    collections::hash_map::Entry,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;
use txshop_protocol::{Code, Mode, Problem};
use uuid::Uuid;

use crate::transaction::Transaction;

const BYTES_PER_UNIT: usize = 2_048;
/// Unbatched transactions are far slower, so fewer fit into the time that a transaction may take.
const UNBATCHED_UNITS: usize = 4;

const LEAST_ROOM_FOR_ADOPTION: usize = 64;

pub struct InFlight {
    capacity: usize,
    is_batched: bool,
    state: Arc<Mutex<State>>,
    /// How many other coordinators are alive. One of them may finish a transaction of ours.
    others: AtomicUsize,
    /// The ages of the oldest open transaction and of the oldest stuck one that is parked, and when they were read.
    oldest_logged: Mutex<[Option<(Duration, Instant)>; 2]>,
    parked: AtomicUsize,
}

#[derive(Default)]
struct State {
    transactions: HashMap<Uuid, Arc<Transaction>>,
    /// By new transactions, and by those that an earlier driver had. Neither kind can crowd the other out.
    used: [usize; 2],
}

/// A transaction's place among those in flight. Dropping it gives the place up.
pub struct Slot {
    state: Arc<Mutex<State>>,
    id: Uuid,
    units: usize,
    kind: usize,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.transactions.remove(&self.id);
        state.used[self.kind] -= self.units;
    }
}

impl InFlight {
    pub fn new(capacity: u32, max_batch: usize) -> Self {
        let is_batched = max_batch >= UNBATCHED_UNITS;
        Self {
            capacity: capacity as usize,
            is_batched,
            state: Arc::default(),
            others: AtomicUsize::new(0),
            oldest_logged: Mutex::default(),
            parked: AtomicUsize::new(0),
        }
    }

    /// Cheap enough to call before a request is even parsed.
    pub fn check_room(&self) -> Result<(), Problem> {
        let has_room = self.state.lock().used[0] < self.capacity;
        has_room.ok_or_else(|| Code::Overloaded.because("too many transactions are unfinished; nothing was logged"))
    }

    pub fn is_crowded(&self) -> bool {
        self.state.lock().used[0] > self.capacity / 2
    }

    pub fn room_for_adoption(&self) -> usize {
        self.capacity.max(LEAST_ROOM_FOR_ADOPTION).saturating_sub(self.state.lock().used[1])
    }

    /// `None` if the transaction is being driven already.
    pub fn enter(&self, tx: &Arc<Transaction>) -> Option<Slot> {
        let base = if self.is_batched && tx.start.mode != Mode::Xa { 1 } else { UNBATCHED_UNITS };
        let units = base + tx.start.input.get().len() / BYTES_PER_UNIT;
        let mut state = self.state.lock();
        let Entry::Vacant(place) = state.transactions.entry(tx.start.id) else { return None };
        place.insert(Arc::clone(tx));
        let kind = usize::from(tx.was_taken_over);
        state.used[kind] += units;
        Some(Slot { state: Arc::clone(&self.state), id: tx.start.id, units, kind })
    }

    pub fn get(&self, id: Uuid) -> Option<Arc<Transaction>> {
        self.state.lock().transactions.get(&id).cloned()
    }

    pub fn len(&self) -> usize {
        self.state.lock().transactions.len()
    }

    pub async fn emptied(&self) {
        while self.len() > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub fn older_than(&self, age: Duration) -> Vec<Arc<Transaction>> {
        self.state.lock().transactions.values().filter(|tx| tx.age() >= age).cloned().collect()
    }

    /// Of any unfinished transaction, ours or another coordinator's.
    pub fn oldest_age(&self) -> Duration {
        let logged = self
            .oldest_logged
            .lock()
            .iter()
            .flatten()
            .map(|(age, read)| *age + read.elapsed())
            .max()
            .unwrap_or_default();
        self.state
            .lock()
            .transactions
            .values()
            .filter(|tx| !tx.was_parked)
            .map(|tx| tx.age())
            .fold(logged, Duration::max)
    }

    /// This one included.
    pub fn coordinators(&self) -> usize {
        1 + self.others.load(Ordering::Relaxed)
    }

    /// Gives how many are parked.
    pub fn note_log(&self, other_coordinators: usize, oldest_s: Option<f64>) -> usize {
        self.others.store(other_coordinators, Ordering::Relaxed);
        self.oldest_logged.lock()[0] = oldest_s.map(as_of_now);
        self.parked.load(Ordering::Relaxed)
    }

    pub fn note_parked(&self, count: usize, oldest_s: Option<f64>) {
        self.parked.store(count, Ordering::Relaxed);
        self.oldest_logged.lock()[1] = oldest_s.map(as_of_now);
    }
}

fn as_of_now(age_s: f64) -> (Duration, Instant) {
    (Duration::try_from_secs_f64(age_s).unwrap_or_default(), Instant::now())
}
