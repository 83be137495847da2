//! A server that the benchmark starts on loopback, and kills when it is dropped.

use std::{
    net::{Ipv4Addr, TcpListener},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, ensure};
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};
use url::Url;

use crate::{launcher::claim_twenty_ports, own_shop::OwnShop, shop::eventually};

pub struct Process {
    pub url: Url,
    _child: Child,
}

impl Process {
    pub async fn start(command: &mut Command, port: u16) -> anyhow::Result<Self> {
        let program = command.as_std().get_program().display().to_string();
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).kill_on_drop(true).spawn();
        let _child = child.with_context(|| format!("cannot start {program}"))?;
        let listens = async || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_ok();
        ensure!(eventually(Duration::from_secs(30), listens).await, "{program} does not listen on port {port}");
        Ok(Self { url: format!("http://127.0.0.1:{port}").parse()?, _child })
    }
}

pub fn free_ports<const N: usize>() -> anyhow::Result<[u16; N]> {
    let ports = |first: u16| std::array::from_fn(|offset| first + offset as u16);
    let are_free = |first| ports(first).into_iter().all(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok());
    claim_twenty_ports(are_free).map(ports)
}

/// Creates a database on the Postgres of `host`, and gives its URL.
pub async fn new_database(host: &OwnShop, name: &'static str) -> anyhow::Result<String> {
    sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&host.database("postgres")?).await?;
    let mut url: Url = host.part("postgres")?.database_url.parse()?;
    url.set_path(name);
    Ok(url.into())
}
