//! How a call ended, and how that is written in HTTP.

use std::collections::HashMap;

use axum::{
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use compact_str::CompactString;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{json, value::RawValue};
use strum::{EnumString, IntoStaticStr};
use utoipa::ToSchema;

use crate::{Code, Name, Problem, ProblemDetails, problem::excerpt};

/// How a call ended.
#[derive(Clone, Debug)]
pub enum Answer {
    /// It has taken effect, now or before.
    Yes(Outcome, Output),
    /// It has not taken effect.
    No(No),
    /// It may have taken effect. Only a repeat of the call can tell.
    Unknown(Problem),
}

/// What a participant says with its yes: a JSON object, which only the flow reads.
pub type Output = Option<Box<RawValue>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Applied,
    Duplicate,
    EmptyCancel,
    /// Only to a `status` call: the first phase took effect, and no second phase has.
    Standing,
    /// Only to a `status` call.
    Confirmed,
    /// Only to a `status` call.
    Cancelled,
}

#[derive(Clone, Debug)]
pub enum No {
    /// The participant's own rules say no.
    Refused(Reason),
    /// The call does not fit what the barrier has recorded.
    Conflict(Conflict),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, thiserror::Error)]
#[strum(serialize_all = "snake_case")]
pub enum Conflict {
    #[error("nothing is held under this tx_id")]
    NotTried,
    #[error("this tx_id was confirmed")]
    AlreadyConfirmed,
    #[error("this tx_id was cancelled")]
    AlreadyCancelled,
    #[error("this tx_id arrived before the fence")]
    AlreadyAccepted,
}

/// Why a call was refused, or a transaction aborted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Reason {
    #[schema(value_type = String)]
    pub code: CompactString,
    /// Who refused or did not answer, unless that was a built-in service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub participant: Option<Name>,
    pub detail: String,
}

impl Reason {
    pub const DECLINED: &str = "declined";
    pub const TIMED_OUT: &str = "timed_out";
    pub const INTERRUPTED: &str = "interrupted";
    pub const MISSING_OUTPUT: &str = "missing_output";
    pub const CANCELLED: &str = "cancelled";

    pub fn new(code: &str, detail: impl Into<String>) -> Self {
        Self { code: code.into(), participant: None, detail: detail.into() }
    }

    /// From the two columns that it is stored in.
    pub fn stored(code: Option<&str>, detail: Option<&str>) -> Option<Self> {
        Some(Self::new(code?, detail.unwrap_or_default()))
    }
}

impl Answer {
    /// A yes. The fields of `output` stand beside `outcome` in the answer's body. An output that is no object,
    /// or that has a field `status` or `outcome`, stands under `output` instead. `()` is no output.
    pub fn yes(output: impl Serialize) -> Self {
        let raw = match serde_json::value::to_raw_value(&output) {
            Ok(raw) if raw.get() == "null" => return Outcome::Applied.into(),
            Ok(raw) => raw,
            Err(error) => return Code::Internal.because(format!("the output is not JSON: {error}")).into(),
        };
        let has_own_fields = |json: &str| {
            let fields = serde_json::from_str::<HashMap<CompactString, IgnoredAny>>(json).unwrap_or_default();
            fields.contains_key("status") || fields.contains_key("outcome")
        };
        let may_clash = raw.get().contains(r#""status""#) || raw.get().contains(r#""outcome""#);
        let is_flat = raw.get().starts_with('{') && !(may_clash && has_own_fields(raw.get()));
        let output = if is_flat { raw } else { crate::json::raw(&HashMap::from([("output", raw)])) };
        Self::Yes(Outcome::Applied, Some(output))
    }

    /// A refusal, with a stable `code` such as `sold_out`.
    pub fn no(code: &str, detail: &str) -> Self {
        Self::No(No::Refused(Reason::new(code, excerpt(detail))))
    }

    pub fn is_yes(&self) -> bool {
        matches!(self, Self::Yes(..))
    }

    /// The outcome, or the code of a no or a problem.
    pub fn word(&self) -> &str {
        match self {
            Self::Yes(outcome, _) => outcome.into(),
            Self::No(No::Refused(reason)) => &reason.code,
            Self::No(No::Conflict(conflict)) => conflict.into(),
            Self::Unknown(problem) => problem.code.as_str(),
        }
    }

    /// Empty for a yes.
    pub fn detail(&self) -> String {
        match self {
            Self::Yes(..) => String::new(),
            Self::No(No::Refused(Reason { detail, .. })) | Self::Unknown(Problem { detail, .. }) => detail.clone(),
            Self::No(No::Conflict(conflict)) => conflict.to_string(),
        }
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::Yes(..) => StatusCode::OK,
            Self::No(_) => StatusCode::CONFLICT,
            // A 409 would be taken for a no.
            Self::Unknown(problem) if problem.code.status() == StatusCode::CONFLICT => StatusCode::SERVICE_UNAVAILABLE,
            Self::Unknown(problem) => problem.code.status(),
        }
    }

    /// `head` is JSON for any fields that come first.
    fn write(&self, head: &str, text: &mut String) {
        match self {
            Self::Yes(_, output) => {
                let fields = output.as_ref().map_or("}", |output| output.get()[1..].trim_start());
                text.extend([
                    "{",
                    head,
                    r#""outcome":""#,
                    self.word(),
                    if fields == "}" { "\"" } else { "\"," },
                    fields,
                ]);
            }
            _ => {
                *text +=
                    &json!({"status": self.status().as_u16(), "code": self.word(), "detail": self.detail()}).to_string()
            }
        }
    }

    /// The body that a route answers a yes with.
    fn body(&self) -> String {
        let mut text = String::new();
        self.write("", &mut text);
        text
    }

    /// The answer to a batch: for each call, the status and body that its own route would have given.
    pub fn respond_to_batch(answers: &[Self]) -> Response {
        let mut text = String::with_capacity(64 * answers.len());
        text += r#"{"results":["#;
        for (index, answer) in answers.iter().enumerate() {
            text.extend((index > 0).then_some(','));
            answer.write(r#""status":200,"#, &mut text);
        }
        json_response(text + "]}")
    }

    /// One result of a batch, from a participant that is known to write them as [`Self::respond_to_batch`] does.
    pub fn read_own(result: &RawValue) -> Self {
        #[derive(Default, Deserialize)]
        struct Head {
            status: u16,
            outcome: Option<Outcome>,
        }
        if let Some(rest) = result.get().strip_prefix(r#"{"status":200,"outcome":"applied""#) {
            return Self::Yes(Outcome::Applied, (rest != "}").then(|| result.to_owned()));
        }
        let Head { status, outcome } = serde_json::from_str(result.get()).unwrap_or_default();
        if let (200, Some(outcome)) = (status, outcome) {
            return Self::Yes(outcome, Some(result.to_owned()));
        }
        match serde_json::from_str(result.get()) {
            Ok(Reason { code, detail, .. }) if status == 409 => {
                code.parse::<Conflict>().map_or(Self::no(&code, &detail), Self::from)
            }
            Ok(Reason { code, detail, .. }) => {
                code.parse().unwrap_or(Code::Unavailable).because(excerpt(&detail)).into()
            }
            Err(_) => Code::Unavailable.because(excerpt(result.get())).into(),
        }
    }
}

fn json_response(body: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

impl IntoResponse for Answer {
    fn into_response(self) -> Response {
        match self {
            Self::Yes(..) => json_response(self.body()),
            _ => ProblemDetails::response(self.status(), self.word(), self.detail()),
        }
    }
}

impl From<Outcome> for Answer {
    fn from(outcome: Outcome) -> Self {
        Self::Yes(outcome, None)
    }
}

impl From<Conflict> for Answer {
    fn from(conflict: Conflict) -> Self {
        Self::No(No::Conflict(conflict))
    }
}

impl From<Problem> for Answer {
    fn from(problem: Problem) -> Self {
        Self::Unknown(problem)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_answer_is_never_written_as_a_no() {
        let written = Answer::from(Code::AlreadyExists.because("a race")).body();
        assert!(matches!(Answer::read_own(&RawValue::from_string(written).unwrap()), Answer::Unknown(_)));
    }

    #[test]
    fn no_output_can_pass_for_the_status_or_the_outcome() {
        let outputs = [json!(null), json!({}), json!({"seat": 7}), json!([7]), json!({"status": 409})];
        let expected = ["", "", r#","seat":7"#, r#","output":[7]"#, r#","output":{"status":409}"#];
        for (output, fields) in outputs.into_iter().zip(expected) {
            assert_eq!(Answer::yes(output).body(), format!(r#"{{"outcome":"applied"{fields}}}"#));
        }
    }
}
