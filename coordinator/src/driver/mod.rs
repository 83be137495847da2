//! What a protocol may do with one transaction. Participants are numbered as the flow lists them.

mod attempts;
mod logging;
mod third_party;

use std::{collections::HashSet, sync::Arc};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use txshop_protocol::{Answer, Call, Code, Decision, Name, No, Outcome, Reason, Step};

use self::attempts::Patience;
use crate::{
    in_flight::InFlight,
    log::{Log, Mark},
    meters::Meters,
    transaction::Transaction,
    xa_slots::XaSlots,
};

/// What a coordinator's drivers share.
pub struct Engine {
    pub log: Arc<dyn Log>,
    pub in_flight: InFlight,
    pub outboxes: crate::outboxes::Outboxes,
    pub xa_slots: Arc<XaSlots>,
    pub meters: Meters,
    /// Participants that have just answered after failing for long.
    pub recovered: Mutex<HashSet<Name>>,
}

#[derive(Clone)]
pub struct Driver {
    pub engine: Arc<Engine>,
    pub tx: Arc<Transaction>,
    pub decorator: Option<&'static dyn Decorator>,
}

/// Stands between a driver and the world. Where it gives `None`, the driver goes on as it would without it.
pub trait Decorator: Sync {
    /// `event` is the call's place in the timeline.
    fn call(
        &self,
        driver: &Driver,
        participant: usize,
        call: &mut Call,
        event: usize,
    ) -> Option<BoxFuture<'static, Answer>>;

    fn decide<'a>(&self, driver: &'a Driver, proposal: &Decision) -> Option<BoxFuture<'a, Decision>>;
}

/// Why a first phase has no yes.
pub enum Failure {
    /// The participant has said no, and has done nothing.
    Refused(Reason),
    /// It may have taken effect, or may yet.
    Unknown(Reason),
}

impl From<Failure> for Decision {
    fn from((Failure::Refused(reason) | Failure::Unknown(reason)): Failure) -> Self {
        Self::Abort(reason)
    }
}

impl Driver {
    pub fn participants(&self) -> usize {
        self.tx.flow.participants.len()
    }

    /// A first-phase call, repeated until it is answered, the deadline passes, or the transaction is lost anyway.
    pub fn forward(&self, participant: usize) -> impl Future<Output = Result<(), Failure>> {
        self.agree(participant, self.stay_awake())
    }

    async fn agree(&self, participant: usize, _awake: impl Sized) -> Result<(), Failure> {
        let (tx, to) = (&self.tx, &self.tx.flow.participants[participant]);
        let result = match () {
            () if !to.has_barrier => Box::pin(self.forward_third_party(participant)).await,
            // A member is asked again, since the log may be older than it is.
            () if !to.is_member && tx.progress.lock().outputs.contains_key(&to.name) => Ok(()),
            () => match self.repeat(participant, Step::Forward, Patience::UntilDeadline, is_final).await {
                // Past the deadline, here or on another driver that has cancelled since.
                Ok(None | Some(Answer::No(No::Conflict(_)))) => {
                    Box::pin(self.forward_after_deadline(participant)).await
                }
                Ok(Some(answer)) => self.judge(participant, answer),
                Err(reason) => Err(Failure::Unknown(reason)),
            },
        };
        if result.is_err() {
            tx.progress.lock().has_failed = true;
            tx.wake.notify_waiters();
        }
        result
    }

    /// The log can be older than the participants, after a restore. So the deadline alone does not abort a
    /// transaction that may have been committed. One member that has not agreed proves that it was not.
    /// Without that proof the first phase goes on, for as long as it takes. One that was only parked asks once.
    async fn forward_after_deadline(&self, participant: usize) -> Result<(), Failure> {
        let (tx, too_late) = (&self.tx, self.too_late(participant));
        let members = || (0..self.participants()).filter(|number| tx.flow.participants[*number].is_member);
        if !tx.was_taken_over || tx.start.mode.uses_messages() || self.is_lost() || members().next().is_none() {
            return Err(too_late);
        }
        let is_enough = if tx.was_parked { |_: &Answer| true } else { is_final };
        if !tx.progress.lock().all_agreed {
            let mut records: FuturesUnordered<_> =
                members().map(|member| self.call_until(member, Step::Status, is_enough)).collect();
            while let Some(record) = records.next().await {
                match record {
                    Answer::Yes(outcome, _) if outcome != Outcome::Cancelled => {}
                    Answer::No(No::Refused(reason)) => return Err(Failure::Refused(reason)),
                    _ => return Err(too_late),
                }
            }
            tx.progress.lock().all_agreed = true;
        }
        if tx.flow.participants[participant].is_member {
            return Ok(());
        }
        // It is asked now, whatever wait it has asked for.
        tx.nudge();
        let is_pending_or_final = |answer: &Answer| is_final(answer) || answer.word() == Code::Pending.as_str();
        match self
            .call_until(participant, Step::Forward, if tx.was_parked { is_enough } else { is_pending_or_final })
            .await
        {
            answer if is_final(&answer) => self.judge(participant, answer),
            _ => Err(too_late),
        }
    }

    /// A second-phase call, repeated until it succeeds. A no leaves the transaction stuck for an operator to
    /// see, and never flips the decision.
    pub fn finish(&self, participant: usize, step: Step) -> impl Future<Output = ()> {
        self.carry_out(participant, step, self.stay_awake())
    }

    async fn carry_out(&self, participant: usize, step: Step, _awake: impl Sized) {
        let (tx, to) = (&self.tx, &self.tx.flow.participants[participant]);
        if !to.has_barrier {
            return Box::pin(self.finish_third_party(participant, step)).await;
        }
        if !tx.progress.lock().marks.has(&to.name, Mark::Finished) {
            let _ = self.repeat(participant, step, Patience::ForEver, Answer::is_yes).await;
        }
        let mut progress = tx.progress.lock();
        progress.finished |= 1 << participant;
        progress.stop_waiting_for(participant);
    }

    /// Repeats a call until `is_enough` accepts its answer, or another driver has settled the transaction.
    pub async fn call_until(&self, participant: usize, step: Step, is_enough: fn(&Answer) -> bool) -> Answer {
        let answer = Box::pin(self.repeat(participant, step, Patience::ForEverInMemory, is_enough)).await;
        answer.ok().flatten().unwrap_or_else(|| Code::Unavailable.because("another driver has settled it").into())
    }

    /// Whether a first phase has become pointless.
    fn is_lost(&self) -> bool {
        let progress = self.tx.progress.lock();
        progress.has_failed || progress.decision.is_some()
    }

    fn too_late(&self, participant: usize) -> Failure {
        let (to, timeout_ms) = (&self.tx.flow.participants[participant], self.tx.start.timeout.as_millis());
        let failure = self.tx.progress.lock().waits.get(&participant).and_then(|wait| wait.failure.clone());
        let detail = format!(
            "{} had not agreed after {timeout_ms} ms{}",
            to.name,
            failure.map_or_default(|it| format!(": {it}"))
        );
        Failure::Unknown(Reason {
            participant: (!to.is_member).then(|| to.name.clone()),
            ..Reason::new(Reason::TIMED_OUT, detail)
        })
    }

    fn judge(&self, participant: usize, answer: Answer) -> Result<(), Failure> {
        let to = &self.tx.flow.participants[participant];
        let who = || (!to.is_member).then(|| to.name.clone());
        match answer {
            Answer::Yes(..) => Ok(()),
            Answer::No(No::Refused(mut reason)) => {
                if !to.is_member && self.tx.flow.name().is_none() {
                    reason.detail = format!("{} refused: {}", to.name, reason.detail);
                }
                Err(Failure::Refused(Reason { participant: who(), ..reason }))
            }
            _ => Err(Failure::Unknown(Reason { participant: who(), ..Reason::new(answer.word(), answer.detail()) })),
        }
    }
}

/// Whether repeating the call would change nothing.
pub fn is_final(answer: &Answer) -> bool {
    !matches!(answer, Answer::Unknown(problem) if problem.code != Code::XaDisabled)
}
