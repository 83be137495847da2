//! How far a transaction has got, as its driver knows it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use txshop_protocol::{Decision, Name, Step, Stuck, Timeline, fault::Faults};

use crate::{
    application::Outputs,
    flow::graph::Set,
    log::{Mark, Marks, Said, Stored},
};

#[derive(Default)]
pub struct Progress {
    pub timeline: Timeline,
    pub faults: Faults,
    /// Of those that have said yes.
    pub outputs: Outputs,
    /// Only ever what the log holds.
    pub decision: Option<Decision>,
    pub decided_at: Option<DateTime<Utc>>,
    /// Those that a driver acts on are only ever what the log holds. The others go with the next write.
    pub marks: Marks,
    /// Those that this driver has seen carry the decision out.
    pub finished: Set,
    /// The members have all said that their first phase stands.
    pub all_agreed: bool,
    /// A first phase has failed, so the others need not go on.
    pub has_failed: bool,
    /// By participant.
    pub waits: BTreeMap<usize, Wait>,
    /// What a client is shown of the latest of those.
    pub stuck: Stuck,
    /// How many participants the driver is busy with, other than by waiting for their next attempt.
    pub awake: usize,
    /// How often someone has asked for the next attempt at once.
    pub nudges: u64,
    /// Set when the driver is released to wait in the log: for how long, and whether it knew of a decision.
    pub parking: Option<(Duration, bool)>,
}

/// A call that is to be made again. Its times are on the transaction's clock.
#[derive(Clone, Serialize, Deserialize)]
pub struct Wait {
    pub participant: Name,
    pub step: Step,
    pub attempts: usize,
    pub since_us: u64,
    pub due_us: u64,
    /// `None` if the participant has only said that it needs time.
    pub failure: Option<String>,
    /// The participant has asked for so long a wait.
    pub was_asked: bool,
    /// Until when the driver sleeps for it, if it does.
    #[serde(skip)]
    pub asleep_until_us: Option<u64>,
}

impl Progress {
    pub fn of(stored: &Stored) -> Self {
        let mut progress = Self {
            outputs: stored.outputs.clone(),
            decision: stored.decision.clone(),
            decided_at: stored.decided_at,
            waits: stored.waits.as_ref().and_then(|waits| serde_json::from_str(waits).ok()).unwrap_or_default(),
            stuck: stored.stuck.clone(),
            ..Self::default()
        };
        progress.learn(stored.marks.clone());
        progress
    }

    /// Takes in the log's marks. The outputs that a third party was called with are the ones that count.
    pub fn learn(&mut self, marks: Marks) {
        if !marks.is_empty() {
            let outputs = Arc::make_mut(&mut self.outputs);
            marks.all::<Outputs>(Mark::Called).for_each(|(_, before)| outputs.extend(Arc::unwrap_or_clone(before)));
            outputs.extend(marks.all::<Said>(Mark::Answered).filter_map(|(name, said)| Some((name, said.ok()?))));
            self.marks.follow(marks);
        }
    }

    /// With those of pending answers too.
    pub fn outputs_so_far(&self) -> Outputs {
        let mut outputs = Arc::clone(&self.outputs);
        for (name, output) in self.marks.all(Mark::Pending) {
            Arc::make_mut(&mut outputs).entry(name).or_insert(output);
        }
        outputs
    }

    pub fn stop_waiting_for(&mut self, participant: usize) -> Option<Wait> {
        let wait = self.waits.remove(&participant);
        if self.waits.is_empty() {
            self.stuck = Stuck::default();
        }
        wait
    }
}
