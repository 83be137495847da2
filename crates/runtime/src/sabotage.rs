//! Acts out `X-Tx-Fault`, so that no protocol has to know about it.

use std::time::Duration;

use txshop_wire::{
    Answer, Call, Code,
    fault::{CrashPoint, Fired, Kind},
};

use crate::link::Link;

/// What the caller gets to see of a sabotaged call.
pub struct Delivery {
    pub answer: Answer,
    /// The answer to the second copy of a duplicated call.
    pub echo: Option<Answer>,
}

pub async fn deliver(link: &Link, mut call: Call, fired: &Fired) -> Delivery {
    let lost = |what: &str| Err(Code::Unavailable.because(what));
    tokio::time::sleep(Duration::from_millis(fired.delay_ms())).await;
    if fired.kinds.contains(&Kind::LoseRequest) {
        return Delivery { answer: lost("the request was lost"), echo: None };
    }
    call.injected = fired.injected();
    let answer = link.call(&call).await;
    let echo = if fired.kinds.contains(&Kind::Duplicate) { Some(link.call(&call).await) } else { None };
    let answer = if fired.kinds.contains(&Kind::LoseReply) { lost("the reply was lost") } else { answer };
    Delivery { answer, echo }
}

/// Dies if one of `calls` asks for a crash at `point`.
pub fn crash_if_asked<'a>(point: CrashPoint, calls: impl IntoIterator<Item = &'a Call>) {
    if let Some(call) = calls.into_iter().find(|call| call.injected.crash == Some(point)) {
        crash(call.body.tx_id);
    }
}

/// No destructor runs and nothing is drained: to everyone else this is `kill -9`.
pub fn crash(order_id: uuid::Uuid) -> ! {
    tracing::warn!(%order_id, "crashing, as X-Tx-Fault asked");
    std::process::exit(137)
}
