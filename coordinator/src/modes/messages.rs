//! The coordinator's small part in modes `outbox` and `mq`: the chain of participants decides, and this only
//! records. The point of no return is the first one's local commit. A transaction that got that far never times out.
//!
//! ```text
//! log        coordinator          first            the others
//!  |<-- begin --|                   |                  |
//!  |            |-- action -------->|-- message ------>|
//!  |            |-- fence --------->|                  |    only at the deadline
//!  |            |<-- message -------|<-- message ------|
//!  |<- settle --|                   |                  |
//! ```

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, timeout};
use txshop_protocol::{
    Answer, Body, COORDINATOR, Call, Code, Decision, No, Op, Outcome, Problem, Reason, STUCK_AFTER, Step,
    chain::{Chain, next_hop},
};
use txshop_runtime::backoff;

use crate::{
    driver::{Driver, Failure, is_final},
    log::Mark,
    meters,
};

/// How often a driver with no other coordinator in sight looks whether one finished its transaction.
const LONELY_POLL: Duration = Duration::from_secs(1);
const LOG_PATIENCE: Duration = Duration::from_secs(1);

pub async fn drive(driver: &Driver) {
    if driver.logged().is_some() {
        return driver.settle().await;
    }
    if driver.tx.was_parked && is_stuck(driver) && driver.tx.progress.lock().waits.is_empty() {
        Box::pin(follow_chain(driver)).await;
        return wait_for_the_end(driver).await;
    }
    let first = driver.tx.flow.chain[0];
    // A refusal starts a chain as well. Without an answer, the first may or may not have started one.
    if let Err(Failure::Unknown(reason)) = driver.forward(first).await
        && driver.call_until(first, Step::Fence, is_final).await.is_yes()
    {
        return driver.record(Decision::Abort(reason)).await;
    }
    wait_for_the_end(driver).await;
}

/// Takes the last message of a chain. A crash before this returns leaves it unanswered, so it comes again.
pub async fn receive(driver: &Driver, call: Call) -> Result<(), Problem> {
    let (tx, chain) = (&driver.tx, *call.chain.unwrap_or_default());
    let ending = match (call.op.step, chain.reason) {
        _ if call.op.mode != tx.start.mode || !call.op.mode.uses_messages() => None,
        (Step::Commit, _) => Some(Decision::Commit),
        (Step::Undo, reason) => reason.map(Decision::Abort),
        _ => None,
    };
    let ending = ending.ok_or_else(|| Code::InvalidField.because("this is not the end of that transaction's chain"))?;
    // While the log is down, the first delivery waits for it. Its repeats must not pile up behind it.
    drop(timeout(LOG_PATIENCE, tx.writing.lock()).await.map_err(|_| Code::Unavailable.because("the log is slow"))?);
    tx.keep_output(tx.flow.chain[0], call.body.parse().ok());
    {
        // The chain made up its mind with its last first-phase step.
        let forward = Op { step: Step::Forward, ..call.op }.word();
        let first_phase = chain.timeline.0.iter().filter(|event| Some(&*event.op) == forward);
        let decided_us = first_phase.map(|event| event.end_us().min(tx.now_us())).max();
        let mut progress = tx.progress.lock();
        progress.decided_at = progress.decided_at.or(decided_us.map(|us| tx.time_at(us)));
        progress.timeline.absorb(chain.timeline);
    }
    driver.record(ending).await;
    Ok(())
}

/// The last message may reach another coordinator, so this watches the log as well.
pub async fn wait_for_the_end(driver: &Driver) {
    let mut asked = Instant::now();
    for polls in 1.. {
        if is_stuck(driver) && !driver.tx.settled.initialized() {
            // Its last message finds it in the log. This wakes it only to look for one that a restore has lost.
            driver.park_undecided((4 * driver.tx.age()).clamp(4 * STUCK_AFTER, Duration::from_mins(1))).await;
        }
        let pause = if driver.engine.in_flight.coordinators() > 1 { backoff::after(polls) } else { LONELY_POLL };
        if timeout(pause, driver.tx.settled.wait()).await.is_ok() {
            return;
        }
        Box::pin(driver.refresh()).await;
        // A coordinator that crashed between the two writes leaves the settling to us.
        Box::pin(driver.settle()).await;
        // A log that was restored has lost messages. Otherwise they come well within this time.
        if asked.elapsed() >= STUCK_AFTER && !driver.tx.settled.initialized() {
            Box::pin(follow_chain(driver)).await;
            asked = Instant::now();
        }
    }
}

fn is_stuck(driver: &Driver) -> bool {
    driver.tx.progress.lock().marks.has(&COORDINATOR, Mark::Reported)
}

/// Follows the chain through the participants' records, to its end or to the message that is still due.
async fn follow_chain(driver: &Driver) -> Option<()> {
    let (tx, chain) = (&driver.tx, &driver.tx.flow.chain);
    let records =
        join_all(chain.iter().map(|&member| send(driver, member, Step::Status, Body::bare(tx.start.id), None))).await;
    let (mut next, mut step, mut reason) = (Some(0), Step::Forward, None);
    while let Some(here) = next {
        match (step, &records[here]) {
            (_, Answer::Unknown(_)) => return None,
            (Step::Forward, Answer::No(No::Refused(refusal))) => reason = Some(refusal.clone()),
            (Step::Forward, Answer::Yes(_, output)) => tx.keep_output(chain[here], output.as_deref()),
            (Step::Commit, Answer::Yes(Outcome::Confirmed, _)) | (Step::Undo, Answer::Yes(Outcome::Cancelled, _)) => {}
            _ => {
                // A message is lost with a log that is restored, or in a broker that fails or is replaced.
                if (here, step) != (0, Step::Forward)
                    && driver.engine.log.has_message(tx.start.id).await == Ok(false)
                    && !driver.engine.outboxes.may_deliver(tx.start.id, tx.start.mode, tx.age()).await
                {
                    meters::resent_messages().increment(1);
                    tx.note(&COORDINATOR, "resend", "lost");
                    send(driver, chain[here], step, tx.call(chain[here], Step::Forward).ok()?.body, reason).await;
                }
                return None;
            }
        }
        (next, step) = next_hop(chain.len(), here, step, reason.is_none())?;
    }
    tx.note(tx.name(chain[0]), "status", if reason.is_some() { Outcome::Cancelled } else { Outcome::Confirmed }.into());
    driver.record(reason.map_or(Decision::Commit, Decision::Abort)).await;
    Some(())
}

/// A message as the chain would have sent it. It shows in the timeline only through its receiver.
async fn send(driver: &Driver, member: usize, step: Step, body: Body, reason: Option<Reason>) -> Answer {
    let tx = &driver.tx;
    let chain = Chain { accepted_at_us: tx.start.accepted_at.timestamp_micros(), reason, ..Chain::default() };
    let call = Call { chain: Some(Box::new(chain)), ..Call::new(Op { mode: tx.start.mode, step }, body) };
    tx.flow.participants[member].endpoint.call(&call).await
}
