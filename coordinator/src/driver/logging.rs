//! A driver's writes to the log. Each is repeated until its result is known, and a driver that loses a
//! race learns the winner's decision.

use std::sync::Arc;

use txshop_protocol::{COORDINATOR, Decision, json};
use txshop_runtime::backoff;

use super::Driver;
use crate::{
    flow::graph,
    log::{Checkpoint, Mark, Marks, Reply, Settlement, Standing},
    notify,
    progress::Progress,
    view::View,
};

const ATTEMPTS_TO_LOG_AGAIN: usize = 12;

impl Driver {
    /// The decision, if the log is known to hold one.
    pub fn logged(&self) -> Option<Decision> {
        self.tx.progress.lock().decision.clone()
    }

    /// Logs the decision unless there is one, and gives whichever stands.
    pub async fn decide(&self, proposal: Decision) -> Decision {
        match self.decorator.and_then(|decorator| decorator.decide(self, &proposal)) {
            Some(decorated) => decorated.await,
            None => self.log_decision(proposal).await,
        }
    }

    /// Logs that the decision has been carried out.
    pub async fn settle(&self) {
        if let Some(decision) = self.logged() {
            self.log_settlement(&decision, true).await;
        }
    }

    /// Both in one write, where nothing is left to carry out. Gives a decision that must be carried out after all,
    /// such as that of another driver.
    pub async fn decide_and_settle(&self, proposal: Decision) -> Option<Decision> {
        if let Some(decorated) = self.decorator.and_then(|decorator| decorator.decide(self, &proposal)) {
            return Some(decorated.await);
        }
        // An adopter may have heard the refusal of a later participant, and so has the earlier ones to undo.
        if self.tx.was_taken_over && proposal != Decision::Commit {
            return Some(Box::pin(self.log_decision(proposal)).await);
        }
        if self.log_settlement(&proposal, false).await { None } else { self.logged() }
    }

    /// Logs an ending that the participants have come to by themselves.
    pub async fn record(&self, ending: Decision) {
        if self.logged().is_some() || self.decide_and_settle(ending).await.is_some() {
            self.settle().await;
        }
    }

    /// Saves the transaction's progress, and why it is stuck.
    pub async fn save(&self) {
        let (tx, log) = (&self.tx, &*self.engine.log);
        let _writing = tx.writing.lock().await;
        if !tx.settled.initialized() {
            self.checkpoint(None, &Marks::default(), false).await;
        }
        if tx.settled.initialized()
            && let Ok(Some(stored)) = log.find(tx.start.id).await
        {
            let timeline = tx.progress.lock().timeline.clone();
            if let Err(problem) = stored.amend_timeline(log, timeline).await {
                tracing::debug!(tx_id = %tx.start.id, "a late event is not in the timeline: {problem}");
            }
        }
    }

    pub async fn log_decision(&self, proposal: Decision) -> Decision {
        let _writing = self.tx.writing.lock().await;
        loop {
            self.checkpoint(Some(&proposal), &Marks::default(), false).await;
            if let Some(decision) = self.logged() {
                return decision;
            }
            // Nothing may be confirmed or undone on a decision that the log does not hold.
            tokio::time::sleep(backoff::after(2)).await;
        }
    }

    /// Says whether the log has these marks, ours or an earlier driver's. It has not if the transaction is settled.
    pub async fn log_marks(&self, marks: Marks) -> bool {
        self.write_marks(&marks, false).await
    }

    /// The same, but they are written only while there is no decision, and after one this says no.
    pub async fn log_marks_if_undecided(&self, marks: Marks) -> bool {
        self.write_marks(&marks, true).await && self.logged().is_none()
    }

    async fn write_marks(&self, marks: &Marks, are_guarded: bool) -> bool {
        let _writing = self.tx.writing.lock().await;
        loop {
            self.checkpoint(None, marks, are_guarded).await;
            let are_logged = self.tx.progress.lock().marks.includes(marks);
            if are_logged || self.tx.settled.initialized() || (are_guarded && self.logged().is_some()) {
                return are_logged;
            }
            tokio::time::sleep(backoff::after(2)).await;
        }
    }

    /// After its protocol was released.
    pub async fn park(&self) {
        let Some((wait, was_decided)) = self.tx.progress.lock().parking else { return };
        self.save().await;
        self.until_known(|| self.engine.log.park(self.tx.start.id, wait, was_decided)).await;
    }

    async fn checkpoint(&self, proposal: Option<&Decision>, more: &Marks, are_guarded: bool) {
        let tx = &self.tx;
        let write = || {
            let progress = tx.progress.lock();
            let decided_at = progress.decided_at.unwrap_or_else(|| tx.now());
            let (mut marks, guarded_marks) =
                if are_guarded { (Marks::default(), more.clone()) } else { (more.clone(), Marks::default()) };
            graph::numbers(progress.finished)
                .for_each(|participant| marks.add(tx.name(participant), Mark::Finished, &()));
            marks.follow(progress.marks.clone());
            let failing = progress.waits.values().find(|wait| wait.failure.is_some()).map(|wait| {
                // Under its plain name, it would be hurried when a neighbour gets through.
                format!("{}{}", wait.participant, if wait.was_asked { ", which asks for time" } else { "" })
            });
            // A chain waits for a message, and not for a call of ours.
            let is_chain_stuck = tx.start.mode.uses_messages() && progress.marks.has(&COORDINATOR, Mark::Reported);
            self.engine.log.checkpoint(Checkpoint {
                id: tx.start.id,
                proposal: proposal.map(|proposal| (proposal.clone(), decided_at)),
                outputs: outputs(&progress),
                timeline: json::text(&progress.timeline),
                faults: (!progress.faults.is_empty()).then(|| json::text(&progress.faults)),
                marks,
                guarded_marks,
                waits: (!progress.waits.is_empty()).then(|| json::text(&progress.waits)),
                failing: failing.or_else(|| is_chain_stuck.then(|| "a message".into())),
                stuck: progress.stuck.clone(),
            })
        };
        let mut standing = self.until_known(write).await;
        // A row that was parked, as every hold is, is open again after this.
        if standing.is_none() && Box::pin(self.refresh()).await.is_some() {
            standing = self.until_known(write).await;
        }
        let Some(Standing { decided, marks }) = standing else { return };
        let mut progress = tx.progress.lock();
        progress.learn(marks);
        if let Some((decision, decided_at)) = decided {
            (progress.decision, progress.decided_at) = (Some(decision), Some(decided_at));
        }
    }

    /// Finishes the transaction with `decision`, if the log holds that already (`is_logged`) or else holds none.
    /// Otherwise the driver then knows of the decision that stands.
    async fn log_settlement(&self, decision: &Decision, is_logged: bool) -> bool {
        let (tx, id) = (&self.tx, self.tx.start.id);
        let _writing = tx.writing.lock().await;
        let settled_at = tx.now();
        let decided_at = tx.progress.lock().decided_at.unwrap_or(settled_at);
        let write = || {
            let (progress, decision) = (tx.progress.lock(), decision.clone());
            let (outputs, timeline) = (outputs(&progress), json::text(&progress.timeline));
            let notices = notify::notices(&tx.flow, decision.status());
            self.engine.log.settle(Settlement {
                id,
                decision,
                is_logged,
                outputs,
                decided_at,
                settled_at,
                timeline,
                notices,
            })
        };
        while !tx.settled.initialized() {
            if self.until_known(write).await {
                tx.flow.application.settled(id, tx.start.mode, decision.status());
                tx.flow.settled.count(tx.start.mode, decision.status(), tx.age());
                {
                    let mut progress = tx.progress.lock();
                    (progress.decision, progress.decided_at) = (Some(decision.clone()), Some(decided_at));
                    if progress.marks.has(&COORDINATOR, Mark::Reported) {
                        tracing::info!(tx_id = %id, status = %decision.status(), "a stuck transaction has ended");
                    }
                }
                let _ = tx.settled.set(tx.view().settled(settled_at));
                return true;
            }
            // A settlement that shared its batch with a rival's was not tried, and the rival's may have failed too.
            if !Box::pin(self.refresh()).await.is_some_and(|is_decided| is_decided == is_logged) {
                break;
            }
        }
        false
    }

    /// Learns what another driver has logged. If the transaction is still open, says whether it is decided.
    pub async fn refresh(&self) -> Option<bool> {
        let Some(stored) = self.until_known(|| self.engine.log.find(self.tx.start.id)).await else {
            self.log_again().await;
            return None;
        };
        if stored.is_parked {
            // Only an open row can be written.
            self.until_known(|| self.engine.log.unpark(stored.start.id)).await;
        }
        self.tx.progress.lock().learn(stored.marks.clone());
        if stored.decision.is_some() {
            let mut progress = self.tx.progress.lock();
            (progress.decision, progress.decided_at) = (stored.decision.clone(), stored.decided_at);
            Arc::make_mut(&mut progress.outputs).extend(Arc::unwrap_or_clone(stored.outputs.clone()));
        }
        if stored.settled_at.is_some() {
            let _ = self.tx.settled.set(View::of(&stored));
        }
        stored.settled_at.is_none().then_some(stored.decision.is_some())
    }

    /// The log has been restored from before this transaction. Another driver may have decided it since, so
    /// what this one has seen counts for nothing: it starts again, as one that is taken over.
    async fn log_again(&self) {
        let (tx, tx_id) = (&self.tx, self.tx.start.id);
        if tx.settled.initialized() {
            return;
        }
        tracing::error!(%tx_id, "the log has lost this transaction, so it is logged again");
        // The first attempt may well meet a connection from before the restore.
        for failures in 1.. {
            let Err(problem) = self.engine.log.begin(Arc::clone(&tx.start), None).await else { break };
            tokio::time::sleep(backoff::after(failures)).await;
            if self.until_known(|| self.engine.log.find(tx_id)).await.is_some() {
                break;
            }
            if failures == ATTEMPTS_TO_LOG_AGAIN {
                tracing::error!(%tx_id, "the transaction stays lost: {problem}");
                break;
            }
        }
        // That a third party was called stays true, and may be known nowhere else.
        let marks = tx.progress.lock().marks.only_calls();
        self.until_known(|| {
            self.engine.log.checkpoint(Checkpoint { id: tx_id, marks: marks.clone(), ..Checkpoint::default() })
        })
        .await;
        self.release(&mut tx.progress.lock(), None);
        // This is where the driver is dropped.
        tokio::task::yield_now().await;
    }

    async fn until_known<T>(&self, attempt: impl Fn() -> Reply<T>) -> T {
        let mut failures = 0;
        loop {
            match attempt().await {
                Ok(known) => return known,
                Err(problem) => tracing::debug!(tx_id = %self.tx.start.id, "the log did not answer: {problem}"),
            }
            failures += 1;
            tokio::time::sleep(backoff::after(failures)).await;
        }
    }
}

fn outputs(progress: &Progress) -> Option<String> {
    (!progress.outputs.is_empty()).then(|| json::text(&progress.outputs))
}
