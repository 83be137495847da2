//! `txshop load`.

use std::{path::PathBuf, time::Duration};

use clap::{Args, builder::BoolishValueParser, value_parser};
use indicatif::ProgressBar;
use serde::Serialize;
use txshop_runtime::server::stop_signal;
use txshop_wire::{Mode, audit::Audit, scenario::FLAKY};

use crate::{
    audit,
    output::{self, figure},
    say,
    shop::{Address, Common, Shop},
    workload::{Heard, Keys, Orders, Pace, Shape, Summary, Workload, read_orders},
};

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
const SETTLE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Args, Debug)]
pub struct Options {
    #[command(flatten)]
    address: Address,
    /// A mode, or several to mix, comma-separated
    #[arg(long, visible_alias = "modes", env = "TXSHOP_MODE", default_value = "tcc", value_delimiter = ',')]
    mode: Vec<Mode>,
    /// How many clients, each sending its next order when it has its answer
    #[arg(long, env = "TXSHOP_CLIENTS", default_value_t = 64, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    clients: u16,
    /// Orders a second, instead of clients. Latency counts from when an order was due
    #[arg(long, env = "TXSHOP_RATE", value_name = "N", conflicts_with = "clients", value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Such as 30s or 10m [default: 10s, or once through --replay]
    #[arg(long, env = "TXSHOP_DURATION", value_parser = duration)]
    duration: Option<Duration>,
    /// Stop after this many orders
    #[arg(long, env = "TXSHOP_ORDERS", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    orders: Option<u64>,
    /// How many products the orders are spread over
    #[arg(long, env = "TXSHOP_SKUS", default_value_t = 1_000, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    skus: u32,
    /// Put every order on one product, as --skus 1 does
    #[arg(long, env = "TXSHOP_HOT", conflicts_with = "skus", value_parser = BoolishValueParser::new())]
    hot: bool,
    /// How many customers the orders come from
    #[arg(long, env = "TXSHOP_CUSTOMERS", default_value_t = 1_000, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    customers: u32,
    /// Lines in each order
    #[arg(long, env = "TXSHOP_LINES", default_value_t = 1, value_name = "N", value_parser = value_parser!(u16).range(1..=2_000))]
    lines: u16,
    /// The share of orders that payment refuses, such as 0.3 or 30%
    #[arg(long, env = "TXSHOP_DECLINED", default_value = "0", value_name = "SHARE", value_parser = share)]
    declined: f64,
    /// The share of orders that meet a lost reply or a duplicated call
    #[arg(long, env = "TXSHOP_FLAKY", default_value = "0", value_name = "SHARE", value_parser = share)]
    flaky: f64,
    /// Give every order an Idempotency-Key
    #[arg(long, env = "TXSHOP_KEYS", value_parser = BoolishValueParser::new())]
    keys: bool,
    /// Send the baskets in this file of order bodies, one a line, on products and customers of its own
    #[arg(long, env = "TXSHOP_REPLAY", value_name = "FILE", conflicts_with_all = ["skus", "hot", "customers", "lines"])]
    replay: Option<PathBuf>,
    /// The same seed gives the same orders
    #[arg(long, env = "TXSHOP_SEED", default_value_t = 1, value_name = "N")]
    seed: u64,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    summary: Summary,
    audit: Audit,
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed = humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&format!("{text}s")));
    parsed.ok().filter(|duration| !duration.is_zero()).ok_or_else(|| "write a time such as 30s or 10m".into())
}

fn share(text: &str) -> Result<f64, String> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent, 100.0));
    let share = number.parse::<f64>().ok().map(|number| number / whole).filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| "write a share from 0 to 1, or from 0% to 100%".into())
}

pub fn flaky_faults(share: f64) -> (f64, Vec<String>) {
    (share, FLAKY.iter().map(|scenario| scenario.fault.to_owned()).collect())
}

/// Fails if a request did, if orders never finished or only timed out, or if the audit found a violation.
pub async fn run(options: Options) -> anyhow::Result<bool> {
    let replay = options.replay.as_deref().map(read_orders).transpose()?;
    let shop = Shop::new(vec![options.address.url], options.common.token)?;
    shop.require(&options.mode, options.flaky > 0.0).await?;
    let once_through = replay.as_ref().filter(|_| options.duration.is_none()).map(|orders| orders.len() as u64);
    let count = options.orders.or(once_through);
    let shape = Shape {
        skus: if options.hot { 1 } else { options.skus as usize },
        customers: options.customers as usize,
        lines: options.lines.into(),
        declined: options.declined,
        replay,
        ..Shape::default()
    };
    let pace = options.rate.map_or(Pace::Clients(options.clients.into()), |rate| Pace::Rate(rate.into()));
    let workload = Workload {
        duration: options.duration.or(count.is_none().then_some(DEFAULT_DURATION)),
        count,
        faults: flaky_faults(options.flaky),
        keys: if options.keys { Keys::Fresh } else { Keys::None },
        seed: options.seed,
        ..Workload::new(&Orders::create(&shop, shape).await?, &options.mode, pace)
    };
    stop_on_ctrl_c(&workload)?;

    let (summary, progress) = workload.watch(&shop, Progress::new(&workload), Progress::advance).await?;
    progress.bar.set_message("auditing");
    let drained = shop.drained(SETTLE_LIMIT).await;
    let audit = shop.audit_at_rest(None, Duration::from_secs(3)).await;
    progress.bar.finish_and_clear();
    if !options.common.json {
        print(&summary);
    }
    let report = Report { summary, audit: audit? };
    if options.common.json {
        output::json(&report)?
    } else {
        audit::print(&report.audit)
    }
    let Summary { committed, pending, failed, reasons, .. } = &report.summary;
    let only_timed_out = committed.count == 0 && reasons.contains_key("timed_out");
    Ok(report.audit.ok && failed.count == 0 && !only_timed_out && (drained || pending.count == 0))
}

/// Ctrl-C ends the load, and the tool still reports.
pub fn stop_on_ctrl_c(workload: &Workload) -> std::io::Result<()> {
    let (interrupted, stop) = (stop_signal()?, workload.stop.clone());
    tokio::spawn(async move {
        interrupted.await;
        stop.cancel();
    });
    Ok(())
}

pub struct Progress {
    pub bar: ProgressBar,
    /// Whether the bar counts milliseconds, or else orders.
    is_timed: bool,
    answers: u64,
}

impl Progress {
    pub fn new(workload: &Workload) -> Self {
        let steps = workload.duration.map(|duration| duration.as_millis() as u64).or(workload.count);
        Self { bar: output::progress(steps.unwrap_or_default()), is_timed: workload.duration.is_some(), answers: 0 }
    }

    pub fn advance(&mut self, _: &Heard) {
        self.answers += 1;
        if self.answers < 1_000 || self.answers.is_multiple_of(250) {
            self.bar.set_position(if self.is_timed { self.bar.elapsed().as_millis() as u64 } else { self.answers });
            self.bar.set_message(format!("{} answers", figure(self.answers as f64)));
        }
    }
}

pub fn print(summary: &Summary) {
    let Summary { committed, aborted, pending, failed, .. } = summary;
    let kinds = [("committed", committed), ("aborted", aborted), ("pending", pending), ("failed", failed)];
    let rows = kinds.map(|(name, kind)| {
        let timings = [kind.per_second, kind.p50_ms, kind.p99_ms, kind.max_ms]
            .map(|value| if kind.count > 0 { figure(value) } else { "-".into() });
        [name.to_owned(), figure(kind.count as f64)].into_iter().chain(timings).collect()
    });
    let title = format!("in {:.1} s", summary.seconds);
    say!("{}", output::table(&[&title, "orders", "a second", "p50 ms", "p99 ms", "max ms"], rows));
    summary.reasons.iter().for_each(|(reason, count)| say!("aborted: {count} × {reason}"));
    summary.failures.iter().for_each(|(failure, count)| say!("failed: {count} × {failure}"));
}
