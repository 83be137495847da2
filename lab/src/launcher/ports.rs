use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, bail};
use txshop_runtime::server::listen;

/// Gives `wanted` if all of its `addresses` are free, or for 0, some port for which they are.
pub async fn choose(
    wanted: u16,
    was_left_running: bool,
    addresses: impl Fn(u16) -> Vec<SocketAddr>,
) -> anyhow::Result<u16> {
    let check = |port: u16| {
        addresses(port).into_iter().try_for_each(|address| {
            listen(address)
                .map(drop)
                .with_context(|| format!("port {} is taken or not allowed; choose another with --port", address.port()))
        })
    };
    if wanted == 0 {
        // Below the range from which the kernel picks the ports of outgoing connections.
        match (0..200).map(|_| fastrand::u16(1_100..3_200) * 10).find(|port| check(*port).is_ok()) {
            Some(port) => return Ok(port),
            None => bail!("found no ten free ports in a row"),
        }
    }
    // The parts of a launcher that was killed a moment ago may still be going.
    for _ in 0..if was_left_running { 60 } else { 0 } {
        if check(wanted).is_ok() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    check(wanted).map(|()| wanted)
}
