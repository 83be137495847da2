//! The orders that this process is driving, and the bound on them.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use txshop_wire::{Code, Mode, Problem};
use uuid::Uuid;

use crate::open_order::OpenOrder;

const BYTES_PER_UNIT: usize = 2_048;
/// Unbatched orders are far slower, so fewer fit into the time that an order may take.
const UNBATCHED_UNITS: usize = 4;
/// About what a line takes as JSON, for an order whose request is gone.
const BYTES_PER_LINE: usize = 32;

pub struct InFlight {
    capacity: usize,
    is_batched: bool,
    state: Arc<Mutex<State>>,
    /// Whether another coordinator is alive, which may finish an order of ours.
    has_company: AtomicBool,
}

#[derive(Default)]
struct State {
    orders: HashMap<Uuid, Arc<OpenOrder>>,
    used: usize,
}

/// An order's place among those in flight. Dropping it gives the place up.
pub struct Slot {
    state: Arc<Mutex<State>>,
    id: Uuid,
    units: usize,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.orders.remove(&self.id);
        state.used -= self.units;
    }
}

impl InFlight {
    pub fn new(capacity: u32, max_batch: usize) -> Self {
        let is_batched = max_batch >= UNBATCHED_UNITS;
        Self { capacity: capacity as usize, is_batched, state: Arc::default(), has_company: AtomicBool::new(false) }
    }

    /// Cheap enough to call before a request is even parsed.
    pub fn check_room(&self) -> Result<(), Problem> {
        if self.state.lock().used < self.capacity {
            return Ok(());
        }
        metrics::counter!("txshop_orders_shed_total").increment(1);
        Err(Code::Overloaded.because("too many orders are unfinished; nothing was logged"))
    }

    /// Orders that were already accepted go first, so they may pass the bound, though not without end.
    pub fn room_for_adoption(&self) -> usize {
        (2 * self.capacity).saturating_sub(self.state.lock().used)
    }

    /// `None` if the order is being driven already.
    pub fn enter(&self, order: &Arc<OpenOrder>) -> Option<Slot> {
        let lines = order.items.as_deref().unwrap_or_default();
        let bytes: usize = lines.iter().map(|item| BYTES_PER_LINE + item.sku.len()).sum();
        let base = if self.is_batched && order.mode != Mode::Xa { 1 } else { UNBATCHED_UNITS };
        let units = base + bytes / BYTES_PER_UNIT;
        let mut state = self.state.lock();
        let Entry::Vacant(place) = state.orders.entry(order.id) else { return None };
        place.insert(Arc::clone(order));
        state.used += units;
        Some(Slot { state: Arc::clone(&self.state), id: order.id, units })
    }

    pub fn get(&self, id: Uuid) -> Option<Arc<OpenOrder>> {
        self.state.lock().orders.get(&id).cloned()
    }

    pub fn len(&self) -> usize {
        self.state.lock().orders.len()
    }

    pub async fn emptied(&self) {
        while self.len() > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub fn has_company(&self) -> bool {
        self.has_company.load(Ordering::Relaxed)
    }

    pub fn set_company(&self, has_company: bool) {
        self.has_company.store(has_company, Ordering::Relaxed);
    }
}
