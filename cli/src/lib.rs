//! Arguments and wiring.

use std::{
    ffi::OsString,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Args, Parser};
use tokio::runtime::{Builder, Runtime};
use txshop_common::{ShopService, options::ShopOptions};
use txshop_coordinator::{CoordinatorOptions, describe_flows};
use txshop_lab::{audit, bench, chaos, compare, delay, demo, interrupt, launcher, load, probe, verify};
use txshop_order::Orders;
use txshop_payment::Payment;
use txshop_server::telemetry::{self, LogOptions};
use txshop_shop::OrderFlow;
use txshop_stock::Stock;
use txshop_types::Role;

#[cfg(not(feature = "jemalloc"))]
use mimalloc::MiMalloc as Allocator;
#[cfg(feature = "jemalloc")]
use tikv_jemallocator::Jemalloc as Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// One order flow as TCC, Saga, XA, an outbox and a transactional message. With no command, it runs `up`.
#[derive(Parser)]
#[command(name = "txshop", version, max_term_width = 110)]
enum Command {
    /// Start a whole shop: Postgres, the coordinator and the three services
    Up(launcher::Options),
    /// Run one role, as Compose or Kubernetes does
    Serve(Box<Serve>),
    /// Check a flow's file, and print its steps. It calls nothing
    Check {
        /// Files, or directories of them
        #[arg(required = true, value_name = "FILE")]
        flows: Vec<PathBuf>,
    },
    /// Send orders to a shop, time them, and audit the result
    Load(load::Options),
    /// Measure the modes against each other, and write a report to choose from
    Compare(compare::Options),
    /// A narrated tour of each mode failing and recovering
    Demo(demo::Options),
    /// Kill, pause and cut off a shop's parts under load, and then check that nothing was lost
    Chaos(chaos::Options),
    /// Check your own TCC or Saga endpoints, or a consumer of messages, against a model of the barrier
    Verify(verify::Options),
    /// Measure txshop's speed against its baselines
    Bench(bench::Options),
    /// Check that every order, product and account adds up
    Audit(audit::Options),
    /// Exit with 0 if the role on this machine is ready, as a container's health check
    Probe(probe::Options),
    /// The slow network of `up --latency`
    #[command(hide = true)]
    Delay(delay::Options),
    /// One step of the flow of `bench --flows`
    #[command(hide = true)]
    Participant(bench::participant::Options),
}

#[derive(Args)]
struct Serve {
    role: Role,
    #[command(flatten)]
    options: ShopOptions,
    #[command(flatten)]
    logs: LogOptions,
    #[command(flatten, next_help_heading = "Coordinator")]
    coordinator: CoordinatorOptions,
}

pub fn main() -> ExitCode {
    let command = Command::parse_from(with_default_command(std::env::args_os().collect()));
    // A build must be able to tell a fault that `verify` found from a `verify` that could not run.
    let could_not_run = if matches!(command, Command::Verify(_)) { 2 } else { 1 };
    match run(command) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(could_not_run)
        }
    }
}

/// Were `up`'s options those of the program itself, every other command would read their variables too.
fn with_default_command(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let is_for_up = arguments
        .get(1)
        .and_then(|first| first.to_str())
        .is_none_or(|first| first.starts_with('-') && !matches!(first, "-h" | "--help" | "-V" | "--version"));
    if is_for_up {
        arguments.insert(arguments.len().min(1), "up".into());
    }
    arguments
}

/// A container's health check shares the environment of its first process, but not its arguments.
fn served_by_first_process() -> Option<SocketAddr> {
    let line = std::fs::read_to_string("/proc/1/cmdline").ok()?;
    let words = line.split_terminator('\0').skip_while(|word| !Path::new(word).ends_with("txshop"));
    let arguments = Some(words.map(OsString::from).collect::<Vec<_>>()).filter(|words| !words.is_empty())?;
    match Command::try_parse_from(with_default_command(arguments)).ok()? {
        Command::Serve(serve) => Some(serve.options.address(serve.role)),
        Command::Up(options) => Some(options.address()),
        _ => None,
    }
}

/// Says whether the command's checks passed.
fn run(command: Command) -> anyhow::Result<bool> {
    txshop_runtime::client::install_crypto();
    let runtime = runtime()?;
    let passed = match command {
        Command::Up(options) => {
            describe_flows(&OrderFlow, &options.flow)?;
            runtime.block_on(launcher::up(options)).map(|()| true)
        }
        Command::Serve(serve) => {
            let _telemetry = telemetry::init(serve.role.as_str(), &serve.logs)?;
            runtime.block_on(serve.run()).map(|()| true)
        }
        Command::Check { flows } => describe_flows(&OrderFlow, &flows).map(|text| {
            txshop_lab::say!("{}", text.trim_end());
            true
        }),
        Command::Load(options) => runtime.block_on(interrupt::gently(async |stop| load::run(options, stop).await)),
        Command::Compare(options) => runtime.block_on(interrupt::at_once(compare::run(options))),
        Command::Demo(options) => runtime.block_on(interrupt::at_once(demo::run(options))),
        Command::Chaos(options) => runtime.block_on(interrupt::gently(async |stop| chaos::run(options, stop).await)),
        Command::Verify(options) => runtime.block_on(verify::run(options)),
        Command::Bench(options) => runtime.block_on(interrupt::at_once(bench::run(options))),
        Command::Audit(options) => runtime.block_on(audit::run(options)),
        Command::Delay(options) => runtime.block_on(delay::run(options)),
        Command::Participant(options) => runtime.block_on(bench::participant::run(options)),
        Command::Probe(options) => runtime.block_on(probe::run(options, served_by_first_process())),
    };
    runtime.shutdown_background();
    passed
}

/// A role shares its machine with three others and Postgres. On few cores, one thread each is fastest.
fn runtime() -> std::io::Result<Runtime> {
    match std::thread::available_parallelism().map_or(1, |cores| cores.get() / 4) {
        0 | 1 => Builder::new_current_thread().enable_all().build(),
        threads => Builder::new_multi_thread().worker_threads(threads.min(4)).enable_all().build(),
    }
}

impl Serve {
    async fn run(&self) -> anyhow::Result<()> {
        match self.role {
            Role::Order => txshop_common::serve(Orders, &self.options).await,
            Role::Stock => txshop_common::serve(Stock::default(), &self.options).await,
            Role::Payment => txshop_common::serve(Payment::default(), &self.options).await,
            Role::Coordinator => {
                let forwarded = Stock::routes().merge(Payment::routes()).into_openapi();
                txshop_shop::serve(self.options.node(self.role)?, &self.coordinator, forwarded).await
            }
        }
    }
}
