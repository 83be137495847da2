//! Someone's endpoints: calling them, reading their probe, and writing both as `curl` commands.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use anyhow::{Context, ensure};
use reqwest::{Client, Method, StatusCode};
use serde_json::Value;
use tokio::time::{sleep, timeout};
use txshop_coordinator::Http;
use txshop_protocol::{Answer, Code, Output, Step, request::Request};
use txshop_runtime::{
    backoff,
    peer::{MAX_PAGE_BYTES, Peer, Secret},
};

use super::{
    config,
    effect::{Reading, flatten, is_within, label},
    ids::Id,
    model::Said,
    play::Fault,
    subject::{Kind, Subject},
};
use crate::http::{client_for, read_prefix};

/// How long a call is repeated for, unless its `call_timeout` is longer.
const PATIENCE: Duration = Duration::from_secs(5);
const PROBE_ATTEMPTS: usize = 6;

pub struct Endpoint {
    pub subject: Subject,
    pub patience: Cell<Duration>,
    /// The longest that it has taken to give a right answer.
    pub slowest: Cell<Duration>,
    pub calls: Cell<u64>,
    http: Http,
    prober: Client,
    token: Option<String>,
    /// Every path that the probe has answered with.
    seen: RefCell<BTreeSet<String>>,
}

pub struct Reply {
    pub said: Said,
    pub text: String,
    pub output: Output,
    pub retry_after: Option<Duration>,
    pub status: Option<u16>,
}

impl Reply {
    pub fn none(text: String) -> Self {
        Self { said: Said::Unknown, text, output: None, retry_after: None, status: None }
    }
}

impl Endpoint {
    pub fn new(subject: Subject) -> anyhow::Result<Self> {
        let (entry, token) = (&subject.entry, config::token(&subject.entry)?);
        let patience = entry.call_timeout.map_or(PATIENCE, |span| span.0.max(PATIENCE));
        let peer = Peer::new(txshop_protocol::Name::fixed("it"), entry.origins(), token.clone().map(Secret))?;
        Ok(Self {
            http: Http::new(peer, entry.rules(), patience),
            prober: client_for(std::slice::from_ref(&subject.probe.url.origin)).timeout(2 * PATIENCE).build()?,
            token,
            patience: patience.into(),
            slowest: Cell::default(),
            calls: Cell::default(),
            seen: RefCell::default(),
            subject,
        })
    }

    /// The request is sent and its answer is read by the coordinator's own code.
    pub async fn call(&self, request: Request) -> Reply {
        self.calls.update(|calls| calls + 1);
        let (answer, status, body) = match timeout(self.patience.get(), self.http.ask(&request)).await {
            Ok(Ok(asked)) => asked,
            Ok(Err(problem)) => return Reply::none(problem.detail.trim_prefix("it ").to_owned()),
            Err(_) => return Reply::none("did not answer".into()),
        };
        let shown: String = body.chars().filter(|c| !c.is_control()).take(200).collect();
        let reply =
            Reply { status: Some(status), ..Reply::none(format!("answered {status} {shown}").trim_end().into()) };
        match answer {
            Answer::Yes(_, output) => Reply { said: Said::Yes, output, ..reply },
            // A broker delivers again whatever is not acknowledged.
            Answer::No(_) if self.subject.kind == Kind::Consumer => reply,
            Answer::No(_) => Reply { said: Said::No, ..reply },
            Answer::Unknown(problem) => {
                let (is_pending, advice) = (problem.code == Code::Pending, problem.advice.unwrap_or_default());
                Reply {
                    said: if is_pending { Said::Pending } else { Said::Unknown },
                    output: advice.output.and_then(|json| serde_json::from_str(&json).ok()),
                    retry_after: advice.retry_after,
                    ..reply
                }
            }
        }
    }

    /// What the probe shows to the transaction `asker`, which is one of `ids`.
    pub async fn read(&self, asker: &Id, ids: &[Id]) -> anyhow::Result<Reading> {
        let (mut failures, mut fields) = (0, Reading::new());
        let json = loop {
            match self.fetch(asker).await {
                Err(_) if failures + 1 < PROBE_ATTEMPTS => failures += 1,
                fetched => break fetched?,
            }
            sleep(backoff::after(failures)).await;
        };
        json.into_iter().for_each(|json| flatten(String::new(), json, &mut fields));
        let labelled = |text: String| {
            ids.iter().enumerate().fold(text, |text, (n, id)| {
                if text.contains(&id.text) { text.replace(&id.text, &label(n)) } else { text }
            })
        };
        let (probe, mut reading) = (&self.subject.probe, Reading::new());
        for (path, value) in fields {
            // A field names the asker's id as TX_ID.
            let pointer = path.replace(&asker.text, "TX_ID");
            if probe.fields.is_empty() || probe.fields.iter().chain(&probe.held).any(|field| is_within(&pointer, field))
            {
                let value = match value {
                    Value::String(text) => labelled(text).into(),
                    Value::Number(number) if ids.iter().any(|id| id.text == number.to_string()) => {
                        labelled(number.to_string()).into()
                    }
                    other => other,
                };
                self.seen.borrow_mut().insert(pointer);
                reading.insert(labelled(path), value);
            }
        }
        Ok(reading)
    }

    /// A 404 is the state in which nothing exists yet.
    async fn fetch(&self, id: &Id) -> anyhow::Result<Option<Value>> {
        let Request { url, headers, .. } = self.subject.probe_request(id)?;
        let token = self.token.iter().filter(|_| self.subject.trusts_probe());
        let request = token.fold(self.prober.get(url).headers(headers), |request, token| request.bearer_auth(token));
        let response = request.send().await.map_err(|error| {
            anyhow::anyhow!("the probe did not answer: {}", anyhow::Error::from(error).root_cause())
        })?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        ensure!(response.status().is_success(), "the probe answered {}", response.status());
        let body = read_prefix(response, MAX_PAGE_BYTES).await?;
        let body = String::from_utf8_lossy(&body).into_owned();
        let body = self
            .token
            .iter()
            .filter(|token| !token.is_empty())
            .fold(body, |body, token| body.replace(token, "[hidden]"));
        serde_json::from_str(&body).context("the probe's answer is not JSON of up to 16 MiB").map(Some)
    }

    pub fn unseen_field(&self) -> Option<&String> {
        let (probe, seen) = (&self.subject.probe, self.seen.borrow());
        probe.fields.iter().chain(&probe.held).find(|field| !seen.iter().any(|path| is_within(path, field)))
    }

    /// A shell script that plays `history`. It has ids of its own, so that it can be pasted as it is.
    pub fn script(
        &self,
        Fault { history, resumed_at, .. }: &Fault,
        probes_each_id: bool,
    ) -> anyhow::Result<Vec<String>> {
        let (subject, ids) = (&self.subject, history.fresh_ids(&self.subject.ids));
        let askers = ids.iter().take(if probes_each_id { ids.len() } else { 1 });
        let probes = askers.map(|id| Ok(self.curl(subject.probe_request(id)?, subject.trusts_probe())));
        let probes = probes.collect::<anyhow::Result<Vec<_>>>()?;
        let mut lines = probes.clone();
        let pause = |at: usize| {
            (*resumed_at == Some(at)).then(|| "sleep 5 # It may also take many other transactions here.".into())
        };
        for (number, group) in history.groups.iter().enumerate() {
            lines.extend(pause(number));
            for call in &group.calls {
                let request = subject.request(call.step, &ids[call.id], call.size, None)?;
                lines.push(self.curl(request, true) + if group.is_race() { " &" } else { "" });
            }
            lines.extend(
                group
                    .is_race()
                    .then(|| "wait # A race does not go wrong every time, so try it with other ids too.".into()),
            );
        }
        lines.extend(pause(history.groups.len()));
        lines.extend(subject.probe.settle.map(|span| format!("sleep {}", span.0.as_secs_f64())));
        Ok([lines, probes].concat())
    }

    fn curl(&self, Request { method, url, headers, body }: Request, has_token: bool) -> String {
        let mut words = vec!["curl".to_owned(), "-sSw".into(), r" %{http_code}\n".into(), url.to_string()];
        words.extend(url.query().is_some_and(|query| query.contains(['[', '{'])).then(|| "--globoff".into()));
        if method != Method::GET && method != Method::POST {
            words.extend(["-X".into(), method.to_string()]);
        }
        for (name, value) in &headers {
            words.extend(["-H".into(), format!("{name}: {}", String::from_utf8_lossy(value.as_bytes()))]);
        }
        if method != Method::GET {
            words.extend(["--data-raw".into(), body]);
        }
        let token = self.subject.entry.token_env.iter().filter(|_| has_token);
        let token: String = token.map(|name| format!(r#" -H "Authorization: Bearer ${name}""#)).collect();
        shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default() + &token
    }

    /// For people: such as `try ‹1› of 100`.
    pub fn describe(&self, step: Step, id: usize, amount: Option<u64>) -> String {
        let amount = amount.filter(|_| self.subject.carries_amount(step));
        format!(
            "{} {}{}",
            self.subject.kind.word(step),
            label(id),
            amount.map(|it| format!(" of {it}")).unwrap_or_default()
        )
    }
}
