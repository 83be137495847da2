//! One call, its repeats, and the waits between them. A long wait is spent in the log and not in memory.

use std::{sync::atomic::Ordering, time::Duration};

use serde_json::value::RawValue;
use tokio::time::{Instant, timeout, timeout_at};
use txshop_protocol::{Answer, Call, Code, Event, Op, Outcome, Reason, STUCK_AFTER, Step, Stuck, chain::Chain};
use txshop_runtime::backoff;
use txshop_server::telemetry;

use super::{Driver, Failure};
use crate::{
    log::Mark,
    meters,
    progress::{Progress, Wait},
    transaction::Transaction,
};

/// Longer than any of the first waits between attempts.
const PARK_FROM: Duration = Duration::from_millis(2_500);
/// How soon a wait notices that all the others have begun to wait too.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    UntilDeadline,
    ForEver,
    /// For a caller that has not said [`Driver::stay_awake`].
    ForEverInMemory,
}

impl Driver {
    /// `None` if its patience ended first, or another driver has settled the transaction.
    pub(super) async fn repeat(
        &self,
        participant: usize,
        step: Step,
        patience: Patience,
        is_enough: fn(&Answer) -> bool,
    ) -> Result<Option<Answer>, Reason> {
        let (tx, is_bounded) = (&self.tx, patience == Patience::UntilDeadline);
        loop {
            let is_repeat = tx.progress.lock().waits.get(&participant).is_some_and(|wait| wait.step == step);
            if is_repeat && let Some(by_hand) = Box::pin(self.wait_until_due(participant, step, patience)).await {
                tx.progress.lock().stop_waiting_for(participant);
                return Ok(Some(by_hand));
            }
            if tx.settled.initialized() || (is_bounded && (self.is_lost() || Instant::now() >= tx.deadline())) {
                return Ok(None);
            }
            let nudges = tx.progress.lock().nudges;
            let answer = match self
                .next_call(participant, step)
                .map(|call| self.call(participant, Call { is_repeat, ..call }))
            {
                Ok(call) if is_bounded => match timeout_at(tx.deadline(), call).await {
                    Ok(answer) => answer,
                    Err(_) => return Ok(None),
                },
                Ok(call) => call.await,
                Err(reason) if is_bounded => return Err(reason),
                Err(reason) => Code::InvalidField.because(reason.detail).into(),
            };
            let answer = if step == Step::Forward { self.doubt(participant, patience, answer) } else { answer };
            if is_enough(&answer) {
                let wait = tx.progress.lock().stop_waiting_for(participant);
                if let Some(wait) = wait {
                    Box::pin(self.end_wait(wait)).await;
                }
                return Ok(Some(answer));
            }
            self.plan_next_attempt(participant, step, &answer, nudges);
            let limit =
                if is_bounded { tx.deadline().saturating_duration_since(Instant::now()) } else { Duration::MAX };
            let _ = Box::pin(timeout(limit, self.save())).await;
        }
    }

    /// One attempt at a first phase. `None` if the deadline came first.
    pub async fn call_once(&self, participant: usize, step: Step) -> Result<Option<Answer>, Failure> {
        self.repeat(participant, step, Patience::UntilDeadline, |_| true).await.map_err(Failure::Unknown)
    }

    fn next_call(&self, participant: usize, step: Step) -> Result<Call, Reason> {
        let (tx, to) = (&self.tx, &self.tx.flow.participants[participant]);
        let asks_status =
            step == Step::Forward && to.has_status_route && tx.progress.lock().marks.has(&to.name, Mark::Pending);
        asks_status
            .then(|| tx.call(participant, Step::Status).ok())
            .flatten()
            .map_or_else(|| tx.call(participant, step), Ok)
    }

    async fn call(&self, participant: usize, mut call: Call) -> Answer {
        let (tx, to, op) = (&*self.tx, &self.tx.flow.participants[participant], call.op);
        call.traceparent = telemetry::traceparent(&tx.span);
        if let Some((request, parent)) = call.request.as_mut().zip(call.traceparent.as_ref()) {
            request.headers.extend(parent.parse().map(|parent| (Call::TRACEPARENT, parent)));
        }
        let event = tx.progress.lock().timeline.begin(&to.name, op, tx.now_us());
        if op.mode.uses_messages() && op.step == Step::Forward {
            let (accepted_at_us, timeline) =
                (tx.start.accepted_at.timestamp_micros(), tx.progress.lock().timeline.clone());
            call.chain = Some(Box::new(Chain { accepted_at_us, timeline, ..Chain::default() }));
        }
        let _unanswered = UnknownIfDropped { tx, event };
        let answer = match self.decorator.and_then(|decorator| decorator.call(self, participant, &mut call, event)) {
            Some(decorated) => decorated.await,
            None => {
                let answer = to.endpoint.call(&call).await;
                tx.progress.lock().timeline.0[event].finish(&answer, tx.now_us());
                answer
            }
        };
        tx.flow.application.called(tx.start.id, &to.name, op, &answer);
        if let (Answer::Yes(_, output), false) = (&answer, matches!(op.step, Step::Commit | Step::Undo)) {
            tx.keep_output(participant, output.as_deref());
        }
        answer
    }

    /// Shows why the transaction waits. `nudges` is their count before the attempt, since one may have come meanwhile.
    fn plan_next_attempt(&self, participant: usize, step: Step, answer: &Answer, nudges: u64) {
        let (tx, name, now_us) = (&self.tx, self.tx.name(participant), self.tx.now_us());
        let advice = if let Answer::Unknown(problem) = answer { problem.advice.as_deref().cloned() } else { None }
            .unwrap_or_default();
        let is_pending = matches!(answer, Answer::Unknown(problem) if problem.code == Code::Pending);
        meters::retries(name).increment(1);
        let mut progress = tx.progress.lock();
        if is_pending && step == Step::Forward {
            progress.marks.add(
                name,
                Mark::Pending,
                &advice.output.and_then(|output| RawValue::from_string(output).ok()),
            );
        }
        let earlier = progress.waits.get(&participant).filter(|wait| wait.step == step);
        let attempts = earlier.map_or(1, |wait| wait.attempts + 1);
        // Its time as pending is no part of a failure, nor the other way round.
        let since_us = earlier.filter(|wait| wait.failure.is_none() == is_pending).map_or(now_us, |wait| wait.since_us);
        let own = backoff::after_long(attempts, Duration::from_micros(now_us.saturating_sub(since_us)));
        let wait = if progress.nudges == nudges {
            own.max(advice.retry_after.unwrap_or_default())
        } else {
            backoff::after(attempts)
        };
        let (due_us, failure) = (now_us + wait.as_micros() as u64, (!is_pending).then(|| answer.detail()));
        progress.waits.insert(
            participant,
            Wait {
                participant: name.clone(),
                step,
                attempts,
                since_us,
                due_us,
                failure,
                was_asked: advice.retry_after > Some(own),
                asleep_until_us: None,
            },
        );
        let word = Op { mode: tx.start.mode, step }.word().unwrap_or_default();
        progress.stuck = Stuck {
            attempts: i32::try_from(attempts).ok(),
            last_error: Some(format!("{name} {word}: {}: {}", answer.word(), answer.detail())),
            next_retry_at: Some(tx.time_at(due_us)),
        };
    }

    async fn end_wait(&self, wait: Wait) {
        if wait.failure.is_some()
            && !wait.was_asked
            && Duration::from_micros(self.tx.now_us().saturating_sub(wait.since_us)) >= STUCK_AFTER
        {
            self.engine.recovered.lock().insert(wait.participant);
        }
        // A chain may have overtaken the attempts that failed.
        if self.tx.start.mode.uses_messages() {
            self.save().await;
        }
    }

    /// Gives an answer if a person has ended the step by hand.
    async fn wait_until_due(&self, participant: usize, step: Step, patience: Patience) -> Option<Answer> {
        let (tx, is_bounded) = (&self.tx, patience == Patience::UntilDeadline);
        let end_us = if is_bounded { tx.start.timeout.as_micros() as u64 } else { u64::MAX };
        loop {
            let (woken, now_us) = (tx.wake.notified(), tx.now_us());
            let due_us = tx.progress.lock().waits.get(&participant)?.due_us;
            if due_us == 0 {
                // Whoever asked for the attempt may have logged something.
                self.refresh().await;
            }
            let ended = if step == Step::Forward { Mark::Answered } else { Mark::Finished };
            if tx.progress.lock().marks.has(tx.name(participant), ended) {
                return Some(Outcome::Duplicate.into());
            }
            if due_us.min(end_us) <= now_us || tx.settled.initialized() || (is_bounded && self.is_lost()) {
                return None;
            }
            let _asleep =
                (patience != Patience::ForEverInMemory).then(|| self.fall_asleep(participant, due_us.min(end_us)));
            let _ = timeout(LOOK_AGAIN.min(Duration::from_micros(due_us.min(end_us) - now_us)), woken).await;
        }
    }

    /// Keeps the transaction in memory until it is dropped. A step takes it before it is first polled, or else a
    /// neighbour that is polled sooner could park them both.
    pub(super) fn stay_awake(&self) -> impl Drop {
        self.tx.progress.lock().awake += 1;
        OnDrop(&self.tx, |progress: &mut Progress| progress.awake -= 1)
    }

    /// Parks the transaction if nothing else is due for a while either.
    fn fall_asleep(&self, participant: usize, until_us: u64) -> impl Drop {
        let set = move |progress: &mut Progress, until_us: Option<u64>| {
            progress.waits.get_mut(&participant).into_iter().for_each(|wait| wait.asleep_until_us = until_us);
        };
        let mut progress = self.tx.progress.lock();
        progress.awake -= 1;
        set(&mut progress, Some(until_us));
        let soonest_us = progress.waits.values().filter_map(|wait| Some(wait.asleep_until_us?.min(wait.due_us))).min();
        let wait = Duration::from_micros(soonest_us.unwrap_or_default().saturating_sub(self.tx.now_us()));
        if progress.awake == 0 && wait >= PARK_FROM {
            self.release(&mut progress, Some(wait));
        }
        OnDrop(&self.tx, move |progress: &mut Progress| {
            progress.awake += 1;
            set(progress, None);
        })
    }

    /// Leaves an undecided transaction in the log for `wait`. It returns only if there is a decision after all.
    pub async fn park_undecided(&self, wait: Duration) {
        {
            let mut progress = self.tx.progress.lock();
            if progress.decision.is_some() {
                return;
            }
            self.release(&mut progress, Some(wait));
        }
        std::future::pending().await
    }

    /// The protocol is dropped when it next waits for anything.
    pub(super) fn release(&self, progress: &mut Progress, wait: Option<Duration>) {
        progress.parking = wait.map(|wait| (wait, progress.decision.is_some()));
        self.tx.is_released.store(true, Ordering::Relaxed);
    }
}

struct OnDrop<'a, F: Fn(&mut Progress)>(&'a Transaction, F);

impl<F: Fn(&mut Progress)> Drop for OnDrop<'_, F> {
    fn drop(&mut self) {
        self.1(&mut self.0.progress.lock());
    }
}

/// Closes the event of a call that the deadline cut off.
struct UnknownIfDropped<'a> {
    tx: &'a Transaction,
    event: usize,
}

impl Drop for UnknownIfDropped<'_> {
    fn drop(&mut self) {
        let event = &mut self.tx.progress.lock().timeline.0[self.event];
        if event.outcome == Event::IN_FLIGHT {
            event.finish(&Code::Unavailable.because("no answer by the deadline").into(), self.tx.now_us());
        }
    }
}
