//! Where a shop's parts listen.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket},
    ops::Range,
    time::Duration,
};

use anyhow::Context;
use txshop_server::server::listen;
use txshop_types::Role;

use super::Options;

pub struct Layout<'a> {
    pub options: &'a Options,
    pub port: u16,
}

impl Layout<'_> {
    fn coordinator_ports(&self) -> impl Iterator<Item = u16> + use<> {
        let port = self.port;
        (0..self.options.coordinators).map(move |index| if index == 0 { port } else { port + 3 + index })
    }

    pub fn roles(&self) -> &'static [Role] {
        if self.options.no_shop { &[Role::Coordinator] } else { &Role::ALL }
    }

    pub fn listens_on(&self, role: Role) -> IpAddr {
        if role == Role::Coordinator { self.options.host } else { Ipv4Addr::LOCALHOST.into() }
    }

    pub fn ports(&self, role: Role) -> Vec<u16> {
        if role == Role::Coordinator { self.coordinator_ports().collect() } else { vec![role.port(self.port)] }
    }

    pub fn url(&self, role: Role, port: u16) -> String {
        let host = Some(self.listens_on(role)).filter(|host| !host.is_unspecified());
        format!("http://{}", SocketAddr::new(host.unwrap_or(Ipv4Addr::LOCALHOST.into()), port))
    }

    /// Where the part that is reached on `port` really listens.
    pub fn listens_at(&self, port: u16) -> u16 {
        if self.options.latency.is_zero() { port } else { port + 10 }
    }

    pub fn postgres_port(&self) -> u16 {
        self.port + 9
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        let of_role =
            |role: Role| self.ports(role).into_iter().map(move |port| SocketAddr::new(self.listens_on(role), port));
        let postgres = self.options.postgres_url.is_none().then(|| (Ipv4Addr::LOCALHOST, self.postgres_port()).into());
        let hidden = |address: SocketAddr| [address, SocketAddr::new(address.ip(), self.listens_at(address.port()))];
        self.roles().iter().copied().flat_map(of_role).chain(postgres).flat_map(hidden).collect()
    }
}

/// Picks the first of `count` ports in `range`, for as long as this process lives. They stand free while their servers
/// start or restart, so the UDP port of the same number is held, which tells others who pick that they are taken.
pub fn claim_port(range: Range<u16>, count: usize, is_free: impl Fn(u16) -> bool) -> Option<u16> {
    let mut ports: Vec<u16> = range.step_by(count).collect();
    fastrand::shuffle(&mut ports);
    ports.into_iter().find(|port| {
        let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, *port));
        claim.ok().filter(|_| is_free(*port)).map(std::mem::forget).is_some()
    })
}

/// They lie below the range from which the kernel picks the ports of outgoing connections.
pub fn claim_twenty_ports(is_free: impl Fn(u16) -> bool) -> anyhow::Result<u16> {
    claim_port(11_000..32_000, 20, is_free).context("found no twenty free ports in a row")
}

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
        return claim_twenty_ports(|port| check(port).is_ok());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_that_nothing_listens_on_yet_are_not_picked_twice() {
        let mut picked: Vec<u16> =
            std::iter::from_fn(|| claim_port(5_400..5_460, 20, |port| port != 5_420)).take(9).collect();
        picked.sort_unstable();
        assert_eq!(picked, [5_400, 5_440]);
    }
}
