//! `txshop compare`: the same orders through each mode, under five kinds of trouble.

mod chart;
mod findings;
mod metric;
mod observe;
mod outage;
mod render;
mod scenarios;

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use clap::{Args, ValueEnum, builder::BoolishValueParser, value_parser};
use indicatif::ProgressBar;
use serde::Serialize;
use sqlx::PgPool;
use txshop_wire::{Mode, NewOrder};

use self::metric::Metric;
use crate::{
    machine, output,
    own_shop::OwnShop,
    say,
    shop::{Common, OptionalAddress, Shop},
    spread::Spread,
    workload::read_orders,
};

#[derive(Args, Debug)]
pub struct Options {
    /// Where report.html, report.md and report.json go
    #[arg(long, env = "TXSHOP_OUT", default_value = "report", value_name = "DIR")]
    out: PathBuf,
    /// One short run of each scenario, in under 40 s, instead of about 7 minutes
    #[arg(long, env = "TXSHOP_QUICK", value_parser = BoolishValueParser::new())]
    quick: bool,
    /// Only these modes, comma-separated [default: the five safe ones, and none on the flaky network]
    #[arg(long, env = "TXSHOP_MODES", value_delimiter = ',')]
    modes: Vec<Mode>,
    /// Only these scenarios, comma-separated
    #[arg(long, env = "TXSHOP_SCENARIO", value_delimiter = ',')]
    scenario: Vec<Scenario>,
    /// Take the baskets for steady load and the flaky network from this file of order bodies
    #[arg(long, env = "TXSHOP_REPLAY", value_name = "FILE")]
    replay: Option<PathBuf>,
    /// How often each measurement is made [default: 3, or 1 with --quick]
    #[arg(long, env = "TXSHOP_REPEATS", value_name = "N", value_parser = value_parser!(u8).range(1..))]
    repeats: Option<u8>,
    #[command(flatten)]
    address: OptionalAddress,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Scenario {
    Steady,
    FlashSale,
    SlowPayment,
    Flaky,
    Outage,
}

/// One condition within a scenario, such as a share of declined payments.
#[derive(Serialize)]
struct Setting {
    scenario: Scenario,
    name: String,
    /// The figure that this scenario varies, for its chart.
    level: f64,
    modes: BTreeMap<Mode, BTreeMap<Metric, Spread>>,
    /// Steady load only: committed orders a second and p99 in ms, at each rising rate.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    curves: BTreeMap<Mode, Vec<(Spread, Spread)>>,
}

#[derive(Default, Serialize)]
struct Results {
    settings: Vec<Setting>,
    audits: u64,
    failed_audits: Vec<String>,
    /// What could not be measured, and why.
    omissions: Vec<String>,
    /// On a shop that others use too, unfinished orders may be theirs.
    #[serde(skip)]
    must_settle: bool,
}

#[derive(Serialize)]
struct Report {
    command: String,
    date: String,
    machine: String,
    repeats: u8,
    seconds: f64,
    /// As a share of one core.
    generator_cpu: f64,
    advice: Vec<findings::Advice>,
    findings: BTreeMap<Scenario, Vec<String>>,
    #[serde(flatten)]
    results: Results,
}

/// A shop to measure on.
struct Venue {
    shop: Shop,
    own: Option<OwnShop>,
    postgres: Option<PgPool>,
}

/// What every scenario needs to know.
struct Trial {
    venue: Venue,
    unbatched: Option<Venue>,
    modes: Vec<Mode>,
    /// Whether the flaky network adds mode `none`.
    with_control: bool,
    replay: Option<Arc<Vec<NewOrder>>>,
    quick: bool,
    seed: u64,
    bar: ProgressBar,
}

impl Venue {
    async fn start(arguments: &[&str]) -> anyhow::Result<Self> {
        let own = OwnShop::start(arguments).await?;
        Ok(Self { shop: own.shop.clone(), postgres: Some(own.database("postgres")?), own: Some(own) })
    }
}

impl Results {
    fn setting(&mut self, scenario: Scenario, name: &str, level: f64) -> &mut Setting {
        let known = self.settings.iter().position(|setting| setting.scenario == scenario && setting.name == name);
        let index = known.unwrap_or_else(|| {
            self.settings.push(Setting {
                scenario,
                name: name.into(),
                level,
                modes: BTreeMap::new(),
                curves: BTreeMap::new(),
            });
            self.settings.len() - 1
        });
        &mut self.settings[index]
    }

    fn of(&self, scenario: Scenario) -> impl DoubleEndedIterator<Item = &Setting> + Clone {
        self.settings.iter().filter(move |setting| setting.scenario == scenario)
    }

    /// Waits for the newest `orders` to settle, audits them, and gives how many were damaged.
    async fn audit(&mut self, shop: &Shop, orders: u64, what: &str) -> anyhow::Result<u64> {
        let audit = shop.audit_at_rest(u16::try_from(orders.max(1)).ok(), Duration::from_secs(30)).await?;
        self.audits += 1;
        self.failed_audits.extend(audit.violations.first().map(|finding| format!("{what}: {}", finding.detail)));
        if self.must_settle && audit.settling > 0 {
            self.failed_audits.push(format!("{what}: {} orders or messages never settled", audit.settling));
        }
        Ok(audit.violation_count + audit.unprotected_count)
    }
}

impl Setting {
    fn record(&mut self, mode: Mode, values: impl IntoIterator<Item = (Metric, f64)>) {
        for (metric, value) in values {
            self.modes.entry(mode).or_default().entry(metric).or_default().0.push(value);
        }
    }

    fn get(&self, mode: Mode, metric: Metric) -> Option<&Spread> {
        self.modes.get(&mode)?.get(&metric)
    }
}

pub async fn run(options: Options) -> anyhow::Result<bool> {
    fs::create_dir_all(&options.out).with_context(|| format!("cannot create {}", options.out.display()))?;
    let (started, repeats) = (Instant::now(), options.repeats.unwrap_or(if options.quick { 1 } else { 3 }));
    let wanted = |scenario: &&Scenario| options.scenario.is_empty() || options.scenario.contains(scenario);
    let scenarios: Vec<Scenario> = Scenario::value_variants().iter().filter(wanted).copied().collect();
    let mut trial = prepare(&options, &scenarios).await?;
    trial.bar.set_length(u64::from(repeats) * scenarios.len() as u64);

    let mut results = Results { must_settle: trial.venue.own.is_some(), ..Results::default() };
    if trial.venue.own.is_none() {
        results.omissions.push(
            "Batching off, commits an order and the outages need a shop of compare's own: leave --url out.".into(),
        );
    }
    scenarios::drop_modes_that_cannot_commit(&mut trial, &mut results).await?;
    scenarios::warm_up(&trial).await?;
    for _ in 0..repeats {
        for scenario in &scenarios {
            scenarios::run(*scenario, &trial, &mut results).await?;
            trial.bar.inc(1);
        }
        // No mode always runs first, or always on the fullest tables.
        trial.modes.rotate_left(1);
        trial.seed += 1;
    }
    for venue in [Some(&trial.venue), trial.unbatched.as_ref()].into_iter().flatten() {
        results.audit(&venue.shop, u64::MAX, "the whole shop").await?;
    }
    trial.bar.finish_and_clear();

    let seconds = started.elapsed().as_secs_f64();
    let report = Report {
        command: command_line(),
        date: chrono::Utc::now().date_naive().to_string(),
        machine: machine::describe() + if trial.venue.own.is_some() { "" } else { " (the generator's machine)" },
        repeats,
        seconds,
        generator_cpu: machine::own_cpu_seconds() / seconds,
        advice: findings::advice(&results),
        findings: findings::by_scenario(&results),
        results,
    };
    let files = [
        ("html", render::html(&report)?),
        ("md", render::markdown(&report)),
        ("json", serde_json::to_string_pretty(&report)?),
    ];
    for (extension, text) in files {
        let path = options.out.join(format!("report.{extension}"));
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    if options.common.json {
        output::json(&report)?;
    } else {
        say!(
            "{}\nThe report is {}, beside its Markdown and JSON.",
            render::text(&report),
            options.out.join("report.html").display()
        );
    }
    Ok(report.results.failed_audits.is_empty())
}

async fn prepare(options: &Options, scenarios: &[Scenario]) -> anyhow::Result<Trial> {
    let replay = options.replay.as_deref().map(read_orders).transpose()?;
    let (venue, unbatched) = match &options.address.url {
        Some(url) => (
            Venue { shop: Shop::new(vec![url.clone()], options.common.token.clone())?, own: None, postgres: None },
            None,
        ),
        None if scenarios.contains(&Scenario::Steady) => {
            let (batched, unbatched) = tokio::try_join!(Venue::start(&[]), Venue::start(&["--max-batch=1"]))?;
            (batched, Some(unbatched))
        }
        None => (Venue::start(&[]).await?, None),
    };
    let available = venue.shop.abilities().await?.modes;
    let is_wanted = |mode: &Mode| {
        if options.modes.is_empty() {
            *mode != Mode::None && available.contains(mode)
        } else {
            options.modes.contains(mode)
        }
    };
    let modes: Vec<Mode> = Mode::ALL.iter().copied().filter(is_wanted).collect();
    venue
        .shop
        .require(&modes, scenarios.iter().any(|scenario| matches!(scenario, Scenario::SlowPayment | Scenario::Flaky)))
        .await?;
    let with_control = available.contains(&Mode::None) && !modes.contains(&Mode::None);
    Ok(Trial { venue, unbatched, modes, with_control, replay, quick: options.quick, seed: 1, bar: output::progress(0) })
}

/// The report is made to be passed around, so the token stays out of it.
fn command_line() -> String {
    let (mut words, mut arguments) = (vec!["txshop".to_owned()], std::env::args().skip(1));
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--token" => drop(arguments.next()),
            other if other.starts_with("--token=") => {}
            _ => words.push(argument),
        }
    }
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
}
