//! What the engine asks of the program that is built on it.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::value::RawValue;
use txshop_protocol::{Answer, Mode, Name, Op, Reason, Status};
use uuid::Uuid;

/// What participants have said with their yes, by their names.
pub type Outputs = Arc<BTreeMap<Name, Box<RawValue>>>;

/// All that a call's body may be made of. The engine stores these, and never looks into them.
pub struct Facts<'a> {
    pub id: Uuid,
    pub scope: &'a Name,
    pub input: &'a RawValue,
    pub outputs: &'a Outputs,
    /// They were read from the log, and may have been damaged there.
    pub are_from_log: bool,
}

pub trait Application: Sync {
    /// What its transactions are called, in messages and in the names of metrics.
    fn noun(&self) -> &'static str;

    /// The roles that take part in every transaction, as a flow has them by default. The first stays first.
    fn members(&self) -> Vec<Name>;

    /// The same roles, as a chain of messages passes through them.
    fn chain(&self) -> Vec<Name>;

    /// Whether two transactions can want the same row of this member. If not, its XA prepare holds up no later one.
    fn shares_rows(&self, _member: &str) -> bool {
        true
    }

    /// The JSON for a participant's first phase, which must have the `tx_id`. An error aborts the transaction.
    fn body(&self, participant: &str, facts: &Facts) -> Result<String, Reason>;

    /// The input as templates and `GET /transactions` see it.
    fn input(&self, scope: &Name, input: &RawValue) -> Box<RawValue>;

    /// What is to be logged of a member's output. The body of a chain's last message is its sender's output.
    fn keep(&self, participant: &str, mode: Mode, output: &RawValue) -> Option<Box<RawValue>>;

    /// For the application's own logs.
    fn called(&self, _id: Uuid, _participant: &str, _op: Op, _answer: &Answer) {}

    fn settled(&self, _id: Uuid, _mode: Mode, _status: Status) {}
}
