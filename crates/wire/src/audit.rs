//! The audit's report, and the evidence that each service gives for it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::Name;

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Audit {
    /// No violations. Orders that are settling and damage by mode `none` leave it true.
    pub ok: bool,
    pub orders_checked: u64,
    /// Unfinished orders, leftover messages, and open branches that the log does not know.
    pub settling: u64,
    /// Applied records that belong to no order in the log. Direct calls to a service leave them, and so
    /// does a log that has been restored from a backup.
    #[serde(default)]
    pub unknown_to_log: u64,
    /// The first 100.
    pub violations: Vec<Finding>,
    pub violation_count: u64,
    /// The first 100 orders that mode `none` left half done, or did twice.
    pub unprotected: Vec<Finding>,
    pub unprotected_count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    /// Null for a product or account whose counters are wrong.
    pub order_id: Option<Uuid>,
    pub code: String,
    pub detail: String,
}

/// A service's account of itself, from one snapshot.
#[derive(Debug, Serialize, Deserialize)]
pub struct Books {
    /// The first products or accounts whose counters differ from their records.
    pub imbalances: Vec<String>,
    pub undelivered: u64,
}

/// A page of a ledger: the records with `after < tx_id <= through`.
#[derive(Debug, Serialize, Deserialize)]
pub struct LedgerRange {
    pub after: Uuid,
    pub through: Uuid,
    pub limit: u16,
}

/// `tx_id`, state, how often it took effect, customer, a hash of the items, total.
#[derive(Clone, Debug, Serialize, Deserialize, sqlx::FromRow)]
pub struct Entry(pub Uuid, pub Name, pub i32, pub Option<Name>, pub Option<i64>, pub Option<i64>);

#[derive(Debug, Serialize, Deserialize)]
pub struct LedgerPage {
    pub entries: Vec<Entry>,
    /// Prepared XA branches in the whole range. Their records are not visible yet.
    pub prepared: Vec<Uuid>,
}

/// How every database hashes a column `items`, so that baskets can be compared without being sent.
pub const ITEMS_HASH_SQL: &str = "hashtextextended(items::text, 0)";
