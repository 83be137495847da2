//! What a participant's answer means: yes, no, not yet, or nothing that can be relied on.

use std::collections::BTreeMap;

use compact_str::CompactString;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, Error},
};
use serde_json::{Value, value::RawValue};

use crate::{Advice, Answer, Code, Outcome, Output, Problem, Reason, json, problem::excerpt};

/// An answer matches if it has all that is given here.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    #[serde(deserialize_with = "one_or_many")]
    pub status: Vec<u16>,
    pub contains: Option<String>,
    /// From JSON pointers to values.
    #[serde(default)]
    pub json: BTreeMap<String, Value>,
}

/// One rule, or a list of which any may match.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AnyOf(#[serde(deserialize_with = "one_or_many")] pub Vec<Rule>);

fn one_or_many<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<Vec<T>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    serde_json::from_value(if value.is_array() { value } else { [value].into() }).map_err(D::Error::custom)
}

impl AnyOf {
    pub fn check(&self) -> Result<(), String> {
        for Rule { status, json, .. } in &self.0 {
            if status.is_empty() || status.iter().any(|status| !(200..600).contains(status)) {
                return Err("a rule needs a status, from 200 to 599".into());
            }
            if let Some(pointer) = json.keys().find(|pointer| !pointer.is_empty() && !pointer.starts_with('/')) {
                return Err(format!("{pointer:?} is not a JSON pointer; write \"/{pointer}\""));
            }
        }
        Ok(())
    }
}

/// `None` is the default: 200, 201 or 204 for success, 409 for a refusal, and 202 for pending.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub success: Option<AnyOf>,
    pub refusal: Option<AnyOf>,
    pub pending: Option<AnyOf>,
}

impl Rules {
    /// `said` may be anything. It is an output only if it is JSON.
    pub fn read(&self, name: &str, status: u16, said: &str) -> Answer {
        let parsed = serde_json::from_str::<Value>(said).ok();
        let fields = parsed.as_ref().unwrap_or(&Value::Null);
        let fits = |rule: &Rule| {
            rule.status.contains(&status)
                && rule.contains.as_ref().is_none_or(|text| said.contains(text))
                && rule.json.iter().all(|(pointer, value)| fields.pointer(pointer) == Some(value))
        };
        let is = |given: &Option<AnyOf>, default: &[u16]| {
            given.as_ref().map_or(default.contains(&status), |any| any.0.iter().any(fits))
        };
        if is(&self.refusal, &[409]) {
            return Answer::no(Reason::DECLINED, said);
        }
        // A rule that names 202 as a success would otherwise never match.
        if is(&self.pending, if is(&self.success, &[]) { &[] } else { &[202] }) {
            let advice = Advice { retry_after: None, output: parsed.map(|_| said.to_owned()) };
            return Problem { advice: Some(advice.into()), ..Code::Pending.because(excerpt(said)) }.into();
        }
        if is(&self.success, &[200, 201, 204]) {
            return match fields.get("outcome").map(Outcome::deserialize) {
                // A repeat has another outcome, and must have the same output.
                Some(Ok(outcome)) => Answer::Yes(outcome, without(said, "outcome")),
                _ => Answer::Yes(Outcome::Applied, parsed.and_then(|_| RawValue::from_string(said.into()).ok())),
            };
        }
        match Code::deserialize(&fields["code"]) {
            Ok(code @ (Code::Busy | Code::XaDisabled)) if code.status() == status => code.because(excerpt(said)).into(),
            _ => Problem::unanswered(name, status, said).into(),
        }
    }
}

/// One result of a batch, from a participant that is not one of ours. `redact` gets whatever is kept of it.
pub fn read_result(name: &str, result: &str, redact: impl Fn(&str) -> String) -> Answer {
    if result == r#"{"status":200,"outcome":"applied"}"# {
        return Answer::Yes(Outcome::Applied, RawValue::from_string("{}".into()).ok());
    }
    let Ok(mut fields) = serde_json::from_str::<BTreeMap<CompactString, &RawValue>>(result) else {
        return Rules::default().read(name, 0, &redact(result));
    };
    let status = fields.remove("status").and_then(|status| status.get().parse().ok()).unwrap_or_default();
    match fields.get("outcome").and_then(|outcome| serde_json::from_str(outcome.get()).ok()) {
        // A yes is worth reading only once.
        Some(outcome) if status == 200 => {
            fields.remove("outcome");
            Answer::Yes(outcome, RawValue::from_string(redact(&json::text(&fields))).ok())
        }
        _ => Rules::default().read(name, status, &redact(&json::text(&fields))),
    }
}

/// A JSON object less one of its fields. Every other value keeps its very digits.
fn without(object: &str, field: &str) -> Output {
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_str(object).ok()?;
    fields.remove(field);
    Some(json::raw(&fields))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn by_default_the_status_alone_decides() {
        let word = |status: u16| Rules::default().read("hotel", status, "<html>").word().to_owned();
        assert_eq!([200, 201, 204, 409, 202].map(word), ["applied", "applied", "applied", "declined", "pending"]);
        assert_eq!([302, 404, 500].map(word), ["unavailable"; 3]);
    }

    #[test]
    fn a_result_of_a_batch_reads_as_the_same_answer_does_alone() {
        let yeses = [r#""z":1.10,"outcome":"applied","a":"x""#, r#""outcome":"applied""#, r#""a":1"#];
        for (status, fields) in yeses.map(|fields| (200, fields)).into_iter().chain([(409, r#""a":1"#)]) {
            let alone = Rules::default().read("hotel", status, &format!("{{{fields}}}"));
            let in_batch = read_result("hotel", &format!(r#"{{"status":{status},{fields}}}"#), str::to_owned);
            assert_eq!(format!("{in_batch:?}"), format!("{alone:?}"));
        }
    }

    #[test]
    fn a_202_is_a_yes_if_the_rules_say_so() {
        let rules = Rules { success: serde_json::from_value(json!({"status": 202})).unwrap(), ..Rules::default() };
        assert!(rules.read("mail", 202, "").is_yes());
    }

    #[test]
    fn a_refusal_comes_before_a_success_and_an_answer_that_fits_no_rule_is_unknown() {
        let rule = |rule: Value| serde_json::from_value(rule).unwrap();
        let refusal = rule(json!([{"status": 402}, {"status": [200], "contains": "FAILURE"}]));
        let rules = Rules { success: rule(json!({"status": 200, "json": {"/done": true}})), refusal, pending: None };
        let answers = [
            (402, ""),
            (200, r#"{"done":true,"result":"FAILURE"}"#),
            (200, r#"{"done":true}"#),
            (200, "{}"),
            (409, ""),
        ];
        let words = answers.map(|(status, said)| rules.read("card", status, said).word().to_owned());
        assert_eq!(words, ["declined", "declined", "applied", "unavailable", "unavailable"]);
    }
}
