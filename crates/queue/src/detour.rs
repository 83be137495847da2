//! A delivery that may take long, because a row is locked or a fault is to fire. It is made outside the
//! relay's transaction, while its message waits in the table with a later due time.

use std::{sync::Arc, time::Duration};

use txshop_runtime::sabotage;
use txshop_wire::{Answer, Call, Code, Problem, fault::Fired, json};

use crate::relay::{Relay, Row, is_taken};

/// If this process dies meanwhile, the message is due again this soon.
const GRACE: Duration = Duration::from_millis(2_500);

pub(crate) struct Detour {
    relay: Arc<Relay>,
    row: Row,
    call: Call,
    fired: Option<Fired>,
}

impl Detour {
    /// Counts the attempt and its faults in `row`, which must be committed before [`Self::run`]: a
    /// fault that kills a process then fires only once.
    pub fn plan(relay: &Arc<Relay>, row: &mut Row) -> Option<Self> {
        row.attempts = row.attempts.saturating_add(1);
        let mut call: Call = match json::parse(row.call.as_bytes()) {
            Ok(call) => call,
            Err(unreadable) => {
                relay.note_failure(row, &Err(unreadable));
                return None;
            }
        };
        let destination = relay.destination.name();
        let chain = call.chain.get_or_insert_default();
        let fired = chain.faults.fire(&destination, call.op.step);
        chain.timeline.abandon_calls();
        let index = chain.timeline.begin(&destination, call.op, chain.now_us());
        chain.timeline.0[index].fault = fired.as_ref().map(|fired| fired.label.clone());

        row.alone = chain.faults.waits_for(&destination, call.op.step);
        row.call = json::text(&call);
        row.wait = GRACE + Duration::from_millis(fired.as_ref().map_or(0, Fired::delay_ms));
        Some(Self { relay: Arc::clone(relay), row: row.clone(), call, fired })
    }

    pub async fn run(mut self) {
        let answer = match &self.fired {
            Some(fired) => sabotage::deliver(&self.relay.link, self.call.clone(), fired).await.answer,
            // It must end before its row falls due again, or detours for one locked row would pile up.
            None => tokio::time::timeout(GRACE, self.relay.link.call_in_turn(&self.call))
                .await
                .unwrap_or_else(|_| Err(Code::Busy.because("too many calls are waiting for locked rows"))),
        };
        if let Err(problem) = self.finish(&answer).await {
            tracing::debug!(order_id = %self.row.tx_id, "a message will be delivered again: {problem}");
        }
    }

    async fn finish(&mut self, answer: &Answer) -> Result<(), Problem> {
        let Self { relay, row, .. } = self;
        if is_taken(answer) {
            sqlx::query("DELETE FROM messages WHERE id = $1").bind(row.id).execute(&relay.pool).await?;
            return Ok(());
        }
        relay.note_failure(row, answer);
        // A later attempt may have counted more faults, which must stay counted.
        sqlx::query(
            "UPDATE messages SET call = $3, last_error = $4, due_at = now() + make_interval(secs => $5)
             WHERE id = $1 AND attempts = $2",
        )
        .bind(row.id)
        .bind(row.attempts)
        .bind(&row.call)
        .bind(&row.last_error)
        .bind(row.wait.as_secs_f64())
        .execute(&relay.pool)
        .await?;
        tokio::time::sleep(row.wait).await;
        relay.wake.notify_one();
        Ok(())
    }
}
