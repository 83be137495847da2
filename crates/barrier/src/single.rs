//! The form with one call at a time.

use serde::{Serialize, de::DeserializeOwned};
use sqlx::{Connection, Executor, PgConnection, Postgres, Transaction};
use txshop_protocol::{Answer, Call, Code, Mode, Name, Problem, barrier::Effect, fingerprint};

use crate::{
    Applied, BatchService, BatchTx, Wait, Work, Writes,
    batch::Admission,
    records::Records,
    service::{check_mode, parse_payload},
    task::Task,
};

const DEFAULT_BRANCH: &str = "default";

/// A service's business rules, as its own SQL. The front page has an example.
pub trait Service: Send + Sync + 'static {
    /// Read from the body of a first phase, and recorded for the second. Every repeat of a call must give the same
    /// JSON again, so it holds no `HashSet` and no default that is random.
    type Payload: Serialize + DeserializeOwned + Send + Sync;

    /// The branch of a call that names none. Make it your name in the flow, and calls by hand need no header.
    const BRANCH: &str = DEFAULT_BRANCH;

    /// Makes the change inside `tx`, and answers [`Answer::yes`] or [`Answer::no`].
    fn apply(
        &self,
        tx: &mut PgConnection,
        effect: Effect,
        payload: &Self::Payload,
    ) -> impl Future<Output = Result<Answer, Problem>> + Send;
}

impl<S: Service> BatchService for S {
    type Payload = S::Payload;
    type Pending = ();

    const BRANCH: &str = S::BRANCH;
    const EXPECTS_NEW_CALLS: bool = false;

    /// A savepoint discards the writes of a call that says no or meets a lock. It costs a round trip, so calls share one
    /// until the first such call. Then the batch starts again, with a savepoint for each.
    async fn apply(
        &self,
        tx: &mut BatchTx<'_>,
        work: &[Work<'_, S::Payload>],
        wait: &Wait,
    ) -> Result<Vec<Applied>, Problem> {
        let tx = tx.connection().await?;
        let impatient = "SET LOCAL lock_timeout = '5ms'; SAVEPOINT txshop_call";
        tx.execute(if *wait == Wait::Never { impatient } else { "SAVEPOINT txshop_call" }).await?;
        let (mut results, mut share_savepoint) = (Vec::with_capacity(work.len()), true);
        while let Some(Work { call, effect, payload }) = work.get(results.len()) {
            let effect = effect.ok_or_else(|| Code::Internal.because("a call has no effect"))?;
            let applied = match Service::apply(self, tx, effect, payload).await {
                // Which row it was is not known, so the call waits alone.
                Err(problem) if problem.code == Code::Busy => Applied::Locked(row_of(call)),
                Err(problem) if problem.code == Code::Unavailable => return Err(problem),
                result => Applied::Answered(result.unwrap_or_else(Answer::Unknown)),
            };
            let is_kept = matches!(&applied, Applied::Answered(answer) if answer.is_yes());
            results.push(applied);
            if !is_kept {
                tx.execute("ROLLBACK TO txshop_call").await?;
                if std::mem::take(&mut share_savepoint) && results.len() > 1 {
                    results.clear();
                }
            } else if !share_savepoint {
                tx.execute("RELEASE txshop_call; SAVEPOINT txshop_call").await?;
            }
        }
        tx.execute("RELEASE txshop_call; SET LOCAL lock_timeout = '500ms'").await?;
        Ok(results)
    }
}

fn row_of(call: &Call) -> Name {
    format!("a row that {} needs", call.body.tx_id).parse().unwrap_or(Name::fixed("a row"))
}

/// Puts the barrier around `apply`, inside a transaction of your own, for TCC and Saga. Commit the transaction
/// whatever the answer is, since a no is recorded too, and only then send the answer.
///
/// ```no_run
/// use axum::{Router, extract::State, routing::post};
/// use txshop_barrier::{Answer, Call, Effect, Problem};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Booking {
///     flight: String,
/// }
///
/// async fn book(State(pool): State<sqlx::PgPool>, call: Call) -> Result<Answer, Problem> {
///     let mut tx = pool.begin().await?;
///     let answer = txshop_barrier::run(&mut tx, call, async |tx, effect, booking: &Booking| {
///         let change = if effect == Effect::Apply { -1 } else { 1 };
///         let update = sqlx::query("UPDATE flights SET free = free + $2 WHERE name = $1 AND free + $2 >= 0");
///         let changed = update.bind(&booking.flight).bind(change).execute(tx).await?.rows_affected();
///         Ok(if changed == 1 { Answer::yes(()) } else { Answer::no("sold_out", "no seat is left") })
///     })
///     .await?;
///     tx.commit().await?;
///     Ok(answer)
/// }
///
/// let routes: Router<sqlx::PgPool> = Router::new().route("/saga/{step}", post(book));
/// ```
pub async fn run<P: Serialize + DeserializeOwned>(
    tx: &mut Transaction<'_, Postgres>,
    call: Call,
    apply: impl AsyncFnOnce(&mut PgConnection, Effect, &P) -> Result<Answer, Problem>,
) -> Result<Answer, Problem> {
    check_mode(&call, &[Mode::Tcc, Mode::Saga])?;
    let task = Task::new(call, DEFAULT_BRANCH, parse_payload, tracing::Span::none())?;
    // This transaction is not ours to try again, so racing calls must queue before they read.
    sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(fingerprint(&task.key)).execute(&mut **tx).await?;
    let tasks = [&task];
    let mut admission = Admission::new(&tasks, Records::read(tx, &[task.key.0]).await?);
    let mut own = tx.begin().await?;
    let mut results = Vec::new();
    if let Some(Work { effect: Some(effect), payload, .. }) = admission.work().pop() {
        let answer = apply(&mut own, effect, payload).await?;
        if !answer.is_yes() {
            own.rollback().await?;
            own = tx.begin().await?;
        }
        results.push(Applied::Answered(answer));
    }
    let mut writes = Writes::default();
    let mut endings = admission.record(&mut writes, results)?;
    writes.send(&mut own).await?;
    own.commit().await?;
    match endings.pop().map(|ending| ending.applied) {
        Some(Applied::Answered(answer)) => Ok(answer),
        _ => Err(Code::Internal.because("the call has no answer")),
    }
}
