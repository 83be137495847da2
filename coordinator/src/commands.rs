//! What a client or an operator may do to an unfinished transaction. Each is a write to the log, through the same
//! compare-and-set that drivers use, and then a word to whoever drives it.

use std::{sync::Arc, time::Duration};

use chrono::Utc;
use serde::Deserialize;
use serde_json::value::RawValue;
use txshop_protocol::{Code, Decision, Mode, Name, Phase, Problem, Reason, Step};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::{
    Coordinator,
    driver::Driver,
    log::{Mark, Marks, Resolution, Said},
    recovery,
    view::View,
};

const MAX_NOTE_BYTES: usize = 2_000;
const LOG_PATIENCE: Duration = Duration::from_secs(10);

/// What a person has done by hand.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Resolve {
    participant: Name,
    /// It is kept for good.
    note: String,
    /// Only for a third party that is stuck in its first phase.
    #[schema(inline)]
    outcome: Option<Found>,
    /// With `applied`, what it would have answered.
    #[schema(value_type = Option<Object>)]
    output: Option<Box<RawValue>>,
}

#[derive(Deserialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum Found {
    Applied,
    Refused,
}

impl Coordinator {
    /// Confirms a held transaction, or cancels any that is undecided.
    pub(crate) async fn decide(&self, id: Uuid, commit: bool, patience: Duration) -> Result<View, Problem> {
        let mut view = self.view(id).await?;
        if view.decided_at.is_none() {
            let cause = match view.mode {
                Mode::Outbox | Mode::Mq | Mode::None => {
                    Some(format!("in mode {} the coordinator does not decide", view.mode))
                }
                _ if commit && view.phase != Phase::Held => {
                    Some(format!("it is {}, and only a held one can be confirmed", view.phase))
                }
                _ => None,
            };
            cause.map_or(Ok(()), |cause| Err(Code::WrongState.because(cause)))?;
            let proposal = if commit {
                Decision::Commit
            } else {
                Decision::Abort(Reason::new(Reason::CANCELLED, "a client cancelled it"))
            };
            self.command(id, |driver| async move {
                driver.log_decision(proposal).await;
                Ok(())
            })
            .await?;
            view = self.view(id).await?;
        }
        if view.reason.is_none() != commit {
            return Err(Code::WrongState
                .because(view.reason.map_or("it is committed".into(), |reason| format!("it is aborted: {reason}"))));
        }
        Ok(self.follow(view, patience).await)
    }

    pub(crate) async fn resolve(&self, id: Uuid, asked: Resolve) -> Result<View, Problem> {
        let Resolve { participant: name, note, outcome, output } = asked;
        let invalid = |cause: &str| Code::InvalidField.because(cause);
        (!note.trim().is_empty() && note.len() <= MAX_NOTE_BYTES)
            .ok_or_else(|| invalid("note: say what was done, in up to 2000 bytes"))?;
        (output.is_none() || outcome == Some(Found::Applied))
            .ok_or_else(|| invalid("output: it goes only with the outcome applied"))?;
        let not_awaited = Code::WrongState.because(format!("{name} is not being waited for"));
        self.view(id).await?.waiting_for.contains(&name).ok_or(not_awaited.clone())?;
        self.command(id, |driver| async move {
            let number = driver.tx.flow.position(&name).ok_or(not_awaited.clone())?;
            let step = driver.tx.progress.lock().waits.get(&number).map(|wait| wait.step).ok_or(not_awaited.clone())?;
            let resolution = Resolution { participant: name.clone(), note: note.clone(), at: Utc::now() };
            let marks = match (step, outcome) {
                (Step::Commit | Step::Undo, None) => {
                    Marks::default().with(&name, Mark::Finished, &()).with(&name, Mark::ResolvedSecond, &resolution)
                }
                (Step::Commit | Step::Undo, Some(_)) => return Err(invalid("outcome: a second phase has none")),
                _ if driver.tx.flow.participants[number].has_barrier => {
                    return Err(Code::WrongState
                        .because(format!("{name} is in its first phase, and has a barrier; cancel instead")));
                }
                (_, None) => return Err(invalid("outcome: say whether its first phase was applied or refused")),
                (_, Some(found)) => {
                    let refusal = Reason::new(Reason::DECLINED, note.replace(char::is_control, " "));
                    let said: Said =
                        (found == Found::Applied).then(|| output.unwrap_or(RawValue::NULL.to_owned())).ok_or(refusal);
                    Marks::default().with(&name, Mark::Answered, &said).with(&name, Mark::ResolvedFirst, &resolution)
                }
            };
            driver.tx.note(&name, "resolve", "by_hand");
            let said = |marks: &Marks| marks.get::<Said>(&name, Mark::Answered).map(|said| said.is_ok());
            let wanted = said(&marks);
            driver.log_marks(marks).await.ok_or(not_awaited)?;
            let is_ours = wanted.is_none() || wanted == said(&driver.tx.progress.lock().marks);
            is_ours.ok_or_else(|| {
                Code::WrongState.because(format!("the other outcome was logged first for {name}, and stands"))
            })
        })
        .await?;
        self.view(id).await
    }

    /// Runs `write` in a task of its own, since axum drops a handler whose client has left.
    pub(crate) async fn command<F>(&self, id: Uuid, write: impl FnOnce(Driver) -> F) -> Result<(), Problem>
    where
        F: Future<Output = Result<(), Problem>> + Send + 'static,
    {
        let (driver, was_parked) = match self.engine.in_flight.get(id) {
            Some(tx) => (self.driver(tx), false),
            None => match self.find(id).await? {
                stored if stored.settled_at.is_some() => return Ok(()),
                stored => (recovery::restore(self, stored.clone()).await?, stored.is_parked),
            },
        };
        let (written, tx) = (write(driver.clone()), Arc::clone(&driver.tx));
        let task =
            tokio::spawn(async move { written.await.map(|()| was_parked && tx.nudge() && recovery::resume(driver)) });
        let Ok(Ok(resumed)) = tokio::time::timeout(LOG_PATIENCE, task).await else {
            return Err(Code::OutcomeUnknown.because("the log has not answered; repeat the request"));
        };
        if resumed? { Ok(()) } else { self.nudge(id).await }
    }
}
