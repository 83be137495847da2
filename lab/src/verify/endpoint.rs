//! Someone's endpoints: calling them, reading their state, and writing both as `curl` commands.

use std::{collections::BTreeMap, fmt, time::Duration};

use anyhow::{Context, ensure};
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde_json::Value;
use txshop_runtime::link::client_for;
use txshop_wire::Step;
use uuid::Uuid;

use super::config::{Config, fill};

pub struct Endpoint {
    pub config: Config,
    client: Client,
    token: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Success,
    Refusal,
    /// A coordinator would send the call again.
    Neither,
}

pub struct Answer {
    pub kind: Kind,
    pub text: String,
}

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

impl Endpoint {
    pub fn new(config: Config) -> anyhow::Result<Self> {
        let urls = [config.url(Step::Forward), config.url(Step::Commit), config.url(Step::Undo), &config.probe.url];
        let urls: Vec<_> = urls.into_iter().filter_map(|url| fill(url, Uuid::nil(), 1).parse().ok()).collect();
        Ok(Self { client: client_for(&urls).timeout(Duration::from_secs(10)).build()?, token: config.token()?, config })
    }

    fn headers(&self, tx_id: Uuid, amount: u64) -> Vec<(&str, String)> {
        let given = self.config.headers.iter().map(|(name, value)| (name.as_str(), fill(value, tx_id, amount)));
        let has_type = self.config.headers.keys().any(|name| name.eq_ignore_ascii_case("content-type"));
        given.chain((!has_type).then(|| ("Content-Type", "application/json".into()))).collect()
    }

    fn request(&self, method: Method, url: &str, tx_id: Uuid, amount: u64) -> RequestBuilder {
        let request = self.client.request(method, fill(url, tx_id, amount));
        let request = self.token.iter().fold(request, RequestBuilder::bearer_auth);
        self.headers(tx_id, amount).into_iter().fold(request, |request, (name, value)| request.header(name, value))
    }

    pub async fn call(&self, step: Step, tx_id: Uuid, amount: u64) -> anyhow::Result<Answer> {
        let Config { success, refusal, .. } = &self.config;
        let request = self.request(Method::POST, self.config.url(step), tx_id, amount);
        let response = request.body(fill(self.config.body(step), tx_id, amount)).send().await;
        let response = response.with_context(|| format!("{} did not answer", self.config.word(step)))?;
        let (status, body) = (response.status().as_u16(), response.text().await?);
        let kind = match (success.matches(status, &body), refusal.matches(status, &body)) {
            (_, true) => Kind::Refusal,
            (true, _) => Kind::Success,
            _ => Kind::Neither,
        };
        let shown: String = body.chars().filter(|c| !c.is_control()).take(200).collect();
        Ok(Answer { kind, text: format!("{} answered {status} {shown}", self.config.word(step)).trim_end().into() })
    }

    /// A 404 is the state in which nothing exists yet.
    pub async fn state(&self, tx_id: Uuid) -> anyhow::Result<State> {
        let probe = &self.config.probe;
        let response =
            self.request(Method::GET, &probe.url, tx_id, 0).send().await.context("the probe did not answer")?;
        let mut state = State::new();
        if response.status() != StatusCode::NOT_FOUND {
            ensure!(response.status().is_success(), "the probe answered {}", response.status());
            let text = response.text().await?.replace(&tx_id.to_string(), "TX_ID");
            flatten(String::new(), serde_json::from_str(&text).context("the probe's answer is not JSON")?, &mut state);
        }
        let is_wanted =
            |path: &str| probe.fields.iter().any(|field| path == field || path.starts_with(&format!("{field}/")));
        state.retain(|path, _| probe.fields.is_empty() || is_wanted(path));
        Ok(state)
    }

    /// `None` for the probe.
    pub fn curl(&self, step: Option<Step>, tx_id: Uuid, amount: u64) -> String {
        let url = step.map_or(self.config.probe.url.as_str(), |step| self.config.url(step));
        let mut words = vec!["curl".to_owned(), fill(url, tx_id, amount)];
        for (name, value) in self.headers(tx_id, amount) {
            if step.is_some() || !name.eq_ignore_ascii_case("content-type") {
                words.extend(["-H".into(), format!("{name}: {value}")]);
            }
        }
        words.extend(
            step.into_iter().flat_map(|step| ["--data-raw".into(), fill(self.config.body(step), tx_id, amount)]),
        );
        let token = self.config.token_env.as_ref().map(|name| format!(r#" -H "Authorization: Bearer ${name}""#));
        shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default() + &token.unwrap_or_default()
    }
}

fn flatten(path: String, value: Value, state: &mut State) {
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
