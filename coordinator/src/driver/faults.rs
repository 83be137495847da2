//! `X-Tx-Fault` on the coordinator's side. A fault is counted in the log before it fires, so that
//! recovery does not fire it again.

use std::sync::Arc;

use txshop_runtime::sabotage;
use txshop_wire::{
    Answer, Call, Code, Decision, Event, Role,
    fault::{CrashPoint, Fired},
};

use super::Driver;

impl Driver {
    /// The delivery is its own task: a delayed call arrives even after the driver has given up on it.
    pub(super) async fn call_with_faults(&self, participant: usize, call: Call, index: usize, fired: Fired) -> Answer {
        let driver = self.clone();
        let delivery = tokio::spawn(async move {
            let (order, op) = (&driver.order, call.op);
            let link = Arc::clone(&order.flow.links[participant]);
            driver.save().await;
            let delivery = sabotage::deliver(&link, call, &fired).await;
            {
                let (timeline, now_us) = (&mut order.progress.lock().timeline, order.now_us());
                timeline.0[index].finish(&delivery.answer, now_us);
                if let Some(echo) = &delivery.echo {
                    let copy = timeline.begin(&link.peer.name, op, now_us);
                    timeline.0[copy].finish(echo, now_us);
                }
            }
            driver.save().await;
            delivery.answer
        });
        delivery.await.unwrap_or_else(|panic| Err(Code::Internal.because(panic.to_string())))
    }

    pub(super) async fn decide_and_crash(&self, proposal: Decision) -> Decision {
        // A chain's last message may have reached another coordinator first, and crashed that one.
        if let Ok(Some(stored)) = self.coordinator.log.find(self.order.id).await {
            self.order.progress.lock().faults = stored.faults();
        }
        if self.fire_crash(CrashPoint::BeforeCommit) {
            self.save().await;
            sabotage::crash(self.order.id);
        }
        {
            let mut progress = self.order.progress.lock();
            progress.decided_at = progress.decided_at.or(Some(self.order.now()));
        }
        let crashes = self.fire_crash(CrashPoint::AfterCommit);
        let decision = self.log_decision(proposal).await;
        if crashes {
            sabotage::crash(self.order.id);
        }
        decision
    }

    fn fire_crash(&self, point: CrashPoint) -> bool {
        let mut progress = self.order.progress.lock();
        let Some(fired) = progress.faults.fire_decision_crash(point) else { return false };
        let event = Event::moment(Role::Coordinator.name(), "crash", "died", self.order.now_us() + 1);
        progress.timeline.push(Event { fault: Some(fired.label), ..event });
        true
    }
}
