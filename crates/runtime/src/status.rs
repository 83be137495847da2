//! The routes that every role has: health, readiness, metrics and its OpenAPI file.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{Router, extract::State, http::header, routing::get};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use txshop_wire::{Code, Problem, ProblemDetails, Role};
use utoipa::openapi::{
    InfoBuilder, OpenApi, SecurityRequirement,
    security::{Http, HttpAuthScheme, SecurityScheme},
};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::db::{Database, unless_silent};

const SECONDS: &[f64] =
    &[0.001, 0.002, 0.003, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 5.0, 10.0, 60.0];
const SIZES: &[f64] = &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0];

/// A role listens at once, but does no work until its database is migrated.
#[derive(Clone, Default)]
pub struct Readiness {
    migrated: Arc<AtomicBool>,
    draining: Arc<AtomicBool>,
}

impl Readiness {
    pub fn open(&self) {
        self.migrated.store(true, Ordering::Release);
    }

    pub fn drain(&self) {
        self.draining.store(true, Ordering::Release);
    }

    pub fn check(&self) -> Result<(), Problem> {
        let migrated = self.migrated.load(Ordering::Acquire);
        migrated.then_some(()).ok_or_else(|| Code::Unavailable.because("starting: waiting for the database"))
    }

    pub fn check_not_draining(&self) -> Result<(), Problem> {
        let draining = self.draining.load(Ordering::Acquire);
        (!draining).then_some(()).ok_or_else(|| Code::Unavailable.because("shutting down"))
    }
}

#[derive(Clone)]
pub struct Status {
    pub readiness: Readiness,
    database: Database,
    metrics: PrometheusHandle,
}

impl Status {
    /// Call it before anything that counts, since it installs the metrics recorder.
    pub fn new(database: &Database) -> anyhow::Result<Self> {
        let metrics = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), SECONDS)?
            .set_buckets_for_metric(Matcher::Suffix("_size".into()), SIZES)?
            .install_recorder()?;
        let upkeep = metrics.clone();
        // Samples pile up until this folds them into their buckets.
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                upkeep.run_upkeep();
            }
        });
        Ok(Self { readiness: Readiness::default(), database: database.clone(), metrics })
    }

    /// Adds these routes to a role's own.
    pub fn complete(&self, role: Role, api: OpenApiRouter) -> Router {
        let own = OpenApiRouter::new().routes(routes!(healthz)).routes(routes!(readyz)).routes(routes!(metrics));
        let (router, openapi) = api.merge(own.with_state(self.clone())).split_for_parts();
        let document = bytes::Bytes::from(txshop_wire::json::text(&describe(role, openapi)));
        router.route("/openapi.json", get(async move || ([(header::CONTENT_TYPE, "application/json")], document)))
    }
}

/// Any route can fail with problem details.
#[derive(utoipa::IntoResponses)]
pub enum Problems {
    /// The request was refused, and changed nothing.
    #[response(status = "4XX", content_type = "application/problem+json")]
    Refused(ProblemDetails),
    /// Try again after `Retry-After`.
    #[response(status = 503, content_type = "application/problem+json")]
    Unavailable(ProblemDetails),
}

fn describe(role: Role, mut openapi: OpenApi) -> OpenApi {
    #[derive(utoipa::OpenApi)]
    #[openapi(components(schemas(ProblemDetails)))]
    struct Shared;

    openapi.merge(<Shared as utoipa::OpenApi>::openapi());
    openapi.info = InfoBuilder::new().title(format!("txshop {role}")).version(env!("CARGO_PKG_VERSION")).build();
    let components = openapi.components.get_or_insert_default();
    components.add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    openapi.security = Some(vec![SecurityRequirement::default(), SecurityRequirement::new("token", [""; 0])]);
    openapi
}

/// The process is running
#[utoipa::path(get, path = "/healthz", tag = "status", responses((status = 200, body = str), Problems))]
async fn healthz() -> &'static str {
    "ok\n"
}

/// The role can take work
#[utoipa::path(get, path = "/readyz", tag = "status", responses((status = 200, body = str), Problems))]
async fn readyz(State(status): State<Status>) -> Result<&'static str, Problem> {
    status.readiness.check_not_draining()?;
    unless_silent(sqlx::query("SELECT 1").execute(&status.database.pool)).await?;
    Ok("ready\n")
}

/// Prometheus metrics
#[utoipa::path(get, path = "/metrics", tag = "status", responses((status = 200, body = str), Problems))]
async fn metrics(State(status): State<Status>) -> String {
    status.metrics.render()
}
