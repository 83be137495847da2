//! The log's three statements.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use sqlx::{AssertSqlSafe, PgConnection, Row};
use txshop_protocol::{Decision, json};
use txshop_runtime::db::{column, sparse_column};
use uuid::Uuid;

use super::{Begun, Checkpoint, Key, Settlement, Standing, Start, read};

const BEGIN: &str = "
    INSERT INTO open_transactions (owner, id, flow_id, accepted_at, mode, timeout_ms, scope, input, faults, traceparent, flow, is_to_be_held)
    SELECT $1, id, flow_id, accepted_at, mode, timeout_ms, scope, input::json, faults, traceparent, flow, is_to_be_held IS TRUE
    FROM (SELECT unnest($2::uuid[]), unnest($3::int8[]), unnest($4::timestamptz[]), unnest($5::tx_mode[]), unnest($6::int8[]),
                 unnest($7::text[]), unnest($8::text[]), unnest($9::text[]), unnest($10::text[]), unnest($11::text[]), unnest($12::bool[]))
        AS new (id, flow_id, accepted_at, mode, timeout_ms, scope, input, faults, traceparent, flow, is_to_be_held)";

/// What goes before and after [`BEGIN`] if any has a key. A transaction and its key are written together, so a key never
/// names one that is not there. Gives those whose key was taken.
const WITH_KEYS: [&str; 2] = [
    "WITH claimed AS (
        INSERT INTO idempotency_keys (key_hash, tx_id, fingerprint)
        SELECT unnest($13::uuid[]), unnest($14::uuid[]), unnest($15::int8[]) ON CONFLICT DO NOTHING RETURNING tx_id
    ), taken AS (
        SELECT id FROM unnest($14::uuid[]) AS id WHERE id NOT IN (SELECT tx_id FROM claimed)
    ), logged AS (",
    " WHERE id NOT IN (SELECT id FROM taken)) SELECT id FROM taken",
];

/// The compare-and-set: a decision, once there, is kept and given back.
const CHECKPOINT: &str = "
    UPDATE open_transactions AS old SET
        decision      = coalesce(old.decision, new.decision),
        decided_at    = coalesce(old.decided_at, new.decided_at),
        reason_code   = CASE WHEN old.decision IS NULL THEN new.reason_code ELSE old.reason_code END,
        reason_detail = CASE WHEN old.decision IS NULL THEN new.reason_detail ELSE old.reason_detail END,
        reason_participant = CASE WHEN old.decision IS NULL THEN new.reason_participant ELSE old.reason_participant END,
        outputs = CASE WHEN old.decision IS NULL THEN coalesce(new.outputs, old.outputs) ELSE coalesce(old.outputs, new.outputs) END,
        marks = CASE WHEN coalesce(new.marks, new.guarded_marks) IS NULL THEN old.marks
                     ELSE coalesce(CASE WHEN old.decision IS NULL THEN new.guarded_marks END, '{}')::jsonb
                          || coalesce(new.marks, '{}')::jsonb || coalesce(old.marks, '{}') END,
        timeline = new.timeline, faults = new.faults, waits = new.waits, failing = new.failing,
        attempts = new.attempts, last_error = new.last_error, next_retry_at = new.next_retry_at
    FROM (SELECT unnest($1::uuid[]), unnest($2::tx_status[]), unnest($3::timestamptz[]), unnest($4::text[]),
                 unnest($5::text[]), unnest($6::text[]), unnest($7::text[]), unnest($8::text[]), unnest($9::int4[]),
                 unnest($10::text[]), unnest($11::timestamptz[]), unnest($12::text[]), unnest($13::text[]),
                 unnest($14::text[]), unnest($15::text[]), unnest($16::text[]))
        AS new (id, decision, decided_at, reason_code, reason_detail, outputs, timeline, faults, attempts,
                last_error, next_retry_at, reason_participant, marks, guarded_marks, waits, failing)
    WHERE old.id = ANY($1) AND old.id = new.id
    RETURNING old.id, old.decision, old.reason_code, old.reason_participant, old.reason_detail, old.decided_at, old.marks::text";

/// A compare-and-set too: the row moves only if it holds the decision that the driver expects.
const SETTLE: &str = "
    WITH closed AS (
        DELETE FROM open_transactions AS open
        USING (SELECT unnest($1::uuid[]), unnest($2::tx_status[]), unnest($3::tx_status[]), unnest($4::text[]),
                      unnest($5::text[]), unnest($6::text[]), unnest($7::timestamptz[]), unnest($8::timestamptz[]),
                      unnest($9::text[]), unnest($10::text[]))
            AS ending (id, expected, status, reason_code, reason_detail, outputs, decided_at, settled_at, timeline, reason_participant)
        WHERE open.id = ANY($1) AND open.id = ending.id AND open.decision IS NOT DISTINCT FROM ending.expected
        RETURNING open.id, open.accepted_at, ending.decided_at, ending.settled_at,
                  coalesce(ending.outputs, open.outputs), open.mode, ending.status, open.scope, open.input,
                  ending.reason_code, ending.reason_detail, ending.timeline, open.flow, ending.reason_participant,
                  CASE WHEN open.marks::text LIKE '%\"Resolved%' THEN open.marks END
    ), moved AS (
        INSERT INTO transactions SELECT * FROM closed
    )";
const ENQUEUE_NOTICES: &str = ", enqueued AS (
        INSERT INTO txshop_outbox (id, topic, payload)
        SELECT id, 'notify', payload FROM unnest($11::uuid[], $12::text[]) AS notice (id, payload) WHERE id IN (SELECT id FROM closed)
    )";
const KEEP_TIMELINES: &str = " INSERT INTO kept_timelines (ids) SELECT ARRAY(SELECT id FROM closed) RETURNING ids";

/// Each comes with its owner, which is the same for all.
pub async fn begin(connection: &mut PgConnection, batch: &[&(Uuid, Arc<Start>)]) -> sqlx::Result<Vec<Begun>> {
    let (owner, batch) = (batch.first().map(|(owner, _)| owner), &column(batch, |(_, start)| start));
    let mut keys: Vec<(Key, Uuid)> = batch.iter().filter_map(|new| Some((new.key?, new.id))).collect();
    // Sorted, so that two batches cannot deadlock.
    keys.sort_by_key(|(key, _)| key.hash);
    // Postgres sets up every part of a statement, even one that has no rows.
    let [before, after] = if keys.is_empty() { [""; 2] } else { WITH_KEYS };
    let repeats: Vec<Uuid> = sqlx::query_scalar(AssertSqlSafe([before, BEGIN, after].concat()))
        .bind(owner)
        .bind(column(batch, |new| new.id))
        .bind(column(batch, |new| new.flow_id))
        .bind(column(batch, |new| new.accepted_at))
        .bind(column(batch, |new| new.mode))
        .bind(column(batch, |new| new.timeout.as_millis() as i64))
        .bind(column(batch, |new| &new.scope))
        .bind(column(batch, |new| new.input.get()))
        .bind(sparse_column(batch, |new| (!new.faults.is_empty()).then(|| json::text(&new.faults))))
        .bind(sparse_column(batch, |new| new.traceparent.as_deref()))
        .bind(sparse_column(batch, |new| new.flow.as_ref()))
        .bind(sparse_column(batch, |new| new.is_to_be_held.then_some(true)))
        .bind(column(&keys, |(key, _)| key.hash))
        .bind(column(&keys, |(_, id)| *id))
        .bind(column(&keys, |(key, _)| key.fingerprint))
        .fetch_all(connection)
        .await?;
    let repeats: HashSet<Uuid> = repeats.into_iter().collect();
    Ok(column(batch, |new| if repeats.contains(&new.id) { Begun::KeyTaken } else { Begun::New }))
}

pub async fn checkpoint(connection: &mut PgConnection, batch: &[&Checkpoint]) -> sqlx::Result<Vec<Option<Standing>>> {
    let proposals = column(batch, |new| new.proposal.as_ref().map(|(decision, _)| decision));
    let rows = sqlx::query(CHECKPOINT)
        .bind(column(batch, |new| new.id))
        .bind(sparse_column(&proposals, |proposal| proposal.map(Decision::status)))
        .bind(sparse_column(batch, |new| new.proposal.as_ref().map(|(_, decided_at)| *decided_at)))
        .bind(sparse_column(&proposals, |proposal| proposal.and_then(reason_code)))
        .bind(sparse_column(&proposals, |proposal| proposal.and_then(reason_detail)))
        .bind(sparse_column(batch, |new| new.outputs.as_deref()))
        .bind(column(batch, |new| &new.timeline))
        .bind(sparse_column(batch, |new| new.faults.as_deref()))
        .bind(sparse_column(batch, |new| new.stuck.attempts))
        .bind(sparse_column(batch, |new| new.stuck.last_error.as_deref()))
        .bind(sparse_column(batch, |new| new.stuck.next_retry_at))
        .bind(sparse_column(&proposals, |proposal| proposal.and_then(reason_participant)))
        .bind(sparse_column(batch, |new| (!new.marks.is_empty()).then(|| json::text(&new.marks))))
        .bind(sparse_column(batch, |new| (!new.guarded_marks.is_empty()).then(|| json::text(&new.guarded_marks))))
        .bind(sparse_column(batch, |new| new.waits.as_deref()))
        .bind(sparse_column(batch, |new| new.failing.as_deref()))
        .fetch_all(connection)
        .await?;
    let mut standing: HashMap<Uuid, Standing> = HashMap::with_capacity(rows.len());
    for row in rows {
        let decided_at = row.try_get::<Option<_>, _>("decided_at")?.unwrap_or_default();
        let (decided, marks) = (read::decision(&row)?.map(|decision| (decision, decided_at)), read::marks(&row)?);
        standing.insert(row.try_get("id")?, Standing { decided, marks });
    }
    Ok(column(batch, |new| standing.get(&new.id).cloned()))
}

/// Of two settlements of one transaction only the first is tried, since the statement would not say which it took.
pub async fn settle(connection: &mut PgConnection, asked: &[&Settlement]) -> sqlx::Result<Vec<bool>> {
    let mut seen = HashSet::with_capacity(asked.len());
    let batch = &asked.iter().filter(|ending| seen.insert(ending.id)).collect::<Vec<_>>();
    let notices = if batch.iter().any(|ending| !ending.notices.is_empty()) { ENQUEUE_NOTICES } else { "" };
    let settled: Vec<Uuid> = sqlx::query_scalar(AssertSqlSafe([SETTLE, notices, KEEP_TIMELINES].concat()))
        .bind(column(batch, |ending| ending.id))
        .bind(sparse_column(batch, |ending| ending.is_logged.then(|| ending.decision.status())))
        .bind(column(batch, |ending| ending.decision.status()))
        .bind(sparse_column(batch, |ending| reason_code(&ending.decision)))
        .bind(sparse_column(batch, |ending| reason_detail(&ending.decision)))
        .bind(sparse_column(batch, |ending| ending.outputs.as_deref()))
        .bind(column(batch, |ending| ending.decided_at))
        .bind(column(batch, |ending| ending.settled_at))
        .bind(column(batch, |ending| &ending.timeline))
        .bind(sparse_column(batch, |ending| reason_participant(&ending.decision)))
        .bind(batch.iter().flat_map(|ending| ending.notices.iter().map(|_| ending.id)).collect::<Vec<_>>())
        .bind(batch.iter().flat_map(|ending| &ending.notices).collect::<Vec<_>>())
        .fetch_one(connection)
        .await?;
    let mut settled: HashSet<Uuid> = settled.into_iter().collect();
    Ok(column(asked, |ending| settled.remove(&ending.id)))
}

fn reason_code(decision: &Decision) -> Option<&str> {
    decision.reason().map(|reason| reason.code.as_str())
}

fn reason_participant(decision: &Decision) -> Option<&str> {
    decision.reason()?.participant.as_deref()
}

fn reason_detail(decision: &Decision) -> Option<&str> {
    decision.reason().map(|reason| reason.detail.as_str())
}
