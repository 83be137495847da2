//! Purges old timelines, a few at a time. Orders, ledgers and idempotency keys stay.

use std::time::Duration;

use sqlx::PgPool;
use txshop_runtime::outage::Outage;

const STEP: i64 = 500;

/// Ids start with their time, so a cursor over them visits each order once, oldest first.
const PURGE: &str = "
    WITH cursor AS (
        SELECT through FROM purge_cursor FOR UPDATE SKIP LOCKED
    ), next AS (
        SELECT id, settled_at > now() - make_interval(secs => $1) AS is_recent
        FROM orders WHERE id > (SELECT through FROM cursor) ORDER BY id LIMIT $2
    ), old AS (
        SELECT id FROM next WHERE id < ALL (SELECT id FROM next WHERE is_recent ORDER BY id LIMIT 1)
    ), advanced AS (
        UPDATE purge_cursor SET through = newest.id FROM (SELECT id FROM old ORDER BY id DESC LIMIT 1) AS newest
    )
    UPDATE orders SET timeline = NULL WHERE id = ANY(ARRAY(SELECT id FROM old))";

pub async fn purge_forever(pool: &PgPool, keep: Duration) {
    let century = Duration::from_secs(100 * 365 * 86_400);
    let rest = keep.clamp(Duration::from_millis(200), Duration::from_secs(30));
    let outage = Outage::default();
    loop {
        let purge = sqlx::query(PURGE).bind(keep.min(century).as_secs_f64()).bind(STEP).execute(pool).await;
        outage.note("purging old timelines", &purge);
        let has_more = purge.is_ok_and(|purged| purged.rows_affected() == STEP as u64);
        tokio::time::sleep(if has_more { Duration::from_millis(10) } else { rest }).await;
    }
}
