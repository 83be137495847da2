//! The coordinator logs each transaction, and drives it to its end in the mode that it asked for. It does not know
//! what a transaction is about: an [`Application`] says that.
//!
//! Start with `modes`, which has one short file for each protocol. A transaction goes one way through the modules:
//! `submit`, `modes`, `driver`, and from there to the `log` and to the participants of its `flow`.

mod api;
mod application;
mod commands;
mod driver;
mod faults;
mod flow;
mod in_flight;
mod inbox;
mod log;
mod meters;
mod modes;
mod notify;
mod outboxes;
mod pacing;
mod progress;
mod query;
mod recovery;
mod retention;
#[cfg(test)]
mod simulation;
mod stuck;
mod submit;
mod transaction;
mod view;
mod waiting;
mod wiring;
mod xa_slots;

use std::{path::PathBuf, sync::Arc, time::Duration};

use clap::Args;
use sqlx::migrate::Migrator;
use tokio::sync::Notify;
use txshop_outbox::Broker;
use txshop_protocol::Mode;
use txshop_runtime::{batcher::cores, peer::http_url};
use txshop_server::{
    guard::Audience,
    messages,
    node::Node,
    options::local_url,
    server::{Server, stop_signal},
    status::Status,
};
use url::Url;
use utoipa_axum::router::OpenApiRouter;
use uuid::Uuid;

pub use crate::{
    api::{answer_start, audience_of},
    application::{Application, Facts, Outputs},
    flow::{Definition, Entry, Http, OwnBody, Span, call_id, describe_flows},
    log::{Among, Filter},
    submit::Request,
    view::View,
};
use crate::{
    driver::{Decorator, Driver, Engine},
    flow::Flows,
    in_flight::InFlight,
    log::PostgresLog,
    meters::Meters,
    outboxes::Outboxes,
    pacing::Pacer,
    transaction::Transaction,
    waiting::Waiting,
    wiring::Wiring,
};

static MIGRATIONS: Migrator = sqlx::migrate!("../migrations/coordinator");

/// How long transactions may take to finish after SIGTERM. Another coordinator adopts the rest.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

#[derive(Args, Clone, Debug)]
pub struct CoordinatorOptions {
    /// A flow's TOML file, or a directory of them. It may be given several times
    #[arg(long, env = "TXSHOP_FLOW", value_name = "FILE")]
    pub flow: Vec<PathBuf>,
    /// Where participants reach this coordinator, for {{callback_url}} [default: its own address]
    #[arg(long, env = "TXSHOP_PUBLIC_URL", value_name = "URL", value_parser = http_url)]
    pub public_url: Option<Url>,
    /// Requests beyond this many unfinished transactions get a 503. Large and unbatched ones count for more
    #[arg(long, env = "TXSHOP_MAX_IN_FLIGHT", default_value_t = 4096, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub max_in_flight: u32,
    /// How long a finished transaction keeps its timeline
    #[arg(long, env = "TXSHOP_KEEP_TIMELINES", default_value = "7days", value_name = "DURATION")]
    pub keep_timelines: humantime::Duration,
    /// Delete finished transactions, their keys and the services' records of them after this long [default: never]
    #[arg(long, env = "TXSHOP_KEEP_TRANSACTIONS", value_name = "DURATION", value_parser = retention::parse_keep)]
    pub keep_transactions: Option<Duration>,
}

pub struct Coordinator {
    pub node: Arc<Node>,
    pub flows: Arc<Flows>,
    pub waiting: Waiting,
    engine: Arc<Engine>,
    log: Arc<PostgresLog>,
    pacer: Pacer,
    broker: Broker,
    tick_now: Notify,
}

/// Runs a coordinator for `application` until it is told to stop. `routes` are those of its clients.
pub async fn serve(
    node: Arc<Node>,
    options: &CoordinatorOptions,
    application: &'static dyn Application,
    routes: impl FnOnce(&Arc<Coordinator>) -> OpenApiRouter,
    audience_of: fn(&str) -> Audience,
) -> anyhow::Result<()> {
    let (stop, status, max_batch) = (stop_signal()?, Status::new(&node)?, node.max_batch());
    let public_url = options.public_url.clone().map_or_else(|| local_url(node.address).parse(), Ok)?;
    let flows = Arc::new(Flows::new(application, &options.flow, public_url, &node)?);
    let log = Arc::new(PostgresLog::new(&node.database, Uuid::new_v4(), max_batch));
    let in_flight = InFlight::new(options.max_in_flight, max_batch);
    let brokered = Mode::ALL.iter().copied().filter(|mode| node.broker_of(*mode).is_some()).collect();
    let engine = Arc::new(Engine {
        outboxes: Outboxes::new(node.members().cloned().collect(), brokered),
        log: log.clone(),
        in_flight,
        xa_slots: Arc::default(),
        meters: Meters::new(application.noun()),
        recovered: Default::default(),
    });
    let mut broker = Broker::new(messages::relay(&node, node.peers.iter(), None));
    broker.producers = node.members().cloned().collect();
    let coordinator = Arc::new(Coordinator {
        node,
        flows,
        waiting: Waiting::new(),
        engine,
        log,
        pacer: Pacer::new(cores()),
        broker,
        tick_now: Notify::new(),
    });
    let router = status
        .complete(routes(&coordinator).merge(api::routes(&coordinator)).merge(inbox::routes(&coordinator).into()));
    let server = Server::bind(&coordinator.node, audience_of, router)?;

    let life = async {
        tokio::select! {
            result = coordinator.work(options) => result?,
            () = async { stop.await; coordinator.drain().await } => {}
        }
        coordinator.waiting.dismiss();
        recovery::give_up_lease(&coordinator).await;
        Ok(())
    };
    server.serve_during(life).await
}

impl Coordinator {
    fn driver(&self, tx: Arc<Transaction>) -> Driver {
        let has_faults = !tx.progress.lock().faults.is_empty();
        Driver {
            engine: Arc::clone(&self.engine),
            tx,
            decorator: has_faults.then_some(&faults::Injector as &dyn Decorator),
        }
    }

    async fn work(&self, options: &CoordinatorOptions) -> anyhow::Result<()> {
        self.node.set_up(&[&MIGRATIONS], &[]).await?;
        self.flows.store_current().await?;
        let mut wiring = Wiring::new(&self.node, &self.engine);
        wiring.check().await;
        self.broker.relay.start();
        notify::relay(&self.node.database, &self.log, &self.flows).start();
        self.node.readiness.open();
        tokio::join!(
            recovery::keep_lease_and_adopt(self),
            inbox::check_back_forever(self),
            messages::receive(&self.node, &self.broker.relay),
            retention::purge_forever(&self.node.database.pool, *options.keep_timelines),
            retention::forget_forever(&self.node, options.keep_transactions),
            stuck::watch(self),
            stuck::count_parked(self),
            wiring.watch(),
            self.node.watch_database(),
        );
        Ok(())
    }

    async fn drain(&self) {
        self.node.readiness.drain();
        if tokio::time::timeout(DRAIN_LIMIT, self.engine.in_flight.emptied()).await.is_err() {
            tracing::info!("leaving {} unfinished transactions to the next coordinator", self.engine.in_flight.len());
        }
    }
}
