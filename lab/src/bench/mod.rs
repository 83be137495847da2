//! `txshop bench`: every case runs once in each round, so noise falls on all alike, and each ratio is
//! taken within a round.

mod flows;
mod network;
mod peer;
mod stored;
mod targets;
mod wide;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use clap::{Args, value_parser};
use indicatif::ProgressBar;
use txshop_protocol::Mode;
use txshop_runtime::peer::http_url;
use url::Url;

pub use self::flows::participant;
use self::peer::Peer;
use crate::{
    arguments::{Format, duration},
    machine,
    output::{self, figure},
    own_shop::OwnShop,
    say,
    shop::Shop,
    spread::Spread,
    workload::{Keys, Orders, Pace, Shape, Summary, Workload},
};

const CLIENTS: usize = 256;

#[derive(Args, Debug)]
pub struct Options {
    /// How often each case is run
    #[arg(long, env = "TXSHOP_ROUNDS", default_value_t = 5, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    rounds: u8,
    /// How long each run lasts
    #[arg(long, env = "TXSHOP_DURATION", default_value = "3s", value_parser = duration)]
    duration: Duration,
    /// Also measure a shop that has first been sent this many orders
    #[arg(long, env = "TXSHOP_STORED", value_name = "N", value_parser = value_parser!(u64).range(10..))]
    stored: Option<u64>,
    /// A coordinator that speaks DTM's HTTP protocol, to drive our own Saga routes
    #[arg(long, env = "TXSHOP_PEER_URL", value_name = "URL", value_parser = http_url)]
    peer_url: Option<Url>,
    /// A shell command that starts that peer. It finds a database on our Postgres in $DATABASE_URL
    #[arg(long, env = "TXSHOP_PEER_COMMAND", value_name = "COMMAND", requires = "peer_url")]
    peer_command: Option<String>,
    /// Measure a flow of three steps against other coordinators, instead of the shop
    #[arg(long, env = "TXSHOP_BENCH_FLOWS", conflicts_with_all = ["stored", "peer_url"])]
    flows: bool,
    /// For --flows, a directory with the programs restate-server, restate-flow and dtmrs, as scripts/bench makes it
    #[arg(long, env = "TXSHOP_PEERS", value_name = "DIR")]
    peers: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// Every figure, by its name.
#[derive(Default, serde::Serialize)]
struct Figures(BTreeMap<String, Spread>);

impl Figures {
    fn add(&mut self, name: &str, value: f64) {
        self.0.entry(name.into()).or_default().0.push(value);
    }
}

struct Bench {
    duration: Duration,
    figures: Figures,
    bar: ProgressBar,
}

pub async fn run(options: Options) -> anyhow::Result<bool> {
    let mut bench =
        Bench { duration: options.duration, figures: Figures::default(), bar: output::progress(options.rounds.into()) };
    for _ in 0..options.rounds {
        if options.flows {
            flows::round(&mut bench, options.peers.as_deref()).await?;
        } else {
            shop_round(&mut bench, &options).await?;
        }
        bench.bar.inc(1);
    }
    if !options.flows {
        network::measure(&mut bench).await?;
    }
    // Last, because a full shop goes on vacuuming and writing back for minutes, beside whatever runs next.
    if let Some(count) = options.stored {
        stored::measure(&mut bench, count, options.rounds).await?;
    }
    bench.bar.finish_and_clear();

    let rows = targets::judge(&bench.figures);
    if options.format.json {
        output::json(&serde_json::json!({"machine": machine::describe(), "targets": rows, "figures": bench.figures}))?;
    } else {
        let figures = bench.figures.0.iter().map(|(name, spread)| vec![name.clone(), spread.to_string()]);
        say!("{}\n", output::table(&["figure", "median (range)"], figures));
        let cells = rows.iter().map(|row| {
            vec![
                row.name.into(),
                row.measured.to_string(),
                figure(row.must),
                if row.holds { "holds" } else { "MISSED" }.into(),
            ]
        });
        say!("{}\n\n{}", output::table(&["target", "median (range)", "must reach", ""], cells), machine::describe());
    }
    Ok(rows.iter().all(|row| row.holds))
}

/// A fresh shop each round, so that "empty" stays true. Its baselines share its Postgres.
async fn shop_round(bench: &mut Bench, options: &Options) -> anyhow::Result<()> {
    let batched = OwnShop::start(&[]).await?;
    let server = batched.part("postgres")?.database_url;
    let unbatched = OwnShop::start_on(&server, &["--max-batch=1", "--database-prefix=unbatched"]).await?;
    bench.round(&batched, &unbatched.shop).await?;
    if let Some(url) = &options.peer_url {
        bench.bar.set_message("the peer");
        let peer = Peer::start(url, options.peer_command.as_deref(), &batched).await?;
        // It gets whichever kind of service suits it better.
        let rates = [peer.rate(&batched, options.duration).await?, peer.rate(&unbatched, options.duration).await?];
        bench.figures.add(targets::PEER, rates[0].max(rates[1]));
        bench.figures.add(targets::PEER_ALONE, peer.latency_ms(&unbatched, options.duration / 2).await?);
    }
    wide::measure(bench, &batched).await?;
    for own in [&batched, &unbatched] {
        anyhow::ensure!(own.shop.audit(None).await?.ok, "the audit failed");
    }
    Ok(())
}

impl Bench {
    async fn round(&mut self, batched: &OwnShop, unbatched: &Shop) -> anyhow::Result<()> {
        use targets::*;
        let (shop, spread) = (&batched.shop, Shape::default);
        self.warm_up(shop).await?;
        self.warm_up(unbatched).await?;
        // The yardstick of most ratios runs three times, among the cases that are held against it.
        let mut sagas = vec![self.flat_out(shop, Mode::Saga, spread(), Keys::None).await?];
        let cases = [
            (ONE_SKU, shop, Mode::Saga, Shape { skus: 1, ..spread() }, Keys::None),
            (ONE_CUSTOMER, shop, Mode::Saga, Shape { customers: 1, ..spread() }, Keys::None),
            (KEYED, shop, Mode::Saga, spread(), Keys::Fresh),
            (SAGA, shop, Mode::Saga, spread(), Keys::None),
            (DECLINED, shop, Mode::Saga, Shape { declined: 0.3, ..spread() }, Keys::None),
            (OUTBOX, shop, Mode::Outbox, spread(), Keys::None),
            (MQ, shop, Mode::Mq, spread(), Keys::None),
            (SAGA, shop, Mode::Saga, spread(), Keys::None),
            (SAGA_UNBATCHED, unbatched, Mode::Saga, spread(), Keys::None),
            (TCC, shop, Mode::Tcc, spread(), Keys::None),
            (TCC_UNBATCHED, unbatched, Mode::Tcc, spread(), Keys::None),
            (XA, shop, Mode::Xa, spread(), Keys::None),
        ];
        let mut most_mb: f64 = 0.0;
        for (name, shop, mode, shape, keys) in cases {
            self.bar.set_message(name);
            let rate = self.flat_out(shop, mode, shape, keys).await?;
            if name == SAGA {
                sagas.push(rate)
            } else {
                self.figures.add(name, rate)
            }
            most_mb = wide::role_usage(batched)?.into_iter().map(|(mb, _)| mb).fold(most_mb, f64::max);
        }
        let mut one_in_a_hundred = [Mode::Saga; 100];
        one_in_a_hundred[0] = Mode::Xa;
        self.figures.add(WITH_XA, self.mixed(shop, &one_in_a_hundred, spread(), Keys::None).await?);
        let peak = Spread(sagas).median();
        self.figures.add(SAGA, peak);
        self.figures.add(MEMORY, most_mb);

        let half = self.saga_at(shop, Pace::Rate(peak / 2.0), self.duration).await?.committed;
        self.figures.add(HALF_P50, half.p50_ms);
        self.figures.add(HALF_P99, half.p99_ms);
        // With one client the two run the same code, so they alternate in short turns to cancel drift.
        let mut alone = [Spread::default(), Spread::default()];
        for turn in 0..12 {
            let summary = self.saga_at([shop, unbatched][turn % 2], Pace::Clients(1), self.duration / 12).await?;
            alone[turn % 2].0.push(summary.committed.p50_ms);
        }
        self.figures.add(ALONE, alone[0].median());
        self.figures.add(ALONE_UNBATCHED, alone[1].median());
        Ok(())
    }

    /// Orders a second that were committed, or declined as they were meant to be.
    async fn flat_out(&self, shop: &Shop, mode: Mode, shape: Shape, keys: Keys) -> anyhow::Result<f64> {
        self.mixed(shop, &[mode], shape, keys).await
    }

    /// The same, with `modes` in turn.
    async fn mixed(&self, shop: &Shop, modes: &[Mode], shape: Shape, keys: Keys) -> anyhow::Result<f64> {
        let workload =
            Workload { keys, ..Workload::new(&Orders::create(shop, shape).await?, modes, Pace::Clients(CLIENTS)) };
        let summary = workload.lasting(self.duration).run(shop).await?;
        summary.ensure_all_answered()?;
        let declined = summary.reasons.get(txshop_types::refusal::INSUFFICIENT_FUNDS).copied().unwrap_or_default();
        Ok((summary.committed.count + declined) as f64 / summary.seconds)
    }

    async fn saga_at(&self, shop: &Shop, pace: Pace, duration: Duration) -> anyhow::Result<Summary> {
        Workload::new(&Orders::create(shop, Shape::default()).await?, &[Mode::Saga], pace)
            .lasting(duration)
            .run(shop)
            .await
    }

    async fn warm_up(&self, shop: &Shop) -> anyhow::Result<()> {
        self.saga_at(shop, Pace::Clients(CLIENTS), self.duration / 3).await.map(drop)
    }
}
