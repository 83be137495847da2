//! What a probe shows, and how that changes.

use std::{collections::BTreeMap, fmt};

use serde_json::Value;

/// The probe's fields, by JSON pointer.
pub type State = BTreeMap<String, Value>;

/// What changed between two states: by how much for a number, and to what for anything else.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Effect(BTreeMap<String, Change>);

#[derive(Clone, Debug, PartialEq)]
enum Change {
    By(f64),
    To(Value),
}

pub fn flatten(path: String, value: Value, state: &mut State) {
    match value {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(name, value)| flatten(format!("{path}/{name}"), value, state))
        }
        Value::Array(items) => {
            items.into_iter().enumerate().for_each(|(n, value)| flatten(format!("{path}/{n}"), value, state))
        }
        leaf => drop(state.insert(path, leaf)),
    }
}

impl Effect {
    pub fn between(before: &State, after: &State) -> Self {
        let changes = before.keys().chain(after.keys()).filter_map(|path| {
            let (old, new) = (before.get(path), after.get(path));
            let change = match difference(old, new) {
                Some(by) => (by != 0.0).then_some(Change::By(by)),
                None => (old != new).then(|| Change::To(new.cloned().unwrap_or_default())),
            };
            Some((path.clone(), change?))
        });
        Self(changes.collect())
    }

    pub fn is_nothing(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it changes a number that was there `before`.
    pub fn moves_any_of(&self, before: &State) -> bool {
        self.0.iter().any(|(path, change)| matches!(change, Change::By(_)) && before.contains_key(path))
    }
}

/// For numbers, and for decimals sent as text. What is missing counts as 0.
fn difference(old: Option<&Value>, new: Option<&Value>) -> Option<f64> {
    let text = |value: Option<&Value>| {
        value.map_or("0".into(), |value| value.as_str().map_or_else(|| value.to_string(), String::from))
    };
    let (old, new) = (text(old), text(new));
    // A float would lose a small change to a large whole number.
    if let (Ok(old), Ok(new)) = (old.parse::<i128>(), new.parse::<i128>()) {
        return Some(new.saturating_sub(old) as f64);
    }
    Some(((new.parse::<f64>().ok()? - old.parse::<f64>().ok()?) * 1e6).round() / 1e6)
}

impl fmt::Display for Effect {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let changes = self.0.iter().map(|(path, change)| match change {
            Change::By(by) => format!("{} {by:+}", path.escape_debug()),
            Change::To(value) => format!("{} = {value}", path.escape_debug()),
        });
        formatter.write_str(&if self.is_nothing() {
            "no change".into()
        } else {
            changes.collect::<Vec<_>>().join(", ")
        })
    }
}
