//! The coordinator takes orders, logs them, and drives each to its end in the mode that it asked for.
//!
//! Start with `modes`: one short file for each protocol. The rest is what they stand on.

mod api;
mod audit;
mod broker;
mod console;
mod driver;
mod flow;
mod in_flight;
mod log;
mod modes;
mod open_order;
mod recovery;
mod retention;
mod waves;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use clap::Args;
use sqlx::migrate::Migrator;
use tokio_util::sync::CancellationToken;
use txshop_runtime::{
    batcher::cores,
    db::Database,
    guard::Guard,
    options::{DEFAULT_PORT, RoleOptions},
    server::{Server, stop_signal},
    status::{Readiness, Status},
};
use txshop_wire::Role;
use utoipa::openapi::OpenApi;
use uuid::Uuid;

pub use flow::check_flow_file;

use crate::{broker::Broker, flow::Flows, in_flight::InFlight, log::Log, waves::Waves};

static MIGRATIONS: Migrator = sqlx::migrate!("../migrations/coordinator");

/// How long orders may take to finish after SIGTERM. Another coordinator adopts the rest.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

#[derive(Args, Clone, Debug)]
pub struct CoordinatorOptions {
    /// A TOML file that lists the participants of an order [default: stock, order, payment]
    #[arg(long, env = "TXSHOP_FLOW", value_name = "FILE")]
    pub flow: Option<PathBuf>,
    /// Orders beyond this many unfinished ones get a 503. Large and unbatched orders count for more
    #[arg(long, env = "TXSHOP_MAX_IN_FLIGHT", default_value_t = 4096, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub max_in_flight: u32,
    /// How long a finished order keeps its timeline
    #[arg(long, env = "TXSHOP_KEEP_TIMELINES", default_value = "7days", value_name = "DURATION")]
    pub keep_timelines: humantime::Duration,
}

struct Coordinator {
    /// New at each start.
    id: Uuid,
    database: Database,
    log: Log,
    flows: Flows,
    in_flight: InFlight,
    waves: Waves,
    broker: Broker,
    readiness: Readiness,
    /// Tells waiting clients that they will not hear the end from this process.
    stopping: CancellationToken,
    /// A full audit reads everything, so they take turns.
    audit_turn: tokio::sync::Mutex<()>,
    lab: bool,
}

/// Runs a coordinator until it is told to stop. `forwarded` describes the product and account routes.
pub async fn serve(options: &RoleOptions, own: &CoordinatorOptions, forwarded: OpenApi) -> anyhow::Result<()> {
    let (role, stop) = (Role::Coordinator, stop_signal()?);
    let options = &with_own_url(options)?;
    let guard = Guard::new(role, options, api::audience_of)?;
    let database = Database::open(&options.database_url.0, role)?;
    let status = Status::new(&database)?;
    let (id, max_batch) = (Uuid::new_v4(), usize::from(options.tuning.max_batch));
    let coordinator = Arc::new(Coordinator {
        id,
        log: Log::new(&database, id, max_batch),
        flows: Flows::new(own.flow.as_deref(), options)?,
        in_flight: InFlight::new(own.max_in_flight, max_batch),
        waves: Waves::new(cores()),
        broker: Broker::new(&database, options)?,
        readiness: status.readiness.clone(),
        stopping: CancellationToken::new(),
        audit_turn: tokio::sync::Mutex::default(),
        lab: options.lab,
        database,
    });
    let router = status.complete(role, api::routes(Arc::clone(&coordinator), forwarded)).merge(console::routes());
    let server = Server::bind(role, options, guard, status.readiness.clone(), router)?;

    let life = async {
        tokio::select! {
            result = coordinator.work(*own.keep_timelines) => result?,
            () = async { stop.await; coordinator.drain().await } => {}
        }
        coordinator.stopping.cancel();
        recovery::give_up_lease(&coordinator).await;
        Ok(())
    };
    server.serve_during(life).await
}

impl Coordinator {
    async fn work(self: &Arc<Self>, keep_timelines: Duration) -> anyhow::Result<()> {
        self.database.migrate(&[&MIGRATIONS]).await?;
        self.flows.store_current(&self.database.pool).await?;
        self.broker.queue.start();
        self.readiness.open();
        tokio::join!(
            recovery::keep_lease_and_adopt(self),
            broker::check_back_forever(self),
            retention::purge_forever(&self.database.pool, keep_timelines),
        );
        Ok(())
    }

    async fn drain(&self) {
        self.readiness.drain();
        if tokio::time::timeout(DRAIN_LIMIT, self.in_flight.emptied()).await.is_err() {
            tracing::info!("leaving {} unfinished orders to the next coordinator", self.in_flight.len());
        }
    }
}

/// The broker delivers a chain's last message to this very process.
fn with_own_url(options: &RoleOptions) -> anyhow::Result<RoleOptions> {
    let host = if options.host.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { options.host };
    let mut options = options.clone();
    options.peers.coordinator_url =
        vec![format!("http://{}", SocketAddr::new(host, options.port.unwrap_or(DEFAULT_PORT))).parse()?];
    Ok(options)
}
