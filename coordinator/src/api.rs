//! The routes of flows and transactions.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Json,
    body::Bytes,
    extract::{self, FromRequest, State},
    http::{
        HeaderMap, HeaderValue, StatusCode,
        header::{CONTENT_TYPE, LOCATION},
    },
    response::Response,
    routing::any,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, value::RawValue};
use txshop_protocol::{Code, Mode, Name, Page, Problem, Status, fingerprint, json};
use txshop_runtime::extract::{AnyJson, IDEMPOTENT_REPLAYED, Path, Query};
use txshop_server::{guard::Audience, status::Problems};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use crate::{
    Coordinator,
    commands::Resolve,
    flow::graph,
    log::{Among, Filter, Log},
    submit::{DEFAULT_WAIT_S, Request, key_hash, read_patience},
    view::View,
};

const MAX_INPUT_BYTES: usize = 256 << 10;

type Shared = State<Arc<Coordinator>>;
type Answered = Result<Json<View>, Problem>;

pub fn routes(coordinator: &Arc<Coordinator>) -> OpenApiRouter {
    // It only wakes, so it needs no token, and says nothing of whether the id is known.
    let callback = async |State(coordinator): Shared, Path(id): Path<Uuid>| match coordinator.log.find(id).await? {
        Some(stored) if stored.settled_at.is_none() => coordinator.nudge(id).await,
        _ => Ok(()),
    };
    OpenApiRouter::new()
        .routes(routes!(list_flows))
        .routes(routes!(start))
        .routes(routes!(list))
        .routes(routes!(get))
        .routes(routes!(retry))
        .routes(routes!(confirm))
        .routes(routes!(cancel))
        .routes(routes!(resolve))
        .route("/callbacks/{id}", any(callback))
        .with_state(Arc::clone(coordinator))
}

/// Who may call a path of the coordinator.
pub fn audience_of(path: &str) -> Audience {
    match path {
        _ if path.starts_with("/internal/") => Audience::Roles,
        _ if path.starts_with("/callbacks/") => Audience::World,
        _ => Audience::Clients,
    }
}

/// The answer to the request that started a transaction. It can be read again at `path` and its id.
pub fn answer_start<T: Serialize>(path: &str, (view, is_replay): (View, bool), show: fn(View) -> T) -> Response {
    let location = [path, view.id.hyphenated().encode_lower(&mut Uuid::encode_buffer())].concat();
    let status = match view.status {
        Status::Committed => StatusCode::CREATED,
        Status::Aborted => StatusCode::CONFLICT,
        Status::Pending => StatusCode::ACCEPTED,
    };
    let mut response = Response::new(json::text(&show(view)).into());
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.extend(HeaderValue::try_from(location).map(|location| (LOCATION, location)));
    headers.extend(is_replay.then_some((IDEMPOTENT_REPLAYED, HeaderValue::from_static("true"))));
    response
}

impl Coordinator {
    fn show(&self, view: View) -> Json<View> {
        Json(view.public(self.flows.application))
    }
}

#[derive(Serialize, ToSchema)]
struct Flow {
    name: Name,
    /// For a request with no `X-Tx-Mode`.
    mode: Mode,
    modes: Vec<Mode>,
    participants: Vec<Participant>,
    notify: Vec<Name>,
}

#[derive(Serialize, ToSchema)]
struct Participant {
    name: Name,
    /// All that must have said yes first.
    after: Vec<Name>,
    barrier: bool,
}

/// The flows that have a name
#[utoipa::path(get, path = "/flows", tag = "flows", responses((status = 200, body = Page<Flow>), Problems))]
async fn list_flows(State(coordinator): Shared) -> Json<Page<Flow>> {
    let flows = coordinator.flows.current.iter().filter_map(|flow| {
        let participants = flow.participants.iter().zip(&flow.after).map(|(it, after)| Participant {
            name: it.name.clone(),
            after: graph::numbers(*after).map(|earlier| flow.participants[earlier].name.clone()).collect(),
            barrier: it.has_barrier,
        });
        let notify = flow.definition.notify.iter().map(|notify| notify.name.clone()).collect();
        Some(Flow {
            name: flow.name()?.clone(),
            mode: flow.default_mode,
            modes: flow.modes.clone(),
            participants: participants.collect(),
            notify,
        })
    });
    Json(Page { items: flows.collect(), next_cursor: None })
}

/// Start a transaction. The body, any JSON object of up to 256 KiB, is its input
#[utoipa::path(post, path = "/flows/{name}/transactions", tag = "flows", request_body = Object,
    params(
        ("name" = Name, Path),
        ("X-Tx-Mode" = Option<Mode>, Header, nullable = false, description = "The flow's `mode` by default."),
        ("Idempotency-Key" = Option<Name>, Header, nullable = false, description = "The same request under the same key gets the same transaction."),
        ("Prefer" = Option<String>, Header, nullable = false, description = "`respond-async`, or `wait=SECONDS` (10 by default)."),
        ("X-Tx-Hold" = Option<bool>, Header, nullable = false, description = "In mode `tcc`, stop once all have tried."),
        ("X-Tx-Timeout-Ms" = Option<u32>, Header, nullable = false, minimum = 1, description = "The flow's `timeout` by default."),
        ("X-Tx-Fault" = Option<String>, Header, nullable = false, description = "Such as `hotel.forward=lose-reply`. Needs `--lab`."),
    ),
    responses(
        (status = 201, body = View, description = "Committed."),
        (status = 202, body = View, description = "Pending, or held."),
        (status = 409, body = View, description = "Aborted; `reason` says why."),
        Problems,
    ))]
async fn start(
    State(coordinator): Shared,
    Path(name): Path<Name>,
    mut request: extract::Request,
) -> Result<Response, Problem> {
    let (scope, headers) = (name.clone(), std::mem::take(request.headers_mut()));
    let body = Bytes::from_request(request, &()).await?;
    let parse = move |_: Mode, has_key: bool| {
        (body.len() <= MAX_INPUT_BYTES)
            .ok_or_else(|| Code::BodyTooLarge.because(format!("an input is at most {MAX_INPUT_BYTES} bytes")))?;
        // A `Value` costs more than all the rest, so it is built only for a fingerprint or to say what is wrong.
        let mut hash = 0;
        if has_key || json::parse::<json::Checked>(&body).is_err() {
            let mut sorted = Value::Object(json::parse::<Map<_, _>>(&body)?);
            sorted.sort_all_objects();
            hash = fingerprint(&sorted);
        }
        // The values keep their very digits, and a field that is named twice keeps one.
        let input = json::raw(&json::parse::<BTreeMap<String, &RawValue>>(&body)?);
        Ok(Request { scope, input, fingerprint: hash })
    };
    Ok(answer_start("/transactions/", coordinator.submit(Some(&name), headers, parse).await?, |view| view))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Search {
    flow: Option<Name>,
    #[param(inline)]
    status: Option<Status>,
    /// An `Idempotency-Key`.
    key: Option<Name>,
    /// Only those that a participant keeps failing.
    stuck: Option<bool>,
    /// The `next_cursor` of the page before.
    cursor: Option<Uuid>,
    /// 50 by default.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
}

/// List the transactions of flows that have a name, newest first
#[utoipa::path(get, path = "/transactions", tag = "flows", params(Search), responses((status = 200, body = Page<View>), Problems))]
async fn list(State(coordinator): Shared, Query(search): Query<Search>) -> Result<Json<Page<View>>, Problem> {
    let Search { flow, status, key, stuck, cursor, limit } = search;
    let mut ids = None;
    if let Some(key) = key {
        let current = coordinator.flows.current.iter().filter_map(|flow| flow.name());
        let found = ids.insert(Vec::new());
        for name in flow.as_ref().map_or_else(|| current.collect(), |flow| vec![flow]) {
            found.extend(coordinator.log.find_key(key_hash(Some(name), name, &key)).await?.map(|(id, _)| id));
        }
    }
    let among = match flow {
        Some(name) if *name == *coordinator.flows.application.noun() => Among::Application(None),
        flow => Among::Flows(flow),
    };
    let filter = Filter { status, mode: None, among, ids, is_stuck: stuck == Some(true), cursor, limit };
    let Page { items, next_cursor } = coordinator.list(&filter).await?;
    Ok(Json(Page { items: items.into_iter().map(|view| coordinator.show(view).0).collect(), next_cursor }))
}

/// One transaction, with its timeline
#[utoipa::path(get, path = "/transactions/{id}", tag = "flows", operation_id = "get_transaction",
    params(("id" = Uuid, Path), ("Prefer" = Option<String>, Header, nullable = false, description = "`wait=SECONDS` waits for its end.")),
    responses((status = 200, body = View), Problems))]
async fn get(State(coordinator): Shared, Path(id): Path<Uuid>, headers: HeaderMap) -> Answered {
    let patience = read_patience(&headers, 0);
    if !patience.is_zero() {
        coordinator.follow(coordinator.view(id).await?, patience).await;
    }
    Ok(coordinator.show(coordinator.get(id).await?))
}

/// Make the next attempt now
#[utoipa::path(post, path = "/transactions/{id}/retry", tag = "flows", params(("id" = Uuid, Path)), responses((status = 200, body = View), Problems))]
async fn retry(State(coordinator): Shared, Path(id): Path<Uuid>) -> Answered {
    Ok(coordinator.show(coordinator.retry(id).await?))
}

/// Commit a held transaction
#[utoipa::path(post, path = "/transactions/{id}/confirm", tag = "flows", params(("id" = Uuid, Path)), responses((status = 200, body = View), Problems))]
async fn confirm(State(coordinator): Shared, Path(id): Path<Uuid>, headers: HeaderMap) -> Answered {
    Ok(coordinator.show(coordinator.decide(id, true, read_patience(&headers, DEFAULT_WAIT_S)).await?))
}

/// Abort a transaction that is held or undecided
#[utoipa::path(post, path = "/transactions/{id}/cancel", tag = "flows", params(("id" = Uuid, Path)), responses((status = 200, body = View), Problems))]
async fn cancel(State(coordinator): Shared, Path(id): Path<Uuid>, headers: HeaderMap) -> Answered {
    Ok(coordinator.show(coordinator.decide(id, false, read_patience(&headers, DEFAULT_WAIT_S)).await?))
}

/// Say that a person has done a participant's stuck step by hand
#[utoipa::path(post, path = "/transactions/{id}/resolve", tag = "flows", params(("id" = Uuid, Path)), request_body = Resolve,
    responses((status = 200, body = View), Problems))]
async fn resolve(State(coordinator): Shared, Path(id): Path<Uuid>, AnyJson(asked): AnyJson<Resolve>) -> Answered {
    Ok(coordinator.show(coordinator.resolve(id, asked).await?))
}
