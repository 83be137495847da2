//! The trip's participants that are in Rust. They listen on loopback only.
//!
//! - `trip services`: the travel agency on `AGENCY_PORT` (8091), and the card processor and mail on `CARD_PORT` (8093).
//! - `trip check [COORDINATOR_URL]`: holds the processor's books and the mail against the coordinator's transactions.

mod agency;
mod check;
mod processor;

use std::env;

use anyhow::{Context, bail};
use tokio::net::TcpListener;

fn address(variable: &str, default: &str) -> String {
    format!("127.0.0.1:{}", env::var(variable).unwrap_or(default.into()))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    txshop_runtime::client::install_crypto();
    let (agency_address, card_address) = (address("AGENCY_PORT", "8091"), address("CARD_PORT", "8093"));
    match env::args().nth(1).as_deref() {
        Some("services") => {
            let agency = agency::routes(&env::var("DATABASE_URL").context("set DATABASE_URL")?).await?;
            let processor = processor::routes(env::var("CARD_TOKEN").context("set CARD_TOKEN")?)?;
            let agency = axum::serve(TcpListener::bind(agency_address).await?, agency);
            let processor = axum::serve(TcpListener::bind(card_address).await?, processor);
            tokio::try_join!(agency.into_future(), processor.into_future())?;
            Ok(())
        }
        Some("check") => check::run(&env::args().nth(2).unwrap_or("http://127.0.0.1:8080".into()), &card_address).await,
        _ => bail!("say which to run: services or check"),
    }
}
