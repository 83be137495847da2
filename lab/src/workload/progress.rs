//! A workload's progress bar.

use indicatif::ProgressBar;

use super::{Heard, Workload};
use crate::output::{self, figure};

pub struct Progress {
    pub bar: ProgressBar,
    /// Whether the bar counts milliseconds, or else orders.
    is_timed: bool,
    answers: u64,
}

impl Progress {
    pub fn new(workload: &Workload) -> Self {
        let steps = workload.duration.map(|duration| duration.as_millis() as u64).or(workload.count);
        Self { bar: output::progress(steps.unwrap_or_default()), is_timed: workload.duration.is_some(), answers: 0 }
    }

    pub fn advance(&mut self, _: &Heard) {
        self.answers += 1;
        if self.answers < 1_000 || self.answers.is_multiple_of(250) {
            self.bar.set_position(if self.is_timed { self.bar.elapsed().as_millis() as u64 } else { self.answers });
            self.bar.set_message(format!("{} answers", figure(self.answers as f64)));
        }
    }
}
