//! A service's HTTP face. A single call is a batch of one.

use std::sync::Arc;

use axum::{Json, extract::State, routing::post};
use futures::future::join_all;
use txshop_runtime::{
    extract::{AnyJson, TRACEPARENT, Whole, header},
    status::Problems,
};
use txshop_wire::{Batch, Body, Call, Done, Mode, Op, Problem, Replies, audit::LedgerRange, json};
use utoipa::{
    Path, ToSchema,
    openapi::{HttpMethod, Paths},
};
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use crate::{books, lanes::Lanes};

type Shared = State<Arc<Lanes>>;

pub fn all(lanes: Arc<Lanes>) -> OpenApiRouter {
    let protocols = Mode::COORDINATED.iter().copied().flat_map(Op::all_of);
    protocols
        .fold(OpenApiRouter::new().routes(routes!(batch)), with_single_route)
        // The rest is between our own roles, and no part of the API.
        .route(
            "/check-back",
            post(async |State(lanes): Shared, AnyJson(id): AnyJson<Uuid>| {
                lanes.participant.producer.check_back(id).await.map(Json)
            }),
        )
        .route(
            "/undelivered",
            post(async |State(lanes): Shared, AnyJson(ids): AnyJson<Vec<Uuid>>| {
                lanes.participant.outbox.queue.undelivered(&ids).await.map(Json)
            }),
        )
        .route(
            "/retry",
            post(async |State(lanes): Shared, AnyJson(id): AnyJson<Uuid>| {
                lanes.participant.outbox.queue.retry(id).await.map(Json)
            }),
        )
        .route(
            "/books",
            post(async |State(lanes): Shared, AnyJson(recount): AnyJson<bool>| {
                books::balance(&lanes.participant, recount).await.map(Json)
            }),
        )
        .route(
            "/ledger",
            post(async |State(lanes): Shared, AnyJson(range): AnyJson<LedgerRange>| {
                books::ledger_page(&lanes.participant, &range).await.map(Json)
            }),
        )
        .with_state(lanes)
}

fn with_single_route(router: OpenApiRouter<Arc<Lanes>>, op: Op) -> OpenApiRouter<Arc<Lanes>> {
    let mut operation = __path_single::operation();
    operation.operation_id = Some(op.to_string().replace('/', "_"));
    operation.tags = Some(vec![op.mode.to_string()]);
    let mut paths = Paths::new();
    paths.add_path_operation(format!("/{op}"), vec![HttpMethod::Post], operation);
    let schemas = vec![(Body::name().into(), <Body as utoipa::PartialSchema>::schema())];
    router.routes((schemas, paths, post(move |lanes, request| single(op, lanes, request))))
}

/// One call. It is safe to repeat, and to send out of order
#[utoipa::path(post, path = "", request_body = Body, responses((status = 200, body = inline(Done)), Problems))]
async fn single(op: Op, State(lanes): Shared, Whole(headers, body): Whole) -> Result<Json<Done>, Problem> {
    let traceparent = header(&headers, TRACEPARENT)?.map(str::to_owned);
    let call = Call { traceparent, ..Call::new(op, json::parse(&body)?) };
    lanes.answer(Ok(call), body.len(), true).await.map(Json)
}

/// Many calls in one local transaction, each with its own result
#[utoipa::path(post, path = "/batch", tag = "batch", request_body = Batch, responses((status = 200, body = Replies), Problems))]
async fn batch(State(lanes): Shared, Whole(_, body): Whole) -> Result<Json<Replies>, Problem> {
    let batch: Batch = json::parse(&body)?;
    let answers = join_all(batch.calls()?.map(|(call, bytes)| lanes.answer(call, bytes, batch.wait)));
    Ok(Json(answers.await.into_iter().collect()))
}
