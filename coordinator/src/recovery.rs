//! Leases and adoption. Safety never rests on a lease: two drivers of one transaction agree through the log's
//! compare-and-set. The lease only says when taking over is worth while.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use txshop_protocol::{COORDINATOR, Code, Problem, STUCK_AFTER};
use txshop_runtime::{outage::Outage, with_connection};
use uuid::Uuid;

use crate::{
    Coordinator,
    driver::Driver,
    log::{Log, Stored},
    modes,
    transaction::Transaction,
};

const TICK: Duration = Duration::from_millis(400);
const SHORTEST_TICK: Duration = Duration::from_millis(20);
/// So that a crowd that is due at once takes little memory, and leaves the cores to fresh work.
const WOKEN_A_TICK: usize = 500;
const UNREADABLE_REST: Duration = Duration::from_secs(10);
const LEASE: Duration = Duration::from_millis(1_500);

/// Renews the lease, forgets long-dead coordinators, and measures the log.
const RENEW: &str = "
    WITH renewed AS (
        INSERT INTO coordinators VALUES ($1, now() + make_interval(secs => $2))
        ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until
    ), forgotten AS (
        DELETE FROM coordinators WHERE id <> $1 AND lease_until < now() - interval '1 hour'
    )
    SELECT (SELECT count(*) FROM coordinators WHERE id <> $1 AND lease_until > now()),
           count(*), date_part('epoch', now() - min(logged_at) FILTER (WHERE wake_at IS NULL OR failing IS NOT NULL))
    FROM open_transactions";

/// Gives the transactions that it adopts, and those of our own that may lack a driver or await a retry.
const ADOPT: &str = "
    WITH adopted AS (
        UPDATE open_transactions SET owner = $1, wake_at = NULL WHERE id = ANY(ARRAY(
            SELECT id FROM open_transactions
            WHERE owner <> $1 AND owner NOT IN (SELECT id FROM coordinators WHERE lease_until > now())
            LIMIT $2 FOR UPDATE SKIP LOCKED
        )) RETURNING id
    ), requested AS (
        UPDATE open_transactions SET retry_requested = false WHERE id = ANY(ARRAY(
            SELECT id FROM open_transactions WHERE owner = $1 AND retry_requested FOR UPDATE SKIP LOCKED
        )) RETURNING id
    )
    SELECT id, false FROM adopted
    UNION ALL
    SELECT id, true FROM requested
    UNION ALL
    SELECT id, false FROM open_transactions
    WHERE owner = $1 AND logged_at < now() - interval '0.5 seconds' AND NOT retry_requested";

pub async fn keep_lease_and_adopt(coordinator: &Coordinator) {
    let (outage, mut hurried) = (Outage::default(), Instant::now());
    loop {
        outage.note("renewing the lease", &tick(coordinator).await);
        // One transaction has got through to them, so those that are parked for them may too.
        if hurried.elapsed() >= STUCK_AFTER && !coordinator.engine.recovered.lock().is_empty() {
            let recovered: Vec<String> =
                coordinator.engine.recovered.lock().drain().map(|name| name.to_string()).collect();
            let _ = coordinator.log.hurry(&recovered).await;
            hurried = Instant::now();
        }
        sleep(SHORTEST_TICK).await;
        let _ = timeout(TICK - SHORTEST_TICK, coordinator.tick_now.notified()).await;
    }
}

async fn tick(coordinator: &Coordinator) -> Result<(), Problem> {
    let Coordinator { log, engine, node, .. } = coordinator;
    let (id, in_flight) = (log.owner, &engine.in_flight);
    if node.readiness.check_wiring().is_err() {
        // Its lease runs out, and a coordinator that can finish its transactions takes them.
        return Ok(());
    }
    let (renew, began) = (sqlx::query_as(RENEW).bind(id).bind(LEASE.as_secs_f64()), Instant::now());
    let (others, pending, oldest_s): (i64, i64, Option<f64>) =
        with_connection!(log.connections, |connection| renew.fetch_one(connection)).await?;
    coordinator.pacer.note_write(began.elapsed());
    let parked = in_flight.note_log(others as usize, oldest_s);
    engine.meters.pending.set((pending as usize + parked) as f64);
    if node.readiness.check_willing().is_err() {
        return Ok(());
    }

    let mut ours: Vec<(Uuid, bool)> = Vec::new();
    if pending > 0 {
        let adopt = sqlx::query_as(ADOPT).bind(id).bind(in_flight.room_for_adoption() as i64);
        ours = with_connection!(log.connections, |connection| adopt.fetch_all(connection)).await?;
    }
    ours.extend(log.unpark_due(in_flight.room_for_adoption().min(WOKEN_A_TICK)).await?);
    let mut driverless = Vec::new();
    for (id, retry_requested) in ours {
        match in_flight.get(id) {
            Some(_) if retry_requested => drop(coordinator.nudge(id).await),
            Some(_) => {}
            None => driverless.push(take_over(coordinator, id, retry_requested)),
        }
    }
    let taken = join_all(driverless).await.into_iter().filter(|taken| *taken).count();
    if taken > 0 {
        tracing::info!("took over {taken} unfinished transactions");
        engine.meters.takeovers.increment(taken as u64);
    }
    Ok(())
}

/// Says whether the transaction had lost its driver, as opposed to having been parked. One that cannot be read
/// says so in the stuck list, and is parked for a while.
async fn take_over(coordinator: &Coordinator, id: Uuid, retry_requested: bool) -> bool {
    let mut is_decided = false;
    let restored = match coordinator.log.find(id).await {
        Ok(Some(stored)) if stored.settled_at.is_none() && !stored.is_parked => {
            is_decided = stored.decision.is_some();
            restore(coordinator, stored).await
        }
        Ok(Some(stored)) if stored.is_parked && retry_requested => {
            // The request came just as its driver was parking it.
            let _ = coordinator.log.request_retry(id).await;
            return false;
        }
        Ok(_) => return false,
        Err(problem) => Err(problem),
    };
    let driver = match restored {
        Ok(driver) => driver,
        Err(problem) => {
            let note = sqlx::query(
                "UPDATE open_transactions SET last_error = $2, failing = 'its flow' WHERE id = $1 AND last_error IS DISTINCT FROM $2",
            );
            let noted = note.bind(id).bind(&problem.detail).execute(&coordinator.node.database.pool).await;
            if noted.is_ok_and(|noted| noted.rows_affected() > 0) {
                tracing::error!(tx_id = %id, "{problem}");
            }
            let _ = coordinator.log.park(id, UNREADABLE_REST, is_decided).await;
            return false;
        }
    };
    if retry_requested {
        driver.tx.nudge();
    }
    let was_parked = driver.tx.was_parked;
    resume(driver) && !was_parked
}

/// Drives a restored transaction, unless this process does already.
pub fn resume(driver: Driver) -> bool {
    let Some(slot) = driver.engine.in_flight.enter(&driver.tx) else { return false };
    driver.tx.progress.lock().timeline.abandon_calls();
    if !driver.tx.was_parked {
        driver.tx.note(&COORDINATOR, "takeover", "adopted");
    }
    tokio::spawn(async move {
        modes::drive(&driver).await;
        drop(slot);
    });
    true
}

pub async fn restore(coordinator: &Coordinator, stored: Stored) -> Result<Driver, Problem> {
    let flow = coordinator.flows.get(stored.start.flow_id).await;
    let flow = flow.map_err(|error| Code::Unavailable.because(format!("cannot resume it: {error:#}")))?;
    Ok(coordinator.driver(Arc::new(Transaction::restore(stored, flow))))
}

/// Lets another coordinator adopt at once, instead of when the lease runs out.
pub async fn give_up_lease(coordinator: &Coordinator) {
    let delete = sqlx::query("DELETE FROM coordinators WHERE id = $1").bind(coordinator.log.owner);
    if coordinator.node.readiness.check_open().is_ok() {
        let _ = timeout(Duration::from_millis(500), delete.execute(&coordinator.node.database.pool)).await;
    }
}
