//! Saga. Each action commits at once, so others see it before the order is certain. The point of no
//! return is the logged decision: a commit has nothing left to do, and an abort compensates.
//!
//! ```text
//! log        coordinator          stock      order      payment
//!  |<-- begin --|                   |          |           |
//!  |            |-- action -------->|          |           |    sells, and prices the basket
//!  |            |-- action ------------------->|           |
//!  |            |-- action ------------------------------->|
//!  |<- decide --|                   |          |           |    a commit ends here
//!  |            |-- compensate, in reverse order --------->|
//!  |<- settle --|                   |          |           |
//! ```

use txshop_wire::{Decision, Step};

use super::{Run, abort};

pub async fn drive(run: &impl Run) {
    let decision = match run.logged() {
        Some(decision) => Some(decision),
        None => act(run).await,
    };
    // A crash here leaves stock sold, until a coordinator reads the abort and compensates.
    if let Some(Decision::Abort(_)) = decision {
        for participant in (0..run.participants()).rev() {
            run.finish(participant, Step::Undo).await;
        }
    }
    if decision.is_some() {
        run.settle().await;
    }
}

async fn act(run: &impl Run) -> Option<Decision> {
    for participant in 0..run.participants() {
        if let Err(reason) = run.forward(participant).await {
            return abort(run, participant, reason).await;
        }
    }
    run.conclude(Decision::Commit).await
}
