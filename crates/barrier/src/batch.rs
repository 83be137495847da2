//! One batch of calls as one local transaction: read the records, rule, apply, write the records back.

use std::{
    sync::atomic::{AtomicU8, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use sqlx::PgConnection;
use txshop_protocol::{
    Answer, Code, Mode, No, Outcome, Problem, Step,
    barrier::{Record, Ruling, State, rule},
    json,
};
use txshop_runtime::{db::column, recent::Recent};
use uuid::Uuid;

use crate::{Applied, BatchService, BatchTx, Wait, Work, Writes, records::Records, task::Task, xa};

/// A record changes at most twice, so only a storm of races on many records gets this far.
const MAX_ATTEMPTS: usize = 6;
/// Repeats come in bursts, so after one this many batches read their records first.
const BATCHES_THAT_READ_FIRST: u8 = 32;
/// A Saga has no second phase until something goes wrong. After one, the records of this many batches are remembered.
const BATCHES_THAT_ARE_REMEMBERED: u8 = 8;
/// Rows that one batch has found locked or changed are being shared, so the next batches lock theirs.
const TIME_OF_LOCKING: Duration = Duration::from_secs(3);
/// Enough for the first phases of some thousand transactions.
const RECENT_RECORDS_BYTES: usize = 1 << 20;

/// The barrier's ruling on each call of a batch.
pub struct Admission<'a, P> {
    records: Records,
    /// With the recorded payload, for a second phase.
    rulings: Vec<(&'a Task<P>, Ruling, Option<P>)>,
}

pub struct Ending {
    pub applied: Applied,
    was_admitted: bool,
    has_changed: bool,
}

impl<'a, P: Serialize + DeserializeOwned> Admission<'a, P> {
    pub fn new(tasks: &[&'a Task<P>], records: Records) -> Self {
        let rulings = column(tasks, |&task| {
            let entry = records.get(&task.key);
            let ruling = rule(entry.map(|entry| &entry.record), task.call.op, task.fingerprint);
            let recorded = entry.filter(|_| matches!(ruling, Ruling::Advance(..)));
            match recorded.map(|entry| serde_json::from_str(entry.payload.as_deref().unwrap_or_default())).transpose() {
                Ok(payload) => (task, ruling, payload),
                Err(error) => {
                    let unreadable = Code::Internal.because(format!("the recorded payload is unreadable: {error}"));
                    (task, Ruling::Reply(unreadable.into()), None)
                }
            }
        });
        Self { records, rulings }
    }

    pub fn work(&self) -> Vec<Work<'_, P>> {
        let admitted = self.rulings.iter().filter_map(|(task, ruling, recorded)| {
            let (effect, payload) = match ruling {
                Ruling::Attempt(_, effect) => (Some(*effect), &task.payload),
                Ruling::Advance(_, effect) => (*effect, recorded),
                Ruling::Quote => (None, &task.payload),
                Ruling::Fence | Ruling::Reply(_) => return None,
            };
            Some(Work { call: &task.call, effect, payload: payload.as_ref()? })
        });
        admitted.collect()
    }

    /// `results` are those of [`Self::work`]. The endings hold once `writes` have been committed.
    pub fn record(&mut self, writes: &mut Writes, results: Vec<Applied>) -> Result<Vec<Ending>, Problem> {
        let (mut results, mut endings) = (results.into_iter(), Vec::with_capacity(self.rulings.len()));
        self.records.reserve(self.rulings.len());
        for (task, ruling, _) in self.rulings.drain(..) {
            let mut applied = match &ruling {
                Ruling::Reply(answer) => Applied::Answered(answer.clone()),
                Ruling::Fence => Applied::Answered(Outcome::EmptyCancel.into()),
                _ => {
                    results.next().ok_or_else(|| Code::Internal.because("the service left a call without a result"))?
                }
            };
            let old = self.records.get(&task.key).map(|entry| &entry.record);
            let new =
                if let Applied::Answered(answer) = &applied { next_record(task, &ruling, old, answer) } else { None };
            if let (Ruling::Advance(..), Applied::Answered(Answer::Yes(_, output))) = (&ruling, &mut applied) {
                // A repeat could not be given the same one.
                *output = None;
            }
            endings.push(Ending {
                applied,
                was_admitted: !matches!(ruling, Ruling::Reply(_)),
                has_changed: new.is_some(),
            });
            if let Some(record) = new {
                self.records.put(task.key.clone(), record, task.payload.as_ref().map(json::text));
            }
        }
        self.records.write(writes);
        Ok(endings)
    }
}

fn next_record<P>(task: &Task<P>, ruling: &Ruling, old: Option<&Record>, answer: &Answer) -> Option<Record> {
    let (new, times) =
        (|state| Record::new(task.call.op.mode, state, task.fingerprint), old.map_or(0, |old| old.times));
    match (ruling, answer) {
        (Ruling::Fence, _) => Some(new(State::Cancelled)),
        (Ruling::Attempt(state, _), Answer::Yes(_, output)) => {
            Some(Record { output: output.clone(), times: times.saturating_add(1), ..new(*state) })
        }
        (Ruling::Attempt(..), Answer::No(No::Refused(reason))) if times == 0 => {
            Some(Record { refusal: Some(reason.clone()), ..new(State::Refused) })
        }
        (Ruling::Advance(state, _), Answer::Yes(..)) => Some(Record { state: *state, ..old?.clone() }),
        _ => None,
    }
}

/// What shares a local transaction.
pub enum Unit<'a, P> {
    /// No two of them have the same key, and none is XA's.
    Batch(&'a [&'a Task<P>]),
    /// A prepared transaction is never shared.
    Prepare(&'a Task<P>, xa::Preparing<'a>),
}

pub struct Barrier<S> {
    pub service: S,
    read_first: AtomicU8,
    lock_until: Mutex<Instant>,
    /// What the latest batches have written. A second phase that finds its record here need not read it.
    recent: Recent<Records>,
    to_remember: AtomicU8,
}

impl<S: BatchService> Barrier<S> {
    pub fn new(service: S) -> Self {
        Self {
            service,
            read_first: 0.into(),
            lock_until: Mutex::new(Instant::now()),
            recent: Recent::new(RECENT_RECORDS_BYTES),
            to_remember: 0.into(),
        }
    }

    /// Runs it again whenever it loses a race for a record, or for a row that it had not locked.
    pub async fn transact(
        &self,
        connection: &mut PgConnection,
        unit: &Unit<'_, S::Payload>,
        wait: &Wait,
    ) -> Result<Vec<Applied>, Problem> {
        let mut errors = 0;
        for _ in 0..MAX_ATTEMPTS {
            let met_a_repeat = count_down(&self.read_first);
            let reads_all = met_a_repeat || !S::EXPECTS_NEW_CALLS;
            let is_main = matches!((unit, wait), (Unit::Batch(_), Wait::Never));
            let may_be_optimistic = is_main && !met_a_repeat && Instant::now() >= *self.lock_until.lock();
            let mut tx = BatchTx::new(connection, may_be_optimistic);
            match self.attempt(&mut tx, unit, wait, reads_all).await {
                Err(problem) if problem.code == Code::Busy && may_be_optimistic => {
                    *self.lock_until.lock() = Instant::now() + TIME_OF_LOCKING;
                    tx.was_optimistic.ok_or(problem)?;
                }
                // A repeat that was taken for new, or that has lost a race, may break any of the service's constraints.
                Err(problem)
                    if problem.code == Code::AlreadyExists || (problem.code == Code::Internal && errors < 2) =>
                {
                    errors += usize::from(problem.code == Code::Internal);
                    self.read_first.store(BATCHES_THAT_READ_FIRST, Relaxed);
                }
                result => return result,
            }
        }
        Err(Code::Busy.because("other calls keep changing this record"))
    }

    async fn attempt(
        &self,
        tx: &mut BatchTx<'_>,
        unit: &Unit<'_, S::Payload>,
        wait: &Wait,
        reads_all: bool,
    ) -> Result<Vec<Applied>, Problem> {
        let tasks = match unit {
            Unit::Batch(tasks) => *tasks,
            Unit::Prepare(task, _) => std::slice::from_ref(task),
        };
        let mut admission = Admission::new(tasks, self.records(tx.as_it_is()?, tasks, reads_all).await?);
        let applied = |endings: Vec<Ending>| endings.into_iter().map(|ending| ending.applied).collect();
        if admission.rulings.iter().all(|(_, ruling, _)| matches!(ruling, Ruling::Reply(_))) {
            return admission.record(tx.writes(), Vec::new()).map(applied);
        }

        if let Unit::Prepare(..) = unit {
            tx.begin().await?;
        }
        let results = self.service.apply(tx, &admission.work(), wait).await?;
        let mut endings = admission.record(tx.writes(), results)?;
        // A call that writes no record is not held against the table. If it is a repeat, its result is void.
        let is_unchecked = |ending: &Ending| ending.was_admitted && !ending.has_changed;
        let unchecked = tasks.iter().zip(&endings).filter(|(_, ending)| is_unchecked(ending));
        let known = Records::read(tx.as_it_is()?, &unchecked.map(|(task, _)| task.key.0).collect::<Vec<_>>()).await?;
        let mut changes = Vec::with_capacity(tasks.len());
        for (task, ending) in tasks.iter().zip(&mut endings) {
            if let Some(entry) = known.get(&task.key).filter(|_| is_unchecked(ending))
                && let Ruling::Reply(answer) = rule(Some(&entry.record), task.call.op, task.fingerprint)
            {
                ending.applied = Applied::Answered(answer);
            }
            if let Ending { applied: Applied::Answered(answer), has_changed: true, .. } = ending {
                changes.push((&task.call, &*answer));
            }
        }
        if matches!(unit, Unit::Prepare(_, preparing) if preparing.may_be_a_repeat) {
            tx.writes().wait_for_no_lock();
        }
        let pending = self.service.before_commit(tx, &changes).await?;
        // A refusal is committed, never prepared.
        if let (Unit::Prepare(task, preparing), [(_, Answer::Yes(_, output))]) = (unit, &changes[..]) {
            preparing.prepare(tx.connection().await?, task, output).await?;
            tx.abandon();
        } else {
            tx.commit().await?;
            self.service.after_commit(pending);
            self.remember(tasks, admission.records);
        }
        Ok(applied(endings))
    }

    fn remember(&self, tasks: &[&Task<S::Payload>], records: Records) {
        if tasks.iter().any(|task| (task.call.op.mode, task.call.op.step) != (Mode::Saga, Step::Forward)) {
            self.to_remember.store(BATCHES_THAT_ARE_REMEMBERED, Relaxed);
        }
        if S::EXPECTS_NEW_CALLS
            && count_down(&self.to_remember)
            && let Some(bytes) = records.bytes_if_new()
        {
            self.recent.keep(records, bytes);
        }
    }

    /// Unless it `reads_all`, it guesses where a write will check the guess: that a first phase has no record, and that
    /// the record of a second phase is as it was written here.
    async fn records(
        &self,
        connection: &mut PgConnection,
        tasks: &[&Task<S::Payload>],
        reads_all: bool,
    ) -> Result<Records, Problem> {
        let (mut recalled, mut to_read) = (Vec::new(), Vec::<Uuid>::new());
        for Task { key, call, .. } in tasks.iter().filter(|task| reads_all || task.call.op.step != Step::Forward) {
            let advances = |record: &Record| matches!(rule(Some(record), call.op, None), Ruling::Advance(..));
            match (!reads_all).then(|| self.recent.find(|records| records.take_new(key, advances))).flatten() {
                Some(entry) => recalled.push((key.clone(), entry)),
                None => to_read.push(key.0),
            }
        }
        let mut records = Records::read(connection, &to_read).await?;
        records.extend(recalled);
        Ok(records)
    }
}

/// Says whether any were left.
fn count_down(batches: &AtomicU8) -> bool {
    batches.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
}
