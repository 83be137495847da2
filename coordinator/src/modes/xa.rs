//! XA, or two-phase commit. The point of no return is the logged decision. From its prepare until then,
//! a participant shows nothing and keeps its rows locked: it may not decide alone.
//!
//! ```text
//! log        coordinator          first      second     third
//!  |<-- begin --|                   |          |           |
//!  |            |-- prepare ------->|          |           |    PREPARE TRANSACTION
//!  |            |-- prepare ------------------>|           |
//!  |            |-- prepare ------------------------------>|
//!  |<- decide --|                   |          |           |
//!  |            |-- commit or rollback, together --------->|    COMMIT PREPARED
//!  |<- settle --|                   |          |           |
//! ```

use txshop_protocol::Decision;

use super::{abort, finish_together, first_phase};
use crate::driver::Driver;

pub async fn drive(driver: &Driver) {
    let _slot = Box::pin(driver.engine.xa_slots.enter(driver.tx.was_taken_over, driver.tx.deadline())).await;
    let decision = match driver.logged() {
        Some(decision) => Some(decision),
        None => prepare_all(driver).await,
    };
    // A crash here leaves rows locked, until a coordinator reads the decision and resolves them.
    if let Some(decision) = decision {
        finish_together(driver, &decision).await;
    }
}

/// Those that may wait for a lock take turns.
async fn prepare_all(driver: &Driver) -> Option<Decision> {
    match first_phase(driver, &driver.tx.flow.prepares_after).await {
        Ok(()) => Some(driver.decide(Decision::Commit).await),
        Err(failure) => abort(driver, failure).await,
    }
}
