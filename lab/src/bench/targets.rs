//! The figures' names, and what their ratios must reach.

use serde::Serialize;

use super::Figures;
use crate::spread::Spread;

pub const SAGA: &str = "orders/s, saga";
pub const SAGA_UNBATCHED: &str = "orders/s, saga, --max-batch 1";
pub const SAGA_FULL: &str = "orders/s, saga, full shop";
pub const SAGA_EMPTY: &str = "orders/s, saga, empty shop beside the full one";
pub const ONE_SKU: &str = "orders/s, saga, one SKU";
pub const ONE_CUSTOMER: &str = "orders/s, saga, one customer";
pub const KEYED: &str = "orders/s, saga, with keys";
pub const DECLINED: &str = "orders/s, saga, 30% declined";
pub const WITH_XA: &str = "orders/s, saga, 1% xa";
pub const TCC: &str = "orders/s, tcc";
pub const TCC_UNBATCHED: &str = "orders/s, tcc, --max-batch 1";
pub const XA: &str = "orders/s, xa";
pub const OUTBOX: &str = "orders/s, outbox";
pub const MQ: &str = "orders/s, mq";
pub const PEER: &str = "orders/s, the peer";
pub const ALONE: &str = "ms, one client";
pub const ALONE_UNBATCHED: &str = "ms, one client, --max-batch 1";
pub const PEER_ALONE: &str = "ms, one client, the peer";
pub const HALF_P50: &str = "ms, p50 at half of peak";
pub const HALF_P99: &str = "ms, p99 at half of peak";
pub const MEMORY: &str = "MB, the largest role";

enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

/// A name, a figure, what it is divided by, and the bound.
const TARGETS: [(&str, &str, Option<&str>, Bound); 20] = [
    (
        "Instant, against the faster peer",
        "Sagas/s, instant, txshop",
        Some("Sagas/s, instant, the faster peer"),
        Bound::AtLeast(5.0),
    ),
    (
        "Plain, against no coordinator",
        "Sagas/s, plain, txshop",
        Some("Sagas/s, plain, no coordinator"),
        Bound::AtLeast(0.9),
    ),
    (
        "Plain, against the faster peer",
        "Sagas/s, plain, txshop",
        Some("Sagas/s, plain, the faster peer"),
        Bound::AtLeast(1.8),
    ),
    (
        "Library, against the faster peer",
        "Sagas/s, library, txshop",
        Some("Sagas/s, library, the faster peer"),
        Bound::AtLeast(12.0),
    ),
    ("Saga against the peer", SAGA, Some(PEER), Bound::AtLeast(20.0)),
    ("Saga against --max-batch 1", SAGA, Some(SAGA_UNBATCHED), Bound::AtLeast(12.0)),
    ("TCC against --max-batch 1", TCC, Some(TCC_UNBATCHED), Bound::AtLeast(12.0)),
    ("One SKU against spread", ONE_SKU, Some(SAGA), Bound::AtLeast(0.9)),
    ("One customer against spread", ONE_CUSTOMER, Some(SAGA), Bound::AtLeast(0.9)),
    ("With keys against none", KEYED, Some(SAGA), Bound::AtLeast(0.85)),
    ("30% declined against none", DECLINED, Some(SAGA), Bound::AtLeast(0.8)),
    ("1% xa against none", WITH_XA, Some(SAGA), Bound::AtLeast(0.8)),
    ("tcc against Saga", TCC, Some(SAGA), Bound::AtLeast(0.65)),
    ("outbox against Saga", OUTBOX, Some(SAGA), Bound::AtLeast(0.8)),
    ("mq against Saga", MQ, Some(SAGA), Bound::AtLeast(0.6)),
    ("xa against TCC with --max-batch 1", XA, Some(TCC_UNBATCHED), Bound::AtLeast(0.6)),
    ("A full shop against an empty one", SAGA_FULL, Some(SAGA_EMPTY), Bound::AtLeast(0.85)),
    // The two are the same code path, so "no worse" can only mean within the noise.
    ("One client's latency against --max-batch 1", ALONE, Some(ALONE_UNBATCHED), Bound::AtMost(1.05)),
    ("p99 against p50 at half of peak", HALF_P99, Some(HALF_P50), Bound::AtMost(4.0)),
    ("MB of the largest role", MEMORY, None, Bound::AtMost(32.0)),
];

#[derive(Serialize)]
pub struct Row {
    pub name: &'static str,
    pub measured: Spread,
    pub must: f64,
    pub holds: bool,
}

/// Leaves out the targets whose figures were not asked for.
pub fn judge(Figures(figures): &Figures) -> Vec<Row> {
    let rows = TARGETS.into_iter().filter_map(|(name, figure, divisor, bound)| {
        let mut measured = figures.get(figure)?.clone();
        if let Some(divisor) = divisor {
            measured =
                measured.0.iter().zip(&figures.get(divisor)?.0).map(|(value, divisor)| value / divisor).collect();
        }
        let (must, holds) = match bound {
            Bound::AtLeast(must) => (must, measured.median() >= must),
            Bound::AtMost(must) => (must, measured.median() <= must),
        };
        // A case that did no work at all gives a zero, or divides by one.
        let holds = holds && measured.0.iter().all(|value| value.is_normal());
        Some(Row { name, measured, must, holds })
    });
    rows.collect()
}
