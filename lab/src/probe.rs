//! `txshop probe`, so that the image needs no `curl`.

use clap::Args;
use txshop_runtime::{link::client_for, options::DEFAULT_PORT};

#[derive(Args, Debug)]
pub struct Options {
    /// The role's port
    #[arg(long, env = "TXSHOP_PORT", default_value_t = DEFAULT_PORT)]
    port: u16,
}

pub async fn run(options: Options) -> anyhow::Result<bool> {
    let request = client_for(&[]).build()?.get(format!("http://127.0.0.1:{}/readyz", options.port));
    request.send().await?.error_for_status()?;
    Ok(true)
}
