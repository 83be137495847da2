//! Try, confirm, cancel. The point of no return is the logged decision: before it, stock and money are
//! only frozen; after it, they are confirmed or released however long that takes.
//!
//! ```text
//! log        coordinator          stock        order, payment
//!  |<-- begin --|                   |                |
//!  |            |-- try ----------->|                |    freezes, and prices the basket
//!  |            |-- try, together ------------------>|
//!  |<- decide --|                   |                |
//!  |            |-- confirm or cancel, together ---->|
//!  |<- settle --|                   |                |
//! ```

use futures::future::join_all;
use txshop_wire::Decision;

use super::{Run, abort, finish_together};

pub async fn drive(run: &impl Run) {
    let decision = match run.logged() {
        Some(decision) => Some(decision),
        None => try_all(run).await,
    };
    // A crash here leaves everything frozen, until a coordinator reads the decision and goes on.
    if let Some(decision) = decision {
        finish_together(run, &decision).await;
    }
}

async fn try_all(run: &impl Run) -> Option<Decision> {
    if let Err(reason) = run.forward(0).await {
        return abort(run, 0, reason).await;
    }
    let tries = join_all((1..run.participants()).map(|participant| run.forward(participant))).await;
    // A refusal says more than a timeout.
    let failure = tries.into_iter().filter_map(Result::err).min_by_key(|reason| !reason.code.is_refusal());
    Some(run.decide(failure.map_or(Decision::Commit, Decision::Abort)).await)
}
