//! A batch's barrier records. They are read without locks, since a lock cannot cover a row that is not
//! there. Instead every write checks what it replaces: racing first calls meet on the primary key, and
//! later ones on the old state.

use std::str::FromStr;

use foldhash::HashMap;
use serde_json::value::RawValue;
use sqlx::{AssertSqlSafe, PgConnection, Row, postgres::PgRow};
use txshop_protocol::{
    Code, Name, Problem, Reason,
    barrier::{Record, State},
};
use txshop_runtime::db::{Writes, column, sparse_column};
use uuid::Uuid;

const SELECT: &str = "
    SELECT tx_id, branch, mode, state, fingerprint, times, output, refusal_code, refusal_detail, payload
    FROM txshop_barrier WHERE tx_id = ANY($1)";

const INSERT: &str = "
    INSERT INTO txshop_barrier (tx_id, fingerprint, output, payload, branch, mode, state, times, refusal_code, refusal_detail)
    SELECT unnest($1::uuid[]), unnest($2::int8[]), unnest($3::text[]), unnest($4::text[]), ";
const EACH_ITS_OWN: &str = "
    unnest($5::text[]), unnest($6::text[]), unnest($7::text[]), unnest($8::int4[]), unnest($9::text[]), unnest($10::text[])";
/// Most batches are of one kind of call, and Postgres pays for every array.
const ALL_ALIKE: &str = "$5, $6, $7, $8, NULL, NULL";

const UPDATE: &str = "
    UPDATE txshop_barrier AS old SET state = new.state, times = new.times
    FROM (SELECT unnest($1::uuid[]), unnest($2::text[]), unnest($3::text[]), unnest($4::int4[]),
                 unnest($5::text[]), unnest($6::int4[]), unnest($7::int8[]))
        AS new (tx_id, branch, state, times, old_state, old_times, fingerprint)
    WHERE old.tx_id = ANY($1) AND old.tx_id = new.tx_id
      AND (old.branch, old.state, old.times) = (new.branch, new.old_state, new.old_times)
      AND old.fingerprint IS NOT DISTINCT FROM new.fingerprint";

/// A transaction and a branch.
pub type Key = (Uuid, Name);

#[derive(Default)]
pub struct Records(HashMap<Key, Entry>);

pub struct Entry {
    pub record: Record,
    /// As JSON.
    pub payload: Option<String>,
    /// The state and `times` in the table. `None` for a new record.
    stored: Option<(State, i32)>,
}

impl Records {
    pub async fn read(connection: &mut PgConnection, tx_ids: &[Uuid]) -> Result<Self, Problem> {
        if tx_ids.is_empty() {
            return Ok(Self::default());
        }
        let rows = sqlx::query(SELECT).bind(tx_ids).fetch_all(connection).await?;
        Ok(Self(rows.iter().map(parse).collect::<Result<_, _>>()?))
    }

    pub fn get(&self, key: &Key) -> Option<&Entry> {
        self.0.get(key)
    }

    /// Takes out a record that was new, and has been committed since.
    pub fn take_new(&mut self, key: &Key, is_wanted: impl Fn(&Record) -> bool) -> Option<Entry> {
        self.0.get(key).filter(|entry| entry.stored.is_none() && is_wanted(&entry.record))?;
        self.0.remove(key).map(|entry| Entry { stored: Some((entry.record.state, entry.record.times)), ..entry })
    }

    pub fn extend(&mut self, entries: impl IntoIterator<Item = (Key, Entry)>) {
        self.0.extend(entries);
    }

    /// About how much memory they take, if any of them is new.
    pub fn bytes_if_new(&self) -> Option<usize> {
        let texts = |entry: &Entry| {
            entry.payload.as_ref().map_or(0, String::capacity)
                + entry.record.output.as_ref().map_or(0, |it| it.get().len())
        };
        let bytes = || self.0.capacity() * size_of::<(Key, Entry)>() + self.0.values().map(texts).sum::<usize>();
        self.0.values().any(|entry| entry.stored.is_none()).then(bytes)
    }

    pub fn reserve(&mut self, more: usize) {
        self.0.reserve(more);
    }

    /// Only a new record takes `payload`.
    pub fn put(&mut self, key: Key, record: Record, payload: Option<String>) {
        let stored = self.0.get(&key).and_then(|entry| entry.stored);
        self.0.insert(key, Entry { record, payload, stored });
    }

    /// `writes` fail with [`Code::AlreadyExists`] if someone else wrote one of the records first.
    pub fn write(&self, writes: &mut Writes) {
        let (mut new, mut changed) = (Vec::new(), Vec::new());
        for (key, Entry { record, payload, stored }) in &self.0 {
            match *stored {
                None => new.push((key, record, payload)),
                Some(old) if old != (record.state, record.times) => changed.push((key, record, old)),
                Some(_) => {}
            }
        }
        // Sorted, so that two batches cannot deadlock.
        new.sort_unstable_by_key(|(key, ..)| *key);
        changed.sort_unstable_by_key(|(key, ..)| *key);
        insert(writes, &new);
        if !changed.is_empty() {
            writes
                .push(UPDATE)
                .bind(column(&changed, |(key, ..)| key.0))
                .bind(column(&changed, |(key, ..)| &key.1))
                .bind(column(&changed, |(_, record, _)| <&str>::from(record.state)))
                .bind(column(&changed, |(_, record, _)| record.times))
                .bind(column(&changed, |(.., (state, _))| <&str>::from(state)))
                .bind(column(&changed, |(.., (_, times))| times))
                .bind(column(&changed, |(_, record, _)| record.fingerprint))
                .must_change(changed.len(), Code::AlreadyExists);
        }
    }
}

fn insert(writes: &mut Writes, new: &[(&Key, &Record, &Option<String>)]) {
    let kinds = column(new, |((_, branch), record, _)| {
        (branch, record.mode.as_str(), <&str>::from(record.state), record.times)
    });
    let Some(&(branch, mode, state, times)) = kinds.first() else { return };
    let refusals = sparse_column(new, |(_, record, _)| record.refusal.as_ref());
    let are_alike = refusals.is_empty() && kinds.iter().all(|kind| *kind == kinds[0]);
    writes
        .push(AssertSqlSafe([INSERT, if are_alike { ALL_ALIKE } else { EACH_ITS_OWN }].concat()))
        .bind(column(new, |(key, ..)| key.0))
        .bind(column(new, |(_, record, _)| record.fingerprint))
        .bind(sparse_column(new, |(_, record, _)| record.output.as_ref().map(|output| output.get())))
        .bind(column(new, |(.., payload)| payload.as_deref()));
    if are_alike {
        writes.bind(branch).bind(mode).bind(state).bind(times);
        return;
    }
    writes
        .bind(column(&kinds, |(branch, ..)| *branch))
        .bind(column(&kinds, |(_, mode, ..)| *mode))
        .bind(column(&kinds, |(.., state, _)| *state))
        .bind(column(&kinds, |(.., times)| *times))
        .bind(column(&refusals, |refusal| refusal.map(|refusal| refusal.code.as_str())))
        .bind(column(&refusals, |refusal| refusal.map(|refusal| refusal.detail.as_str())));
}

fn parse(row: &PgRow) -> sqlx::Result<(Key, Entry)> {
    let output = row.try_get::<Option<String>, _>(6)?.map(RawValue::from_string).transpose();
    let record = Record {
        mode: FromStr::from_str(row.try_get(2)?).map_err(sqlx::Error::decode)?,
        state: State::from_str(row.try_get(3)?).map_err(sqlx::Error::decode)?,
        fingerprint: row.try_get(4)?,
        times: row.try_get(5)?,
        output: output.map_err(sqlx::Error::decode)?,
        refusal: Reason::stored(row.try_get(7)?, row.try_get(8)?),
    };
    let entry = Entry { stored: Some((record.state, record.times)), payload: row.try_get(9)?, record };
    Ok(((row.try_get(0)?, row.try_get(1)?), entry))
}
