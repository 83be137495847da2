//! `bench --flows`: a Saga of three steps, on txshop, on its peers and on no coordinator, with the same participants.

mod contender;
pub mod participant;
mod peers;
mod process;
mod shapes;

use std::{path::Path, time::Duration};

use anyhow::{Context, ensure};
use sqlx::{Connection, PgConnection};
use tokio::{process::Command, sync::Semaphore};
use url::Url;

pub(super) use self::process::new_database;
use self::{
    contender::{Contender, take_answered},
    process::{Process, free_ports},
};
use super::{Bench, CLIENTS};
use crate::{
    own_shop::{OwnShop, temporary_dir},
    workload::Pool,
};

const STEPS: [&str; 3] = ["first", "second", "third"];
/// As a participant's paths have them.
const KINDS: [&str; 3] = ["instant", "plain", "library"];

/// A participant, and the URL of its database.
type Participant = (Process, String);

pub async fn round(bench: &mut Bench, programs: Option<&Path>) -> anyhow::Result<()> {
    let (ports, flows) = (free_ports::<3>()?, temporary_dir()?);
    shapes::write_flows(flows.path(), ports)?;
    let host = OwnShop::start(&["--no-shop", "--flow", &flows.path().to_string_lossy()]).await?;
    let mut participants = Vec::new();
    for (name, port) in STEPS.into_iter().zip(ports) {
        let (database, mut command) = (new_database(&host, name).await?, Command::new(std::env::current_exe()?));
        command.args(["participant", &port.to_string()]).env("DATABASE_URL", &database);
        participants.push((Process::start(&mut command, port).await?, database));
    }

    let direct = |_: &str, urls: Vec<Url>| {
        let pools = urls.iter().map(|url| Pool::new(url, &["saga", "action"], None));
        Ok(Contender::Direct(pools.collect::<anyhow::Result<_>>()?))
    };
    measure(bench, "no coordinator", &participants, direct).await?;
    let ours = |kind: &str, _| {
        Ok(Contender::Txshop(Pool::new(&host.shop.urls[0], &["flows", kind, "transactions"], None)?, String::new()))
    };
    measure(bench, "txshop", &participants, ours).await?;
    if let Some(programs) = programs {
        measure_peers(bench, programs, &host, &participants).await?;
    }
    shapes::measure_calls(bench, &participants).await?;
    // Last, since notifications go on after it.
    shapes::measure(bench, &host, &participants).await
}

async fn measure_peers(
    bench: &mut Bench,
    programs: &Path,
    host: &OwnShop,
    participants: &[Participant],
) -> anyhow::Result<()> {
    // Each runs only while it is measured, so that its background work slows no other.
    let restate = peers::restate(programs, host).await?;
    let saga = |_: &str, urls| Ok(Contender::Restate(Pool::new(&restate[0].url, &["Flow", "saga"], None)?, urls));
    let on_restate = measure(bench, "Restate", participants, saga).await?;
    drop(restate);
    let dtmrs = peers::dtmrs(programs, host).await?;
    let saga = |_: &str, participants| {
        let submit = Pool::new(&dtmrs.url, &["api", "dtmsvr", "submit"], None)?;
        Ok(Contender::Dtmrs { submit, participants, finished: Semaphore::new(0) })
    };
    let on_dtmrs = measure(bench, "dtmrs", participants, saga).await?;
    for ((kind, on_restate), on_dtmrs) in KINDS.iter().zip(on_restate).zip(on_dtmrs) {
        bench.figures.add(&format!("Sagas/s, {kind}, the faster peer"), on_restate.max(on_dtmrs));
    }
    Ok(())
}

/// Gives its rate on each kind of participant.
async fn measure(
    bench: &mut Bench,
    name: &str,
    participants: &[Participant],
    contender: impl Fn(&str, Vec<Url>) -> anyhow::Result<Contender>,
) -> anyhow::Result<Vec<f64>> {
    let mut rates = Vec::new();
    for kind in KINDS {
        bench.bar.set_message(format!("{name}, {kind} participants"));
        let urls = participants.iter().map(|(process, _)| process.url.join(kind)).collect::<Result<_, _>>()?;
        let (contender, added) = (contender(kind, urls)?, [i64::from(kind != "instant"); 3]);
        let rate = checked_rate(&contender, CLIENTS, bench.duration, participants, added).await;
        let rate = rate.with_context(|| format!("{name} failed on {kind} participants"))?;
        bench.figures.add(&format!("Sagas/s, {kind}, {name}"), rate);
        rates.push(rate);
    }
    Ok(rates)
}

/// Fails unless each transaction has `added` so much to the accounts of each participant.
async fn checked_rate(
    contender: &Contender,
    clients: usize,
    duration: Duration,
    participants: &[Participant],
    added: [i64; 3],
) -> anyhow::Result<f64> {
    let before = balances(participants).await?;
    let (count, rate) = contender.time(clients, duration).await?;
    for ((before, after), each) in before.into_iter().zip(balances(participants).await?).zip(added) {
        let (expected, found) = (each * count as i64, after - before);
        ensure!(found == expected, "{count} transactions have added {found} at a participant, and not {expected}");
    }
    Ok(rate)
}

/// The sum of each one's accounts. It resets their counts of answers too.
async fn balances(participants: &[Participant]) -> anyhow::Result<Vec<i64>> {
    let mut sums = Vec::new();
    for (process, database) in participants {
        take_answered(&Pool::new(&process.url, &["answered"], None)?).await?;
        let mut connection = PgConnection::connect(database).await?;
        sums.push(sqlx::query_scalar("SELECT sum(balance)::int8 FROM accounts").fetch_one(&mut connection).await?);
        connection.close().await?;
    }
    Ok(sums)
}
