//! The batch form: the barrier admits calls, the service applies those with its own SQL, and the barrier records the answers.

use serde::{Serialize, de::DeserializeOwned};
use tracing::Span;
use txshop_protocol::{Answer, Call, Code, Mode, Name, Problem, barrier::Effect, fingerprint};

use crate::BatchTx;

/// A call that the barrier has admitted. No two in a batch are for the same transaction and branch.
pub struct Work<'a, P> {
    pub call: &'a Call,
    /// `None` for a quote, and for the confirm that ends a chain of messages.
    pub effect: Option<Effect>,
    /// In a second phase, the one that was recorded.
    pub payload: &'a P,
}

/// What became of one piece of [`Work`]. Unless it is a yes, the service must have written nothing for it.
pub enum Applied {
    Answered(Answer),
    /// Someone else has locked the row with this name. The call comes again, with [`Wait::For`] that row.
    Locked(Name),
}

/// Which locks a batch may wait for. Most wait for none, so that a locked row delays only the calls that need it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Wait {
    Never,
    /// For this row, while holding no other.
    For(Name),
    /// For each row in turn. That holds up the users of the earlier rows, but it cannot starve.
    Always,
}

/// A service that applies many calls at once. Every [`Service`](crate::Service) is one.
pub trait BatchService: Send + Sync + 'static {
    type Payload: Serialize + DeserializeOwned + Send + Sync;
    /// What [`Self::before_commit`] hands to [`Self::after_commit`].
    type Pending: Default + Send;

    /// The branch of a call that names none.
    const BRANCH: &str;
    /// Spares a read of the records: calls are applied at once, and rolled back if one was a repeat.
    const EXPECTS_NEW_CALLS: bool = true;

    /// Runs in the batch's transaction, and gives a result for each of `work`. Lock rows in key order.
    /// After an error the batch is rolled back, and tried again in halves.
    fn apply(
        &self,
        tx: &mut BatchTx,
        work: &[Work<'_, Self::Payload>],
        wait: &Wait,
    ) -> impl Future<Output = Result<Vec<Applied>, Problem>> + Send;

    /// Sees each call first, and may refuse it. The span lasts until the call is answered.
    fn receive(&self, call: &mut Call) -> Result<Span, Problem> {
        check_mode(call, Mode::COORDINATED).map(|()| Span::none())
    }

    /// A first phase's payload, and a hash that tells a repeat from another call under the same id.
    fn payload(&self, call: &Call) -> Result<(Self::Payload, i64), Problem> {
        parse_payload(call)
    }

    /// Comes with every call that changes its record, if the batch commits. It is the place to enqueue messages.
    fn before_commit(
        &self,
        _tx: &mut BatchTx,
        _changes: &[(&Call, &Answer)],
    ) -> impl Future<Output = Result<Self::Pending, Problem>> + Send {
        async { Ok(Self::Pending::default()) }
    }

    fn after_commit(&self, _pending: Self::Pending) {}

    /// Sees each call last, just before its answer is sent.
    fn answered(&self, _call: &Call, _answer: &Answer) {}
}

pub(crate) fn check_mode(call: &Call, modes: &[Mode]) -> Result<(), Problem> {
    modes
        .contains(&call.op.mode)
        .ok_or_else(|| Code::UnsupportedMode.because(format!("{} is not served here", call.op)))
}

/// The hash is that of a `Value`, whose keys are sorted: a `HashMap` writes its own in another order each time.
pub(crate) fn parse_payload<P: Serialize + DeserializeOwned>(call: &Call) -> Result<(P, i64), Problem> {
    let payload = call.body.parse()?;
    let mut sorted = serde_json::to_value(&payload).map_err(|error| Code::Internal.because(error.to_string()))?;
    sorted.sort_all_objects();
    Ok((payload, fingerprint(&sorted)))
}
