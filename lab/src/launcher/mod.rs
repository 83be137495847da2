//! `txshop up`: a private Postgres and the four roles, each its own process, restarted when it dies.

mod binaries;
mod data_dir;
mod network;
mod pair;
mod ports;
mod postgres;
mod provision;
mod supervisor;

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::Context;
use clap::{Args, builder::BoolishValueParser};
use nix::sys::signal::Signal;
use sqlx::PgConnection;
use tokio::process::Command;
use txshop_runtime::{db::parse_url, peer::Secret};
use txshop_server::{
    broker::Broker,
    guard::check_token,
    options::{BrokerOption, DEFAULT_PORT, Port, Tuning},
    server::stop_signal,
    telemetry::{LogFormat, LogOptions},
};
use txshop_types::Role;

pub use binaries::Source;
pub use data_dir::{Part, RunFile};
pub use pair::Pair;
pub use ports::{claim_port, claim_twenty_ports};

use self::{
    data_dir::DataDir,
    ports::Layout,
    supervisor::{Output, Plan, Supervisor},
};
use crate::{arguments, http::client_for, say};

#[derive(Args, Clone, Debug)]
#[group(id = "up")]
pub struct Options {
    /// Where the databases and run.json are kept
    #[arg(long, env = "TXSHOP_DATA_DIR", default_value = ".txshop", value_name = "DIR")]
    data_dir: PathBuf,
    /// The coordinator's port. The services take the next three, and Postgres P+9. 0 picks free ones [default: 8080]
    #[arg(long, env = "TXSHOP_PORT", value_name = "P")]
    port: Option<Port>,
    /// The coordinator's address. Beyond loopback it needs --token
    #[arg(long, env = "TXSHOP_HOST", default_value = "127.0.0.1")]
    host: IpAddr,
    /// How many coordinators. The extra ones listen on P+4 onwards
    #[arg(long, env = "TXSHOP_COORDINATORS", default_value_t = 1, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=6))]
    coordinators: u16,
    /// Make clients send this bearer token. The roles get another of their own
    #[arg(long, env = "TXSHOP_TOKEN", hide_env_values = true)]
    token: Option<Secret>,
    /// Names besides localhost by which the shop is reached when it has no token, such as a proxy's
    #[arg(long, env = "TXSHOP_ALLOWED_HOSTS", value_name = "NAMES")]
    allowed_hosts: Option<String>,
    /// Refuse X-Tx-Fault and mode none
    #[arg(long, env = "TXSHOP_NO_LAB", value_parser = BoolishValueParser::new())]
    no_lab: bool,
    /// A flow's TOML file, or a directory of them. It may be given several times
    #[arg(long, env = "TXSHOP_FLOW", value_name = "FILE")]
    pub flow: Vec<PathBuf>,
    /// Run only the flows in --flow, with no order, stock or payment service
    #[arg(long, env = "TXSHOP_NO_SHOP", value_parser = BoolishValueParser::new(), requires = "flow")]
    no_shop: bool,
    /// Where participants reach the coordinator, for {{callback_url}} [default: its own address]
    #[arg(long, env = "TXSHOP_PUBLIC_URL", value_name = "URL")]
    public_url: Option<String>,
    /// Use this server instead of a private one. Its login must be able to create roles and databases
    #[arg(long, env = "TXSHOP_POSTGRES_URL", hide_env_values = true, value_name = "URL")]
    postgres_url: Option<Secret>,
    /// What the names of the four databases and logins start with
    #[arg(long, env = "TXSHOP_DATABASE_PREFIX", default_value = "txshop", value_name = "NAME")]
    #[arg(value_parser = provision::prefix)]
    database_prefix: String,
    /// Add this to every round trip: a client's, between the roles, and to Postgres. It takes the ports up to P+19
    #[arg(long, env = "TXSHOP_LATENCY", default_value = "0", value_name = "TIME", value_parser = arguments::latency)]
    latency: Duration,
    /// Also stop when standard input ends, so as not to outlive the program that started this
    #[arg(long, env = "TXSHOP_STOP_WITH_STDIN", value_parser = BoolishValueParser::new())]
    stop_with_stdin: bool,
    #[command(flatten)]
    broker: BrokerOption,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    tuning: Tuning,
    #[command(flatten)]
    logs: LogOptions,
}

impl Options {
    /// The first coordinator's.
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.host, Port::or(self.port, DEFAULT_PORT))
    }
}

pub async fn up(options: Options) -> anyhow::Result<()> {
    let (signalled, mut stdin, mut nowhere) = (stop_signal()?, tokio::io::stdin(), tokio::io::sink());
    let mut stop = Box::pin(async {
        tokio::select! {
            () = signalled => {}
            _ = tokio::io::copy(&mut stdin, &mut nowhere), if options.stop_with_stdin => {}
        }
    });
    options.logs.filter()?;
    options.token.iter().try_for_each(check_token)?;
    anyhow::ensure!(
        options.host.is_loopback() || options.token.is_some(),
        "refusing to listen on {} without --token",
        options.host
    );
    if let Some(url) = options.broker.url() {
        anyhow::ensure!(!options.no_shop, "--broker is for a shop, so not for --no-shop");
        Broker::new(url, Role::message_routes())?.check().await?;
    }
    let dir = DataDir::open(&options.data_dir)?;
    let mut supervisor = Supervisor::new(dir.run_file())?;
    let result = tokio::select! {
        result = start(&options, &dir, &mut supervisor) => result,
        () = &mut stop => return supervisor.stop().await,
    };
    if result.is_ok() {
        stop.await;
    }
    supervisor.stop().await.and(result.map(drop))
}

/// Gives the connection that holds the claim on the databases.
async fn start(options: &Options, dir: &DataDir, supervisor: &mut Supervisor) -> anyhow::Result<PgConnection> {
    let wanted = options.address().port();
    let more = Layout { options, port: wanted }.listens_at(9);
    anyhow::ensure!(
        wanted <= u16::MAX - more,
        "--port must be {} at most, since the shop takes the next {more} as well",
        u16::MAX - more
    );
    let port = ports::choose(wanted, dir.was_left_running, |port| Layout { options, port }.addresses()).await?;
    let layout = Layout { options, port };
    let server_url = match &options.postgres_url {
        Some(url) => parse_url(&url.0).context("--postgres-url")?,
        None => postgres::start(&options.source, dir, layout.postgres_port(), supervisor).await?,
    };
    let mut admin = provision::claim(&server_url, &options.database_prefix).await?;
    let databases =
        provision::databases(&mut admin, &server_url, &options.database_prefix, layout.roles(), dir).await?;

    let mut delayed = databases.clone();
    if !options.latency.is_zero() {
        supervisor.start("network".into(), network::plan(&layout, &server_url, &mut delayed)?)?;
    }

    // The services come first, so that a coordinator that says it is ready can really take an order.
    for roles in [&Role::SERVICES[..], &[Role::Coordinator]] {
        let mut urls = Vec::new();
        for &role in roles.iter().filter(|role| layout.roles().contains(role)) {
            for (index, port) in layout.ports(role).into_iter().enumerate() {
                let name = if index == 0 { role.to_string() } else { format!("{role}-{}", index + 1) };
                let mut plan = plan(&layout, dir, role, port, delayed[&role].as_str())?;
                plan.part.database_url = databases[&role].to_string();
                supervisor.start(name, plan)?;
                urls.push(layout.url(role, port));
            }
        }
        supervisor.unless_one_fails(all_ready(&urls)).await??;
    }

    let url = layout.url(Role::Coordinator, port);
    let authorization = if options.token.is_some() { " -H \"Authorization: Bearer $TXSHOP_TOKEN\"" } else { "" };
    say!(
        "txshop is up at {url}, which is also its console. Ctrl-C stops it; data stays in {}.\n",
        options.data_dir.display()
    );
    if options.no_shop {
        say!("  curl {url}/flows{authorization}\n");
        return Ok(admin);
    }
    say!(
        r#"  curl {url}/orders{authorization} -H 'X-Tx-Mode: saga' -d '{{"customer":"alice","items":[{{"sku":"book","quantity":2}}]}}'"#
    );
    say!();
    Ok(admin)
}

/// Settings travel in the environment, where other users cannot read the secrets among them.
fn plan(layout: &Layout, dir: &DataDir, role: Role, port: u16, database_url: &str) -> anyhow::Result<Plan> {
    let options = layout.options;
    let service_token = options.token.as_ref().map(|_| dir.secret_for("service token"));
    let client_token = options.token.as_ref().filter(|_| role == Role::Coordinator).map(|token| token.0.clone());
    let settings = [
        ("DATABASE_URL", Some(database_url.to_owned())),
        ("POSTGRES_URL", None),
        ("HOST", Some(layout.listens_on(role).to_string())),
        ("PORT", Some(layout.listens_at(port).to_string())),
        ("ALLOWED_HOSTS", options.allowed_hosts.clone()),
        ("NO_SHOP", Some(options.no_shop.to_string())),
        // A call must have the same body from every coordinator.
        ("PUBLIC_URL", Some(options.public_url.clone().unwrap_or(layout.url(Role::Coordinator, layout.port)))),
        ("LAB", Some((!options.no_lab).to_string())),
        ("SEED_DATA", Some(true.to_string())),
        ("TOKEN", client_token),
        ("SERVICE_TOKEN", service_token.clone()),
        ("BROKER", options.broker.url().map(|url| url.0.clone())),
        ("MAX_BATCH", Some(options.tuning.max_batch.to_string())),
        ("OUTBOX_POLL_MS", options.tuning.outbox_poll_ms.map(|ms| ms.to_string())),
        ("LOG", options.logs.log.clone()),
        ("LOG_FORMAT", Some(options.logs.log_format.to_string())),
    ];
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(["serve", role.as_str()])
        .args(options.flow.iter().flat_map(|flow| ["--flow".as_ref(), flow.as_os_str()]));
    for (name, value) in settings {
        match value {
            Some(value) => command.env(format!("TXSHOP_{name}"), value),
            None => command.env_remove(format!("TXSHOP_{name}")),
        };
    }
    for peer in Role::ALL {
        let urls: Vec<String> = layout.ports(peer).into_iter().map(|port| layout.url(peer, port)).collect();
        command.env(format!("TXSHOP_{}_URL", peer.as_str().to_uppercase()), urls.join(","));
    }
    Ok(Plan {
        command,
        part: Part {
            pid: 0,
            url: Some(layout.url(role, port)),
            database_url: database_url.to_owned(),
            token: service_token.filter(|_| role != Role::Coordinator),
        },
        output: if matches!(options.logs.log_format, LogFormat::Text) { Output::Labelled } else { Output::AsItIs },
        stop_with: Signal::SIGTERM,
        // A coordinator needs the services in order to drain.
        stop_rank: u8::from(role != Role::Coordinator),
        false_starts_allowed: 0,
    })
}

async fn all_ready(urls: &[String]) -> anyhow::Result<()> {
    let client = client_for(&[]).build()?;
    for url in urls {
        while !client.get(format!("{url}/readyz")).send().await.is_ok_and(|response| response.status().is_success()) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    Ok(())
}
