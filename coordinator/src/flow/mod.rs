//! Who takes part in a transaction, and how each is called.

mod calls;
mod check;
pub mod file;
pub mod graph;
mod http;
mod registry;

use std::{fmt::Write, path::PathBuf, sync::Arc};

use txshop_protocol::{Code, Mode, Name, Problem, fault::Faults, fingerprint};
use txshop_runtime::link::Endpoint;
use url::Url;

use self::graph::Set;
pub use self::{
    calls::{OwnBody, call_id},
    file::{Definition, Entry, Span},
    http::Http,
    registry::Flows,
};
use crate::{
    application::Application,
    meters::{self, Settled},
};

pub struct Participant {
    pub name: Name,
    pub endpoint: Arc<dyn Endpoint>,
    /// One of our own roles. It records its refusals, says what it has recorded, and runs every mode.
    pub is_member: bool,
    /// Without one it is a third party, which cannot be told to undo what it may not have done.
    pub has_barrier: bool,
    /// After a pending answer, this route is asked instead of repeating the call.
    pub has_status_route: bool,
    uses_input: bool,
}

pub struct Flow {
    pub id: i64,
    pub application: &'static dyn Application,
    pub definition: Definition,
    pub participants: Vec<Participant>,
    pub modes: Vec<Mode>,
    pub default_mode: Mode,
    /// For each participant, those that must have said yes first.
    pub after: Vec<Set>,
    /// The same in mode `tcc`.
    pub tries_after: Vec<Set>,
    /// The same in mode `xa`. No database can see a deadlock that spans two, so all transactions lock in one sequence.
    pub prepares_after: Vec<Set>,
    /// The participants' numbers, as a chain of messages passes through them.
    pub chain: Vec<usize>,
    /// One for each `[[notify]]`.
    pub listeners: Vec<Http>,
    pub settled: Settled,
    public_url: Url,
}

impl Flow {
    /// `definition` has been checked.
    pub fn new(
        definition: Definition,
        application: &'static dyn Application,
        public_url: Url,
        connect: impl Fn(&Name, &Entry) -> anyhow::Result<Arc<dyn Endpoint>>,
    ) -> anyhow::Result<Self> {
        let (mut participants, after) = (Vec::new(), check::after(&definition));
        let mut tries_after = after.clone();
        for (number, entry) in definition.participants.iter().enumerate() {
            let name: Name = entry.name.parse().map_err(anyhow::Error::msg)?;
            let uses = |word: &str| check::placeholders(entry).iter().any(|(_, placeholder)| placeholder.0[0] == word);
            if definition.name.is_none() && entry.after.is_none() && !uses("outputs") {
                // The application's calls need only the first output, and a try commits to nothing.
                tries_after[number] &= 1;
            }
            meters::retries(&name).increment(0);
            participants.push(Participant {
                endpoint: connect(&name, entry)?,
                is_member: entry.is_member(),
                has_barrier: entry.has_barrier(),
                has_status_route: entry.urls.contains_key("status"),
                uses_input: uses("input"),
                name,
            });
        }
        let may_block =
            |number: &usize| !participants[*number].is_member || application.shares_rows(&participants[*number].name);
        let blocking: Set = (0..participants.len()).filter(may_block).map(|number| 1 << number).sum();
        let in_turn = graph::one_at_a_time(&after).into_iter().zip(&tries_after);
        let prepares_after = in_turn.map(|(earlier, needed)| earlier & blocking | needed).collect();
        let position = |name| participants.iter().position(|participant| participant.name == name);
        Ok(Self {
            id: fingerprint(&definition),
            chain: application.chain().into_iter().filter_map(position).collect(),
            settled: Settled::new(application.noun(), definition.name.as_deref()),
            modes: definition.modes(),
            default_mode: definition.default_mode(),
            listeners: Vec::new(),
            application,
            definition,
            participants,
            after,
            tries_after,
            prepares_after,
            public_url,
        })
    }

    /// `None` for the application's own flow.
    pub fn name(&self) -> Option<&Name> {
        self.definition.name.as_ref()
    }

    pub fn has_templates(&self) -> bool {
        !self.listeners.is_empty() || self.participants.iter().any(|participant| participant.uses_input)
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.participants.iter().position(|participant| *participant.name == *name)
    }

    pub fn check_mode(&self, mode: Mode) -> Result<(), Problem> {
        self.modes.contains(&mode).ok_or_else(|| {
            let unable = self.definition.participants.iter().find(|entry| !entry.modes().contains(&mode));
            let (name, modes) =
                (unable.map_or("", |entry| &entry.name), list(self.modes.iter().map(|mode| mode.as_str())));
            Code::UnsupportedMode.because(format!("{name} cannot take part in mode {mode}; this flow runs {modes}"))
        })
    }

    pub fn parse_faults(&self, header: &str, mode: Mode) -> Result<Faults, Problem> {
        let numbers = if mode.uses_messages() { self.chain.clone() } else { (0..self.participants.len()).collect() };
        let names: Vec<&Name> = numbers.into_iter().map(|number| &self.participants[number].name).collect();
        let faults = Faults::parse(header, mode, &names)?;
        match self.participants.iter().find(|it| !it.is_member && faults.injects_into(&it.name)) {
            Some(it) => Err(Code::InvalidFault.because(format!("{} cannot be made to decline or crash", it.name))),
            None => Ok(faults),
        }
    }
}

fn list<'a>(words: impl Iterator<Item = &'a str>) -> String {
    words.collect::<Vec<_>>().join(", ")
}

/// Checks the flows in these files or directories, and describes their steps. It calls nothing.
pub fn describe_flows(application: &dyn Application, paths: &[PathBuf]) -> anyhow::Result<String> {
    let mut text = String::new();
    for flow in Definition::read_all(paths, &application.members())? {
        let (name, after) = (flow.name.as_deref().unwrap_or(application.noun()), check::after(&flow));
        writeln!(
            text,
            "{name} runs as {}, by default as {}",
            list(flow.modes().into_iter().map(Mode::as_str)),
            flow.default_mode()
        )?;
        for (entry, before) in flow.participants.iter().zip(&after) {
            let direct = before & !graph::numbers(*before).fold(0, |set, earlier| set | after[earlier]);
            let names = list(graph::numbers(direct).map(|earlier| flow.participants[earlier].name.as_str()));
            let when = if names.is_empty() { "at once".into() } else { format!("after {names}") };
            writeln!(
                text,
                "  {}, {when}{}",
                entry.name,
                if entry.has_barrier() { "" } else { ", as a third party with no barrier" }
            )?;
            entry.url.iter().try_for_each(|url| writeln!(text, "    our routes under {url}"))?;
            entry
                .urls
                .iter()
                .try_for_each(|(word, route)| writeln!(text, "    {word}: {}", String::from(route.clone())))?;
        }
        for notify in &flow.notify {
            let endings =
                notify.on.as_ref().map_or("committed, aborted".into(), |on| list(on.iter().map(<&str>::from)));
            writeln!(text, "  {} is told of: {endings}\n    {}", notify.name, String::from(notify.url.clone()))?;
        }
    }
    Ok(text)
}
