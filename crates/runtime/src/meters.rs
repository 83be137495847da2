//! Handles to metrics that are touched for every order. Finding one by its labels costs more than
//! everything else that is done with it.

use parking_lot::Mutex;

/// For keys that take few values.
pub struct Meters<K, M>(Mutex<Vec<(K, M)>>);

impl<K: PartialEq, M> Meters<K, M> {
    pub const fn empty() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Hands `record` the meter for `key`, which `register` makes the first time.
    pub fn with(&self, key: K, register: impl FnOnce() -> M, record: impl FnOnce(&M)) {
        let mut meters = self.0.lock();
        let index = meters.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
            meters.push((key, register()));
            meters.len() - 1
        });
        record(&meters[index].1);
    }
}
