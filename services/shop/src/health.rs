//! What an operator asks first: who is down, and how much is waiting.

use std::{collections::BTreeMap, time::Duration};

use axum::{Json, extract::State, http::Method};
use futures::future::join_all;
use serde::Serialize;
use txshop_protocol::{Problem, json};
use txshop_runtime::peer::Peer;
use txshop_server::status::Problems;
use utoipa::ToSchema;

use crate::Shared;

const PATIENCE: Duration = Duration::from_millis(1_500);

#[derive(Serialize, ToSchema)]
pub struct Health {
    /// For each service, null if it is ready, or else why not.
    services: BTreeMap<String, Option<String>>,
    unfinished_orders: i64,
    /// Null if there is none.
    oldest_unfinished_seconds: Option<f64>,
}

/// Which services are ready, and how many orders are unfinished
#[utoipa::path(get, path = "/shop/health", tag = "shop", responses((status = 200, body = Health), Problems))]
pub async fn health(State(shop): Shared) -> Result<Json<Health>, Problem> {
    let node = &shop.coordinator.node;
    let services = node.members().map(async |service| (service.name.to_string(), why_not_ready(service).await));
    let unfinished = sqlx::query_as("SELECT count(*), date_part('epoch', now() - min(logged_at)) FROM open_orders");
    let (services, unfinished) = tokio::join!(join_all(services), unfinished.fetch_one(&node.database.pool));
    let (unfinished_orders, oldest_unfinished_seconds) = unfinished?;
    Ok(Json(Health { services: services.into_iter().collect(), unfinished_orders, oldest_unfinished_seconds }))
}

async fn why_not_ready(service: &Peer) -> Option<String> {
    match service.send(Method::GET, &["readyz"], |request| request.timeout = PATIENCE).await {
        Ok(response) if response.status.is_success() => None,
        Ok(response) => {
            Some(json::parse(&response.body).unwrap_or_else(|_| service.unanswered(response.status, &response.body)))
                .map(|problem: Problem| problem.detail)
        }
        Err(problem) => Some(problem.detail),
    }
}
