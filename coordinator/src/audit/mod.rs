//! The audit walks the log and the three ledgers side by side, a page at a time, in bounded memory.
//!
//! Each page of the log is read before the services are. So an order that it judges had finished before
//! its records were read, and live load raises no false alarm.

mod judge;

use std::{collections::HashSet, time::Duration};

use futures::future::try_join_all;
use sqlx::AssertSqlSafe;
use txshop_runtime::link::Peer;
use txshop_wire::{
    Mode, Name, Problem, Status,
    audit::{Audit, Books, Entry, Finding, ITEMS_HASH_SQL, LedgerPage, LedgerRange},
};
use uuid::Uuid;

use crate::Coordinator;

const PAGE: u16 = 5_000;
const MAX_FINDINGS: usize = 100;
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
const RECOUNT_TIMEOUT: Duration = Duration::from_secs(600);

/// Id, mode, status, customer, a hash of the items, total.
#[derive(sqlx::FromRow)]
struct Logged(Uuid, Mode, Status, Name, i64, Option<i64>);

/// What one service holds of one page of orders.
struct Evidence {
    /// One for each order.
    entries: Vec<Option<Entry>>,
    prepared: HashSet<Uuid>,
    /// Open branches that belong to no order of the page.
    strays: u64,
    unknown_to_log: u64,
}

/// With `last`, only that many of the newest orders are checked.
pub async fn run(coordinator: &Coordinator, last: Option<u16>) -> Result<Audit, Problem> {
    let _turn = if last.is_none() { Some(coordinator.audit_turn.lock().await) } else { None };
    let recount = last.is_none();
    let books =
        coordinator.flows.services.iter().map(|link| link.peer.post::<Books>("books", &recount, RECOUNT_TIMEOUT));
    let (mut audit, books) = tokio::try_join!(check_orders(coordinator, last), try_join_all(books))?;
    audit.settling += coordinator.broker.count().await?;
    for Books { imbalances, undelivered } in books {
        audit.settling += undelivered;
        for detail in imbalances {
            note(
                &mut audit.violations,
                &mut audit.violation_count,
                Finding { order_id: None, code: "imbalance".into(), detail },
            );
        }
    }
    audit.ok = audit.violation_count == 0;
    Ok(audit)
}

async fn check_orders(coordinator: &Coordinator, last: Option<u16>) -> Result<Audit, Problem> {
    let mut audit = Audit::default();
    let mut after = Uuid::nil();
    if let Some(last) = last {
        let before_them = sqlx::query_scalar("SELECT id FROM all_orders ORDER BY id DESC OFFSET $1 LIMIT 1");
        after = before_them.bind(i64::from(last)).fetch_optional(&coordinator.database.pool).await?.unwrap_or(after);
    }
    let mut orders = read_log(coordinator, after).await?;
    loop {
        let through = orders.last().filter(|_| orders.len() == usize::from(PAGE)).map_or(Uuid::max(), |order| order.0);
        let services =
            coordinator.flows.services.iter().map(|link| gather(coordinator, &link.peer, &orders, after, through));
        let (evidence, next) = tokio::try_join!(try_join_all(services), read_log(coordinator, through))?;
        audit.settling += evidence.iter().map(|service| service.strays).sum::<u64>();
        audit.unknown_to_log += evidence.iter().map(|service| service.unknown_to_log).sum::<u64>();
        for (index, order) in orders.iter().enumerate() {
            judge_order(&mut audit, order, index, &evidence);
        }
        if through.is_max() {
            return Ok(audit);
        }
        (after, orders) = (through, next);
    }
}

async fn read_log(coordinator: &Coordinator, after: Uuid) -> Result<Vec<Logged>, Problem> {
    let sql = format!(
        "SELECT id, mode, status, customer, {ITEMS_HASH_SQL}, total_cents FROM all_orders WHERE id > $1 ORDER BY id LIMIT {PAGE}"
    );
    Ok(sqlx::query_as(AssertSqlSafe(sql)).bind(after).fetch_all(&coordinator.database.pool).await?)
}

async fn gather(
    coordinator: &Coordinator,
    service: &Peer,
    orders: &[Logged],
    after: Uuid,
    through: Uuid,
) -> Result<Evidence, Problem> {
    let mut evidence =
        Evidence { entries: vec![None; orders.len()], prepared: HashSet::new(), strays: 0, unknown_to_log: 0 };
    let position = |tx_id: &Uuid| orders.binary_search_by_key(tx_id, |order| order.0);
    let mut range = LedgerRange { after, through, limit: 2 * PAGE };
    loop {
        let page: LedgerPage = service.post("ledger", &range, PAGE_TIMEOUT).await?;
        let next = page.entries.last().filter(|_| page.entries.len() == usize::from(range.limit)).map(|entry| entry.0);
        evidence.prepared.extend(page.prepared);
        let mut unexpected = Vec::new();
        for entry in page.entries {
            match position(&entry.0) {
                Ok(index) => evidence.entries[index] = Some(entry),
                Err(_) if matches!(&*entry.1, "done" | "confirmed") => unexpected.push(entry.0),
                Err(_) => evidence.strays += u64::from(&*entry.1 == "tried"),
            }
        }
        evidence.unknown_to_log += count_unlogged(coordinator, &unexpected).await?;
        match next {
            Some(after) => range.after = after,
            None => break,
        }
    }
    evidence.strays += evidence.prepared.iter().filter(|tx_id| position(tx_id).is_err()).count() as u64;
    Ok(evidence)
}

/// An order is logged before its first call, so one that began after its page was read is found now.
async fn count_unlogged(coordinator: &Coordinator, tx_ids: &[Uuid]) -> Result<u64, Problem> {
    if tx_ids.is_empty() {
        return Ok(0);
    }
    let logged = sqlx::query_scalar("SELECT count(*) FROM all_orders WHERE id = ANY($1)").bind(tx_ids);
    let logged: i64 = logged.fetch_one(&coordinator.database.pool).await?;
    Ok((tx_ids.len() as u64).saturating_sub(logged.unsigned_abs()))
}

fn judge_order(audit: &mut Audit, order: &Logged, index: usize, evidence: &[Evidence]) {
    let Logged(id, mode, status, ..) = *order;
    if status == Status::Pending {
        audit.settling += 1;
        return;
    }
    audit.orders_checked += 1;
    let entries = std::array::from_fn(|service| evidence[service].entries[index].as_ref());
    let prepared = std::array::from_fn(|service| evidence[service].prepared.contains(&id));
    let (fault, findings, count) = match mode {
        Mode::None => (judge::damage(order, entries), &mut audit.unprotected, &mut audit.unprotected_count),
        _ => (judge::violation(order, entries, prepared), &mut audit.violations, &mut audit.violation_count),
    };
    if let Some((code, detail)) = fault {
        note(findings, count, Finding { order_id: Some(id), code: code.into(), detail });
    }
}

fn note(findings: &mut Vec<Finding>, count: &mut u64, finding: Finding) {
    *count += 1;
    if findings.len() < MAX_FINDINGS {
        findings.push(finding);
    }
}
