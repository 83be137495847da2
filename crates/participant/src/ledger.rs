//! A batch's barrier records. They are read without locks, since a lock cannot cover a row that is not
//! there. Instead every write checks what it replaces: racing first calls meet on the primary key, and
//! later ones on the old state.

use std::collections::BTreeMap;

use sqlx::{PgConnection, Row, postgres::PgRow};
use txshop_runtime::db::column;
use txshop_wire::{Code, Problem, json};
use uuid::Uuid;

use crate::{
    Contents,
    barrier::{Record, State},
};

const SELECT: &str = "
    SELECT tx_id, mode, state, fingerprint, times, customer, items::text, total_cents, refusal_code, refusal_detail
    FROM ledger WHERE tx_id = ANY($1)";

const INSERT: &str = "
    INSERT INTO ledger (tx_id, mode, state, fingerprint, times, customer, items, total_cents, refusal_code, refusal_detail)
    SELECT unnest($1::uuid[]), unnest($2::tx_mode[]), unnest($3::ledger_state[]), unnest($4::int8[]), unnest($5::int4[]),
           unnest($6::text[]), unnest($7::text[])::json, unnest($8::int8[]), unnest($9::text[]), unnest($10::text[])";

const UPDATE: &str = "
    UPDATE ledger SET state = change.state, times = change.times, total_cents = change.total_cents
    FROM (SELECT unnest($1::uuid[]), unnest($2::ledger_state[]), unnest($3::int4[]), unnest($4::int8[]),
                 unnest($5::ledger_state[]), unnest($6::int4[]))
        AS change (tx_id, state, times, total_cents, old_state, old_times)
    WHERE ledger.tx_id = ANY($1) AND ledger.tx_id = change.tx_id
      AND (ledger.state, ledger.times) = (change.old_state, change.old_times)";

/// In key order, so that two batches cannot deadlock on their inserts.
#[derive(Default)]
pub struct Ledger(BTreeMap<Uuid, Line>);

struct Line {
    record: Record,
    /// The state and `times` in the table. `None` for a new record.
    stored: Option<(State, i32)>,
}

impl Ledger {
    pub async fn read(connection: &mut PgConnection, tx_ids: &[Uuid]) -> Result<Self, Problem> {
        if tx_ids.is_empty() {
            return Ok(Self::default());
        }
        let rows = sqlx::query(SELECT).bind(tx_ids).fetch_all(connection).await?;
        let lines = rows.iter().map(|row| {
            let record = parse(row)?;
            Ok((row.try_get(0)?, Line { stored: Some((record.state, record.times)), record }))
        });
        lines.collect::<Result<_, _>>().map(Self)
    }

    pub fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    pub fn get(&self, tx_id: Uuid) -> Option<&Record> {
        self.0.get(&tx_id).map(|line| &line.record)
    }

    pub fn get_mut(&mut self, tx_id: Uuid) -> Option<&mut Record> {
        self.0.get_mut(&tx_id).map(|line| &mut line.record)
    }

    pub fn put(&mut self, tx_id: Uuid, record: Record) {
        let stored = self.0.get(&tx_id).and_then(|line| line.stored);
        self.0.insert(tx_id, Line { record, stored });
    }

    /// Fails with [`Code::AlreadyExists`] if someone else wrote one of the records first.
    pub async fn write(&self, connection: &mut PgConnection) -> Result<(), Problem> {
        let (mut new, mut changed) = (Vec::new(), Vec::new());
        for (&tx_id, Line { record, stored }) in &self.0 {
            match *stored {
                None => new.push((tx_id, record)),
                Some(old) if old != (record.state, record.times) => changed.push((tx_id, record, old)),
                Some(_) => {}
            }
        }
        if !new.is_empty() {
            sqlx::query(INSERT)
                .bind(column(&new, |(tx_id, _)| tx_id))
                .bind(column(&new, |(_, record)| record.mode))
                .bind(column(&new, |(_, record)| record.state))
                .bind(column(&new, |(_, record)| record.fingerprint))
                .bind(column(&new, |(_, record)| record.times))
                .bind(column(&new, |(_, record)| record.contents.customer.as_deref()))
                .bind(column(&new, |(_, record)| record.contents.items.as_ref().map(json::text)))
                .bind(column(&new, |(_, record)| record.contents.total_cents))
                .bind(column(&new, |(_, record)| record.refusal.as_ref().map(|refusal| refusal.code.as_str())))
                .bind(column(&new, |(_, record)| record.refusal.as_ref().map(|refusal| refusal.detail.as_str())))
                .execute(&mut *connection)
                .await?;
        }
        if !changed.is_empty() {
            let update = sqlx::query(UPDATE)
                .bind(column(&changed, |(tx_id, ..)| tx_id))
                .bind(column(&changed, |(_, record, _)| record.state))
                .bind(column(&changed, |(_, record, _)| record.times))
                .bind(column(&changed, |(_, record, _)| record.contents.total_cents))
                .bind(column(&changed, |(.., (state, _))| state))
                .bind(column(&changed, |(.., (_, times))| times));
            if update.execute(connection).await?.rows_affected() != changed.len() as u64 {
                return Err(Code::AlreadyExists.because("another call changed the record first"));
            }
        }
        Ok(())
    }
}

fn parse(row: &PgRow) -> Result<Record, Problem> {
    let items = row.try_get::<Option<&str>, _>(6)?.map(serde_json::from_str).transpose();
    let items = items.map_err(|error| Code::Internal.because(format!("the recorded items are unreadable: {error}")))?;
    Ok(Record {
        mode: row.try_get(1)?,
        state: row.try_get(2)?,
        fingerprint: row.try_get(3)?,
        times: row.try_get(4)?,
        contents: Contents { customer: row.try_get(5)?, items, total_cents: row.try_get(7)? },
        refusal: Problem::stored(row.try_get(8)?, row.try_get(9)?),
    })
}
