//! From a transaction's facts to the call that a participant is sent.

use std::collections::BTreeMap;

use axum::http::HeaderValue;
use serde::Serialize;
use serde_json::value::RawValue;
use txshop_protocol::{
    Body, Call, Code, Mode, Name, Op, Problem, Reason, Step, digest, json,
    request::{Content, Request, Route},
    template::{Placeholder, Unfit, Values, pick},
};
use txshop_runtime::peer::join;
use uuid::Uuid;

use super::{Flow, file::Entry, graph};
use crate::application::Facts;

/// What a participant is sent unless its flow gives it a body. Only a first phase has `outputs`.
#[derive(Serialize)]
pub struct OwnBody<'a, Id, Outputs> {
    pub tx_id: Id,
    pub input: &'a RawValue,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outputs: Option<Outputs>,
}

/// The same for every repeat of the step `word` of `receiver`, and for no other call.
pub fn call_id(tx_id: impl Serialize, receiver: &str, word: &str) -> Uuid {
    Uuid::from_u128(digest(&(tx_id, receiver, word)))
}

impl Flow {
    pub fn call(&self, number: usize, op: Op, facts: &Facts) -> Result<Call, Reason> {
        let (to, entry) = (&self.participants[number], &self.definition.participants[number]);
        let is_first = matches!(op.step, Step::Forward | Step::Quote);
        let json = match (self.name().is_some(), is_first) {
            (false, true) => self.application.body(&to.name, facts)?,
            (false, false) => Body::bare(facts.id).json,
            (true, _) => {
                let before = graph::numbers(self.after[number]).map(|earlier| &self.participants[earlier].name);
                let outputs: Option<BTreeMap<_, _>> =
                    is_first.then(|| before.map(|name| (name, facts.outputs.get(name))).collect());
                json::text(&OwnBody { tx_id: facts.id, input: facts.input, outputs })
            }
        };
        let mut call = Call::new(op, Body { tx_id: facts.id, json });
        call.branch = (!to.is_member).then(|| to.name.clone());
        if !to.is_member && !entry.batch {
            let values =
                |placeholder: &Placeholder| self.value(placeholder, facts, &to.name, op.word().unwrap_or_default());
            let missing = |unfit: Unfit| Reason {
                participant: call.branch.clone(),
                ..Reason::new(Reason::MISSING_OUTPUT, unfit.to_string())
            };
            let mut request = entry.request(op, &call.body.json, &values).map_err(missing)?;
            entry.address(&mut request, facts.id.hyphenated().encode_lower(&mut Uuid::encode_buffer()));
            call.request = Some(Box::new(request));
        }
        Ok(call)
    }

    /// A placeholder's value in the step `word` of `receiver`.
    pub fn value(
        &self,
        Placeholder(words): &Placeholder,
        facts: &Facts,
        receiver: &str,
        word: &str,
    ) -> Option<Box<RawValue>> {
        let (first, path) = words.split_first()?;
        match first.as_str() {
            "tx_id" => Some(json::raw(&facts.id)),
            "call_id" => Some(json::raw(&call_id(facts.id, receiver, word))),
            "callback_url" => Some(json::raw(&join(&self.public_url, &["callbacks", &facts.id.to_string()]))),
            "input" if self.name().is_some() => pick(facts.input, path).map(ToOwned::to_owned),
            "input" => pick(&self.application.input(facts.scope, facts.input), path).map(ToOwned::to_owned),
            _ => pick(facts.outputs.get(&path.first()?.parse::<Name>().ok()?)?, &path[1..]).map(ToOwned::to_owned),
        }
    }

    /// Fails if the input lacks what some call in `mode` would need.
    pub fn check_input(&self, mode: Mode, facts: &Facts) -> Result<(), Problem> {
        let values =
            |it: &Placeholder| if it.0[0] == "input" { self.value(it, facts, "", "") } else { Some(json::raw(&"x")) };
        let templated = self.definition.participants.iter().zip(&self.participants).filter(|(_, it)| it.uses_input);
        let calls = templated.flat_map(|(entry, _)| Op::all_of(mode).map(move |op| (entry, op)));
        let calls = calls.filter(|(entry, op)| op.step != Step::Status || entry.urls.contains_key("status"));
        let calls = calls.map(|(entry, op)| (entry.name.as_str(), entry.request(op, "", &values)));
        let notices = self.definition.notify.iter().map(|notify| {
            (
                &*notify.name,
                notify.url.request(
                    &notify.headers,
                    notify.body.as_ref().map_or(Content::Fixed(""), Content::Json),
                    &values,
                ),
            )
        });
        match calls.chain(notices).find_map(|(name, request)| Some((name, request.err()?))) {
            Some((name, unfit)) => Err(Code::MissingInput.because(format!("for {name}, {unfit}"))),
            None => Ok(()),
        }
    }
}

impl Entry {
    pub fn request(&self, op: Op, own_body: &str, values: Values) -> Result<Request, Unfit> {
        let (body, form) = match op.step {
            Step::Forward => (&self.body, &self.form),
            Step::Commit | Step::Undo => (&self.second_phase_body, &self.second_phase_form),
            _ => (&None, &None),
        };
        let content =
            body.as_ref().map(Content::Json).or(form.as_ref().map(Content::Form)).unwrap_or(Content::Fixed(own_body));
        let word = op.word().unwrap_or_default();
        match (self.urls.get(word), &self.url) {
            (Some(route), _) => route.request(&self.headers, content, values),
            (None, Some(base)) => {
                Route::post(join(base, &[op.mode.as_str(), word])).request(&self.headers, content, values)
            }
            (None, None) => Err(Unfit(Placeholder(vec!["urls".into(), word.into()]), "is not in the flow")),
        }
    }

    /// Adds the headers that say which branch of which transaction a call is for.
    pub fn address(&self, request: &mut Request, tx_id: &str) {
        for (name, value) in [(Call::TX_ID, tx_id), (Call::BRANCH, &self.name)] {
            request.headers.extend(HeaderValue::from_str(value).map(|value| (name, value)));
        }
    }
}
