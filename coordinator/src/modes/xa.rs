//! XA, or two-phase commit. The point of no return is the logged decision. From its prepare until then,
//! a service shows nothing and keeps its rows locked: it may not decide alone.
//!
//! ```text
//! log        coordinator          stock      order      payment
//!  |<-- begin --|                   |          |           |
//!  |            |-- prepare ------->|          |           |    PREPARE TRANSACTION
//!  |            |-- prepare ------------------>|           |
//!  |            |-- prepare ------------------------------>|
//!  |<- decide --|                   |          |           |
//!  |            |-- commit or rollback, together --------->|    COMMIT PREPARED
//!  |<- settle --|                   |          |           |
//! ```

use txshop_wire::Decision;

use super::{Run, abort, finish_together};

pub async fn drive(run: &impl Run) {
    let decision = match run.logged() {
        Some(decision) => Some(decision),
        None => prepare_all(run).await,
    };
    // A crash here leaves rows locked, until a coordinator reads the decision and resolves them.
    if let Some(decision) = decision {
        finish_together(run, &decision).await;
    }
}

/// One at a time: no database can see a deadlock that spans two, so all orders lock in the same order.
async fn prepare_all(run: &impl Run) -> Option<Decision> {
    for participant in 0..run.participants() {
        if let Err(reason) = run.forward(participant).await {
            return abort(run, participant, reason).await;
        }
    }
    Some(run.decide(Decision::Commit).await)
}
