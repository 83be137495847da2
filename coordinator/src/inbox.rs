//! The coordinator's part in messages: it is the broker of mode `mq`, and it takes the last message of every chain.

use std::sync::Arc;

use axum::{Json, Router, body::Bytes, extract::State, response::Response, routing::post};
use futures::{FutureExt, future::join_all};
use parking_lot::Mutex;
use tokio::task::coop::unconstrained;
use txshop_outbox::{Broker, Verdict};
use txshop_protocol::{
    Answer, Batch, Call, Code, Mode, Op, Outcome, Problem, Step, Timeline,
    chain::{CheckedBack, Repeated},
};
use txshop_runtime::extract::AnyJson;

use crate::{Coordinator, driver::Driver, log::Log, meters, modes::messages, recovery};

pub fn routes(coordinator: &Arc<Coordinator>) -> Router {
    let inbox = Router::new()
        .route("/batch", post(inbox))
        .route("/checked-back", post(checked_back))
        .route("/repeated", post(repeated))
        .with_state(Arc::clone(coordinator));
    Router::new().nest("/internal", inbox.merge(coordinator.broker.routes()))
}

async fn inbox(State(coordinator): State<Arc<Coordinator>>, body: Bytes) -> Result<Response, Problem> {
    let Batch { calls, .. } = Batch::parse(&body)?;
    // A log write that is dropped half way would leave the transaction's driver and its client uninformed.
    let received = tokio::spawn(async move {
        let answers = calls
            .into_iter()
            .map(async |call| receive(&coordinator, call).await.map_or_else(Answer::from, Answer::from));
        // Made to yield half way, it would split one log write into two.
        unconstrained(join_all(answers)).await
    });
    Ok(Answer::respond_to_batch(&received.await.map_err(|panic| Code::Internal.because(panic.to_string()))?))
}

async fn receive(coordinator: &Coordinator, call: Result<Call, Problem>) -> Result<Outcome, Problem> {
    let call = call?;
    let driver = match coordinator.engine.in_flight.get(call.body.tx_id) {
        // Its end is being written without this message's timeline, which can be added once it has been.
        Some(tx) if asked_the_participants(tx.start.mode, &tx.progress.lock().timeline) => {
            return Err(Code::Unavailable.because("the transaction is just ending"));
        }
        Some(tx) => coordinator.driver(tx),
        None => match coordinator.log.find(call.body.tx_id).await? {
            Some(stored) if stored.settled_at.is_none() => Box::pin(recovery::restore(coordinator, stored)).await?,
            Some(stored) if stored.timeline().is_some_and(|it| asked_the_participants(stored.start.mode, &it)) => {
                let amended = stored.amend_timeline(&*coordinator.log, call.chain.unwrap_or_default().timeline);
                return Box::pin(amended).await.map(|()| Outcome::Duplicate);
            }
            _ => return Ok(Outcome::Duplicate),
        },
    };
    messages::receive(&driver, call).await.map(|()| Outcome::Applied)
}

/// Its driver asked the participants how it had ended, and so has not seen the chain's timeline.
fn asked_the_participants(mode: Mode, timeline: &Timeline) -> bool {
    let status = Op { mode, step: Step::Status }.word();
    timeline.0.iter().any(|event| Some(&*event.op) == status)
}

async fn repeated(
    State(coordinator): State<Arc<Coordinator>>,
    AnyJson(news): AnyJson<Repeated>,
) -> Result<Json<()>, Problem> {
    if let Some(tx) = coordinator.engine.in_flight.get(news.tx_id) {
        tx.progress.lock().timeline.absorb(news.timeline);
        let driver = coordinator.driver(tx);
        tokio::spawn(async move { driver.save().await });
    } else if let Some(stored) = coordinator.log.find(news.tx_id).await? {
        stored.amend_timeline(&*coordinator.log, news.timeline).await?;
    }
    Ok(Json(()))
}

pub async fn check_back_forever(coordinator: &Coordinator) {
    loop {
        tokio::time::sleep(Broker::CHECK_BACK_INTERVAL).await;
        if coordinator.node.readiness.check_wiring().is_ok() {
            let unnoted = Mutex::new(Vec::new());
            let asked = coordinator.broker.check_back(|producer, Verdict { committed, .. }, ids| {
                let news = CheckedBack { producer: producer.name.clone(), committed, ids: ids.into() };
                unnoted.lock().push(note_in_memory(coordinator, news));
            });
            asked.await;
            join_all(unnoted.into_inner().into_iter().map(|news| note_in_log(coordinator, news))).await;
        }
    }
}

/// RocketMQ asks the producer, which passes the news on.
async fn checked_back(State(coordinator): State<Arc<Coordinator>>, AnyJson(news): AnyJson<CheckedBack>) -> Json<()> {
    note_in_log(&coordinator, note_in_memory(&coordinator, news)).await;
    Json(())
}

fn outcome(news: &CheckedBack) -> &'static str {
    if news.committed { "commit" } else { "rollback" }
}

/// Gives the news back for the transactions that have no driver here, such as parked ones.
fn note_in_memory(coordinator: &Coordinator, mut news: CheckedBack) -> CheckedBack {
    let outcome = outcome(&news);
    meters::check_backs(outcome).increment(1);
    news.ids.retain(|id| {
        let ours = coordinator.engine.in_flight.get(*id);
        ours.inspect(|tx| tx.note(&news.producer, "check-back", outcome)).is_none()
    });
    news
}

/// Only the timeline depends on it, so a failure is passed over.
async fn note_in_log(coordinator: &Coordinator, news: CheckedBack) {
    let note = |driver: Driver| {
        driver.tx.note(&news.producer, "check-back", outcome(&news));
        async move { driver.save().map(Ok).await }
    };
    join_all(news.ids.iter().map(|id| coordinator.command(*id, note))).await;
}
