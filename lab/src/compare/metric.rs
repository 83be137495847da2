//! What is measured, in the words that the report uses.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    OrdersPerSecond,
    CommittedPercent,
    Damaged,
    Oversold,
    LeftUnsold,
    TurnedAway,
    SeenThenUndone,
    AcceptedMs,
    DecidedMs,
    SettledMs,
    P99Ms,
    StockHeldMs,
    Calls,
    Commits,
    Backlog,
    Frozen,
    LockedRows,
    DrainMs,
}

impl Metric {
    pub fn label(self) -> &'static str {
        self.words().0
    }

    pub fn meaning(self) -> &'static str {
        self.words().1
    }

    pub fn more_is_better(self) -> bool {
        matches!(self, Self::OrdersPerSecond | Self::CommittedPercent)
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::OrdersPerSecond => {
                ("orders/s", "Orders committed a second, with every client sending as fast as it is answered.")
            }
            Self::CommittedPercent => {
                ("committed %", "The share of orders that were committed. Every customer could pay.")
            }
            Self::Damaged => ("damaged", "Orders that the audit found half done, or done twice."),
            Self::Oversold => ("oversold", "Committed orders beyond the stock that there was."),
            Self::LeftUnsold => ("left unsold", "Tickets still available after the last buyer."),
            Self::TurnedAway => {
                ("turned away", "Buyers told \"sold out\" before the last declined order gave its ticket back.")
            }
            Self::SeenThenUndone => (
                "seen, undone",
                "The most sales that a concurrent reader saw at once and that were later undone. A lower bound.",
            ),
            Self::AcceptedMs => {
                ("accepted ms", "Median time until the order was durably logged and its first call went out.")
            }
            Self::DecidedMs => ("decided ms", "Median time until its outcome was certain."),
            Self::SettledMs => ("settled ms", "Median time until all three services had their final state."),
            Self::P99Ms => ("p99 ms", "The 99th percentile of a client's wait for a committed order."),
            Self::StockHeldMs => (
                "stock held ms",
                "Median time for which stock was frozen, locked, or sold to an order that could still fail.",
            ),
            Self::Calls => ("calls", "Calls and messages to services, for each order. One request may carry many."),
            Self::Commits => ("commits", "Postgres transactions that wrote something, for each order."),
            Self::Backlog => ("backlog", "Unfinished orders at the end of the outage."),
            Self::Frozen => ("frozen", "Units of stock that were frozen at the end of the outage."),
            Self::LockedRows => ("locked rows", "Products that nobody could change at the end of the outage."),
            Self::DrainMs => ("drain ms", "From the end of the outage until the backlog was gone."),
        }
    }
}
