//! Everything that order, stock and payment have in common, so that a service is only its rules and
//! its SQL: see [`Service`].
//!
//! A call goes from `routes` to a lane in `lanes`, and from there with its neighbours into one
//! `transaction`, where the `barrier` rules on it.

pub mod barrier;
mod books;
pub mod catalog;
mod chain;
mod holdings;
mod lanes;
mod ledger;
mod mq;
mod outbox;
mod routes;
mod service;
mod task;
mod transaction;
mod xa;

use std::sync::{Arc, atomic::AtomicU8};

use sqlx::migrate::Migrator;
use txshop_runtime::{
    db::{Connections, Database},
    guard::{Audience, Guard},
    options::RoleOptions,
    server::{Server, stop_signal},
    status::Status,
};

pub use holdings::{Holding, Holdings, HoldingsSql};
pub use service::{Contents, Service, required};

use crate::{holdings::Table, lanes::Lanes, mq::Producer, outbox::Outbox};

static MIGRATIONS: Migrator = sqlx::migrate!("../../migrations/participant");

/// A running service.
struct Participant {
    service: &'static dyn Service,
    database: Database,
    /// `None` for a service that has nothing to run out of.
    table: Option<Table>,
    outbox: Outbox,
    producer: Arc<Producer>,
    /// Resolving a prepared branch frees locks, so it must never queue behind calls that wait for them.
    xa_phase_two: Connections,
    /// How many more batches read the ledger first, because a repeated call was seen lately.
    wary_batches: AtomicU8,
    lab: bool,
}

/// Runs `service` until it is told to stop.
pub async fn serve(service: &'static dyn Service, options: &RoleOptions) -> anyhow::Result<()> {
    let (role, stop) = (service.role(), stop_signal()?);
    let guard = Guard::new(role, options, |_| Audience::Roles)?;
    let database = Database::open(&options.database_url.0, role)?;
    let status = Status::new(&database)?;
    let participant = Arc::new(Participant {
        service,
        table: service.holdings_sql().map(Table::new),
        outbox: Outbox::new(role, &database, options)?,
        producer: Producer::new(role, &database, options)?,
        xa_phase_two: database.reserve(xa::PHASE_TWO_CONNECTIONS),
        wary_batches: AtomicU8::new(0),
        lab: options.lab,
        database,
    });
    let lanes = Lanes::new(Arc::clone(&participant), options.tuning.max_batch.into());
    let own_routes = service.routes().with_state(participant.database.pool.clone());
    let router = status.complete(role, routes::all(lanes).merge(own_routes));
    let server = Server::bind(role, options, guard, status.readiness.clone(), router)?;

    let work = async {
        participant.database.migrate(&[&MIGRATIONS, service.migrations()]).await?;
        if let Some(seed) = service.seed_sql().filter(|_| options.seed_data) {
            sqlx::query(seed).execute(&participant.database.pool).await?;
        }
        participant.outbox.queue.start();
        status.readiness.open();
        participant.producer.forget_delivered_verdicts().await
    };
    let life = async {
        tokio::select! {
            result = work => result,
            () = stop => Ok(()),
        }
    };
    server.serve_during(life).await
}
