//! The ways to run the flow's three steps, and the one loop that times them all.

use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use futures::{TryStreamExt, stream::FuturesUnordered};
use serde_json::{Value, json};
use tokio::{sync::Semaphore, time::sleep};
use url::Url;
use uuid::Uuid;

use super::participant::ACCOUNTS;
use crate::workload::{Pool, Sent};

pub enum Contender {
    /// No coordinator: the client makes the calls itself, and nothing is logged.
    Direct(Vec<Pool>),
    /// With any more fields of the input, each after a comma.
    Txshop(Pool, String),
    /// A TCC transaction that its client holds, and confirms at once.
    Holds(Pool),
    Restate(Pool, Vec<Url>),
    /// It answers at once, so a client then waits until the last participant has answered one more action.
    Dtmrs {
        submit: Pool,
        participants: Vec<Url>,
        finished: Semaphore,
    },
}

impl Contender {
    /// Gives how many transactions ran in all, and how many a second after a warm-up of a third as long as `duration`.
    pub async fn time(&self, clients: usize, duration: Duration) -> anyhow::Result<(usize, f64)> {
        let (start, finished) = (Instant::now() + duration / 3, parking_lot::Mutex::new(Vec::new()));
        let client = async |_| {
            while Instant::now() < start + duration {
                self.run_one().await?;
                finished.lock().push(Instant::now());
            }
            anyhow::Ok(())
        };
        tokio::select! {
            ended = (0..clients).map(client).collect::<FuturesUnordered<_>>().try_collect::<()>() => ended?,
            failed = self.watch_for_endings() => failed?,
            () = sleep(duration + Duration::from_mins(2)) => anyhow::bail!("some transactions did not finish"),
        }
        let finished = finished.into_inner();
        let counted = finished.iter().filter(|at| (start..start + duration).contains(at)).count();
        Ok((finished.len(), counted as f64 / duration.as_secs_f64()))
    }

    async fn run_one(&self) -> anyhow::Result<()> {
        let more = if let Self::Txshop(_, more) = self { more } else { "" };
        let input = format!(r#"{{"account":{}{more}}}"#, fastrand::i32(0..ACCOUNTS));
        let body = || format!(r#"{{"tx_id":"{}","input":{input}}}"#, Uuid::now_v7());
        match self {
            Self::Direct(participants) => {
                let body = body();
                for participant in participants {
                    post(participant, &body, 200).await?;
                }
            }
            Self::Txshop(pool, _) => post(pool, &input, 201).await?,
            Self::Holds(pool) => {
                let sent = pool.post(&[("x-tx-mode", "tcc"), ("x-tx-hold", "true")], &input).await;
                let held: Value = serde_json::from_slice(&expect(sent, 202)?.body)?;
                let id: Uuid = serde_json::from_value(held["id"].clone())?;
                expect(pool.post_to(&format!("/transactions/{id}/confirm"), &[], "").await, 200)?;
            }
            Self::Restate(pool, participants) => {
                post(pool, &json!({"participants": participants, "body": body()}).to_string(), 200).await?;
            }
            Self::Dtmrs { submit, participants, finished } => {
                let body = body();
                let step = |url| json!({"action": format!("{url}/saga/action"), "compensate": format!("{url}/saga/compensate"), "payload": body});
                let steps: Vec<_> = participants.iter().map(step).collect();
                post(submit, &json!({"gid": Uuid::now_v7(), "trans_type": "saga", "steps": steps}).to_string(), 200)
                    .await?;
                finished.acquire().await?.forget();
            }
        }
        Ok(())
    }

    /// It ends only by failing.
    async fn watch_for_endings(&self) -> anyhow::Result<()> {
        let Self::Dtmrs { participants, finished, .. } = self else { return std::future::pending().await };
        let last = participants.last().ok_or_else(|| anyhow!("the flow has no participant"))?;
        let counter = Pool::new(&last.join("/")?, &["answered"], None)?;
        loop {
            finished.add_permits(take_answered(&counter).await?);
            sleep(Duration::from_millis(10)).await;
        }
    }
}

async fn post(pool: &Pool, body: &str, status: u16) -> anyhow::Result<()> {
    expect(pool.post(&[], body).await, status).map(drop)
}

fn expect(sent: Result<Sent, String>, status: u16) -> anyhow::Result<Sent> {
    let sent = sent.map_err(|cause| anyhow!(cause))?;
    ensure!(sent.status == status, "the answer was {}: {}", sent.status, String::from_utf8_lossy(&sent.body));
    Ok(sent)
}

/// How many actions a participant has answered since it was last asked.
pub async fn take_answered(counter: &Pool) -> anyhow::Result<usize> {
    Ok(serde_json::from_slice(&counter.post(&[], "").await.map_err(|cause| anyhow!(cause))?.body)?)
}
