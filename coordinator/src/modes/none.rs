//! The control: what naive code does. There is no point of no return, because there is no way back from
//! any step. Do not copy this.
//!
//! ```text
//! coordinator          stock      order      payment
//!      |-- quote ------->|          |           |
//!      |-- action ----------------->|           |
//!      |-- action ----------------------------->|    the money is gone
//!      |-- action ------>|          |           |    and only now may stock say no
//! ```

use txshop_wire::{Code, Decision, Reason, Role, Step};

use super::{Run, messages::record};
use crate::driver::Driver;

const STEPS: [(Role, Step); 4] = [
    (Role::Stock, Step::Quote),
    (Role::Order, Step::Forward),
    (Role::Payment, Step::Forward),
    (Role::Stock, Step::Forward),
];

pub async fn drive(driver: &Driver) {
    if driver.logged().is_some() {
        return driver.settle().await;
    }
    let ending = if driver.order.was_taken_over {
        Err(Code::Interrupted.because("its coordinator died, and nothing says how far it got"))
    } else {
        call_each(driver).await
    };
    record(driver, ending.map_or_else(Decision::Abort, |()| Decision::Commit)).await;
}

async fn call_each(driver: &Driver) -> Result<(), Reason> {
    for (service, step) in STEPS {
        let participant = driver.order.flow.position(service);
        let mut answer = driver.call_before_deadline(participant, step).await;
        if answer.as_ref().is_err_and(|problem| !problem.code.is_refusal()) {
            // It may have worked the first time. Nobody checks.
            answer = driver.call_before_deadline(participant, step).await;
        }
        match answer {
            Ok(_) => {}
            Err(refusal) if refusal.code.is_refusal() => return Err(refusal),
            Err(problem) => return Err(Code::Interrupted.because(format!("{service}: {problem}"))),
        }
    }
    Ok(())
}
