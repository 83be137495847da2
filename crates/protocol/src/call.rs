//! What a participant is sent.

use axum::{
    body::Bytes,
    extract::{self, FromRequest},
    http::HeaderName,
};
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use serde_json::value::RawValue;
use uuid::Uuid;

use crate::{Code, Name, Op, Problem, chain::Chain, fault::Injected, json, request::Request};

/// One call, as it stands in a batch or a message. As an axum extractor it takes `op` from the end of the
/// path, such as `/tcc/try`, and `branch` from the header `X-Tx-Branch`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    pub op: Op,
    /// The participant's name in its flow, so that one service can stand twice in a transaction.
    pub branch: Option<Name>,
    pub body: Body,
    pub traceparent: Option<String>,
    #[serde(default)]
    pub injected: Injected,
    pub chain: Option<Box<Chain>>,
    /// How it is sent to a participant that takes no batches.
    #[serde(skip)]
    pub request: Option<Box<Request>>,
    /// Repeats queue apart, so that calls which keep failing hold up no fresh ones.
    #[serde(skip)]
    pub is_repeat: bool,
}

impl Call {
    pub const TX_ID: HeaderName = HeaderName::from_static("x-tx-id");
    pub const BRANCH: HeaderName = HeaderName::from_static("x-tx-branch");
    pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

    pub fn new(op: Op, body: Body) -> Self {
        Self {
            op,
            branch: None,
            body,
            traceparent: None,
            injected: Injected::default(),
            chain: None,
            request: None,
            is_repeat: false,
        }
    }

    /// It is not `Serialize`, since serde would check the body's JSON all over again.
    pub fn to_json(&self) -> String {
        fn add(text: &mut Vec<u8>, start: &str, value: Option<&impl Serialize>) {
            if let Some(value) = value {
                text.extend_from_slice(start.as_bytes());
                json::write(text, value);
            }
        }
        let mut text = Vec::with_capacity(self.body.json.len() + if self.chain.is_some() { 512 } else { 64 });
        add(&mut text, r#"{"op":"#, Some(&self.op));
        add(&mut text, r#","branch":"#, self.branch.as_ref());
        add(&mut text, r#","traceparent":"#, self.traceparent.as_ref());
        add(&mut text, r#","injected":"#, Some(&self.injected).filter(|injected| !injected.is_nothing()));
        add(&mut text, r#","chain":"#, self.chain.as_ref());
        json::finish(text) + r#","body":"# + &self.body.json + "}"
    }
}

impl<S: Send + Sync> FromRequest<S> for Call {
    type Rejection = Problem;

    async fn from_request(request: extract::Request, state: &S) -> Result<Self, Problem> {
        let mut segments = request.uri().path().rsplit('/');
        let op = segments.next().zip(segments.next()).and_then(|(word, mode)| Op::named(mode.parse().ok()?, word));
        let op = op.ok_or_else(|| Code::NotFound.because("the path must end in a step, such as /tcc/try"))?;
        let headers = request.headers();
        let header = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let branch = header(Self::BRANCH).map(|branch| branch.parse()).transpose();
        let branch = branch.map_err(|cause| Code::InvalidHeader.because(format!("X-Tx-Branch: {cause}")))?;
        let traceparent = header(Self::TRACEPARENT).map(String::from);
        let bytes = Bytes::from_request(request, state).await?;
        Ok(Self { branch, traceparent, ..Self::new(op, json::parse(&bytes)?) })
    }
}

/// A JSON object with a `tx_id`. Its other fields are the participant's business.
#[derive(Clone, Debug)]
pub struct Body {
    pub tx_id: Uuid,
    pub json: String,
}

#[derive(Serialize, Deserialize)]
struct Id {
    tx_id: Uuid,
}

impl Body {
    /// All that a second phase needs: it acts on what the participant has recorded.
    pub fn bare(tx_id: Uuid) -> Self {
        Self { tx_id, json: json::text(&Id { tx_id }) }
    }

    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Problem> {
        json::parse_text(&self.json)
    }
}

impl<'de> Deserialize<'de> for Body {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<str>::from(Box::<RawValue>::deserialize(deserializer)?).into_string();
        // Our own callers write it first, which spares a pass over the rest.
        let first = json.strip_prefix(r#"{"tx_id":""#).and_then(|rest| rest.split_once('"')?.0.parse().ok());
        let tx_id = first.map_or_else(|| json::parse_text(&json).map(|Id { tx_id }| tx_id), Ok);
        Ok(Self { tx_id: tx_id.map_err(D::Error::custom)?, json })
    }
}

/// Many calls at once. Each is answered on its own, even if it is unreadable.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Batch<C = Result<Call, Problem>> {
    pub calls: Vec<C>,
    /// Wait for rows that are locked, instead of answering `busy`.
    #[serde(default)]
    pub wait: bool,
}

impl Batch {
    pub const MAX_CALLS: usize = 4_096;
    /// A batch is closed at 1 MiB, but its last call may be that large again.
    pub const MAX_BYTES: usize = 4 << 20;

    pub fn parse(body: &[u8]) -> Result<Self, Problem> {
        // Reading each call apart takes a second pass, so that is only for a batch with a bad one.
        match str::from_utf8(body).map(serde_json::from_str::<Batch<Call>>) {
            Ok(Ok(whole)) => whole.map(Ok),
            _ => json::parse::<Batch<&RawValue>>(body)?.map(|call| json::parse_text(call.get())),
        }
    }
}

impl<C> Batch<C> {
    fn map(self, read: impl Fn(C) -> Result<Call, Problem>) -> Result<Batch, Problem> {
        if self.calls.len() > Batch::MAX_CALLS {
            return Err(Code::InvalidField.because(format!("calls: at most {} in a batch", Batch::MAX_CALLS)));
        }
        Ok(Batch { calls: self.calls.into_iter().map(read).collect(), wait: self.wait })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_written_as_it_was_read_and_a_bad_one_spoils_no_neighbour() {
        let body = r#""body":{"tx_id":"00000000-0000-0000-0000-000000000001","n":1.10}"#;
        let full = r#""branch":"a \"b\"","traceparent":"p","chain":{"accepted_at_us":1,"timeline":[]}"#;
        let calls = [format!(r#"{{"op":"tcc/try",{body}}}"#), format!(r#"{{"op":"mq/action",{full},{body}}}"#)];
        for bad in ["", r#",{"op":"tcc/try"}"#] {
            let batch = Batch::parse(format!(r#"{{"calls":[{}{bad}]}}"#, calls.join(",")).as_bytes()).unwrap();
            assert_eq!(batch.calls.len(), 2 + usize::from(!bad.is_empty()));
            assert_eq!(batch.calls.iter().flatten().map(Call::to_json).collect::<Vec<_>>(), calls);
        }
    }
}
