//! `txshop probe`, so that the image needs no `curl`.

use std::net::{Ipv4Addr, SocketAddr};

use clap::Args;
use txshop_server::options::{DEFAULT_PORT, Port, local_url};

use crate::http::client_for;

#[derive(Args, Debug)]
pub struct Options {
    /// The role's port [default: in a container that of its own command, or else TXSHOP_PORT, or else 8080]
    #[arg(long)]
    port: Option<u16>,
}

/// `served` is where the container's own command listens, if this is a container.
pub async fn run(options: Options, served: Option<SocketAddr>) -> anyhow::Result<bool> {
    let address = match (options.port, served) {
        (Some(port), _) => (Ipv4Addr::LOCALHOST, port).into(),
        (None, Some(served)) => served,
        (None, None) => {
            let port = std::env::var("TXSHOP_PORT").ok().map(|port| port.parse()).transpose()?;
            (Ipv4Addr::LOCALHOST, Port::or(port, DEFAULT_PORT)).into()
        }
    };
    let response = client_for(&[]).build()?.get(format!("{}/readyz", local_url(address))).send().await?;
    let status = response.status();
    anyhow::ensure!(status.is_success(), "{address} answered {status}: {}", response.text().await?);
    Ok(true)
}
