//! A participant's HTTP face. A single call is a batch of one.

use std::sync::Arc;

use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State, rejection::BytesRejection},
    response::Response,
    routing::post,
};
use futures::future::join_all;
use txshop_protocol::{Answer, Batch, Call, Mode, Op, Problem};
use txshop_runtime::{db::Connections, extract::NoBrowser};

use crate::{BatchService, dispatch::Dispatcher};

/// Postgres keeps a transaction's first 64 savepoints in memory, and is slower past those.
const MAX_BATCH: usize = 60;

/// The routes of TCC, Saga and XA, and `/batch`. `database` is a `&sqlx::PgPool`.
pub fn routes(database: impl Into<Connections>, service: impl BatchService) -> Router {
    routes_with_max_batch(database, service, MAX_BATCH)
}

/// The same, with at most `max_batch` calls in one transaction instead of 60.
pub fn routes_with_max_batch<S: BatchService>(
    database: impl Into<Connections>,
    service: S,
    max_batch: usize,
) -> Router {
    let ops = Mode::COORDINATED.iter().copied().flat_map(Op::all_of);
    ops.fold(Router::new(), |router, op| router.route(&format!("/{op}"), post(single::<S>)))
        .route("/batch", post(batch::<S>))
        .layer(DefaultBodyLimit::max(Batch::MAX_BYTES))
        .with_state(Arc::new(Dispatcher::new(&database.into(), service, max_batch.max(1))))
}

async fn single<S: BatchService>(State(dispatcher): State<Arc<Dispatcher<S>>>, _: NoBrowser, call: Call) -> Answer {
    dispatcher.answer(Ok(call), true).await
}

async fn batch<S: BatchService>(
    State(dispatcher): State<Arc<Dispatcher<S>>>,
    _: NoBrowser,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Problem> {
    let Batch { calls, wait } = Batch::parse(&body?)?;
    let answers = join_all(calls.into_iter().map(|call| dispatcher.answer(call, wait)));
    Ok(Answer::respond_to_batch(&answers.await))
}
