//! A small cache of what has just been stored, since it is likely to be asked for next.

use std::collections::VecDeque;

use parking_lot::Mutex;

/// A search goes through them all.
const MAX_VALUES: usize = 64;

/// The latest values, within a budget of bytes. Any of them may be gone when it is wanted.
pub struct Recent<T> {
    max_bytes: usize,
    /// The newest first.
    values: Mutex<VecDeque<(T, usize)>>,
}

impl<T> Recent<T> {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, values: Mutex::default() }
    }

    pub fn keep(&self, value: T, bytes: usize) {
        let (mut values, mut total) = (self.values.lock(), 0);
        values.push_front((value, bytes));
        let within_budget = values.iter().take(MAX_VALUES).take_while(|(_, bytes)| {
            total += bytes;
            total <= self.max_bytes
        });
        let count = within_budget.count();
        values.truncate(count);
    }

    /// What `take` finds in the newest value that has anything for it.
    pub fn find<R>(&self, mut take: impl FnMut(&mut T) -> Option<R>) -> Option<R> {
        self.values.lock().iter_mut().find_map(|(value, _)| take(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_first_by_bytes_and_by_count() {
        let recent = Recent::new(100);
        let has = |wanted: usize| recent.find(|value| (*value == wanted).then_some(())).is_some();
        (0..3).for_each(|value| recent.keep(value, 40));
        assert_eq!([0, 1, 2].map(has), [false, true, true]);
        (10..=10 + MAX_VALUES).for_each(|value| recent.keep(value, 0));
        assert_eq!([2, 10, 11].map(has), [false, false, true]);
    }
}
