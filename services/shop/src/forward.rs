//! Passes product and account routes on to the service that owns them, so that users need one port.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::Bytes,
    extract::{RawQuery, State},
    http::{HeaderMap, Method, StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use txshop_common::catalog::{after_addition, after_creation};
use txshop_protocol::{Code, Name, Problem};
use txshop_runtime::{
    client,
    extract::{IDEMPOTENCY_KEY, IDEMPOTENT_REPLAYED, Path},
    peer::MAX_PAGE_BYTES,
};
use txshop_types::Role;

use crate::{Shared, Shop};

const TIMEOUT: Duration = Duration::from_secs(15);

pub fn routes() -> Router<Arc<Shop>> {
    let owners = [(Role::Stock, "products", "restock"), (Role::Payment, "accounts", "deposit")];
    owners.into_iter().fold(Router::new(), |router, (owner, collection, supply)| {
        let all =
            async move |state: Shared, method: Method, RawQuery(query): RawQuery, headers: HeaderMap, body: Bytes| {
                forward(state, owner, method, &[collection], query, &headers, body).await
            };
        let one = async move |state: Shared, Path(name): Path<Name>, headers: HeaderMap| {
            forward(state, owner, Method::GET, &[collection, &name], None, &headers, Bytes::new()).await
        };
        let add = async move |state: Shared, Path(name): Path<Name>, headers: HeaderMap, body: Bytes| {
            forward(state, owner, Method::POST, &[collection, &name, supply], None, &headers, body).await
        };
        router
            .route(&format!("/{collection}"), get(all).post(all))
            .route(&format!("/{collection}/{{name}}"), get(one))
            .route(&format!("/{collection}/{{name}}/{supply}"), post(add))
    })
}

async fn forward(
    State(shop): Shared,
    owner: Role,
    method: Method,
    path: &[&str],
    query: Option<String>,
    headers: &HeaderMap,
    body: Bytes,
) -> Result<Response, Problem> {
    // In a URL these would climb to another of the service's routes.
    if let Some(dots) = path.iter().find(|segment| matches!(**segment, "." | "..")) {
        return Err(Code::NotFound.because(format!("nothing is called \"{dots}\"")));
    }
    let write = (method == Method::POST).then_some(if path.len() == 1 { after_creation } else { after_addition });
    let sent = shop.coordinator.node.peer(owner.as_str())?.send(method, path, |request| {
        request.headers.extend(headers.get_all(IDEMPOTENCY_KEY).iter().map(|key| (IDEMPOTENCY_KEY, key.clone())));
        if let Some(query) = query {
            request.url.to_mut().query_pairs_mut().extend_pairs(url::form_urlencoded::parse(query.as_bytes()));
        }
        (request.body, request.timeout, request.limit) = (body, TIMEOUT, MAX_PAGE_BYTES);
    });
    let client::Response { status, headers: answered, body } = sent.await.map_err(|problem| match write {
        Some(after_write) => after_write(problem),
        None => problem,
    })?;
    if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        // It is this process that was turned away, and not its client.
        return Err(Code::Unavailable
            .because(format!("{owner} refuses the coordinator; check its --service-token and --allowed-hosts")));
    }
    if status == StatusCode::MISDIRECTED_REQUEST {
        return Err(Problem::unanswered(&format!("--{owner}-url"), status.as_u16(), &String::from_utf8_lossy(&body)));
    }
    let mut response = (status, body).into_response();
    for name in [header::CONTENT_TYPE, header::RETRY_AFTER, IDEMPOTENT_REPLAYED] {
        if let Some(value) = answered.get(&name) {
            response.headers_mut().insert(name, value.clone());
        }
    }
    Ok(response)
}
