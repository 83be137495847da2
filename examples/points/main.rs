//! A loyalty-points service that joins TCC and Saga orders: one point for each 100 cents. It uses
//! nothing from txshop, so copy this file and `schema.sql`, and change the rules.
//!
//! It has no authentication and listens on loopback only.

use std::env;

use anyhow::Context;
use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::PgPool;
use uuid::Uuid;

#[derive(Deserialize)]
struct Call {
    tx_id: Uuid,
    customer: Option<String>,
    total_cents: Option<i64>,
}

type Reply = (StatusCode, Json<Value>);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool =
        PgPool::connect(&env::var("DATABASE_URL").context("DATABASE_URL must name a Postgres database")?).await?;
    sqlx::raw_sql(include_str!("schema.sql")).execute(&pool).await?;
    let routes = Router::new().route("/{protocol}/{op}", post(call)).route("/points/{customer}", get(balance));
    let listener =
        tokio::net::TcpListener::bind(format!("127.0.0.1:{}", env::var("PORT").unwrap_or("8090".into()))).await?;
    println!("points listens on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, routes.with_state(pool)).await?)
}

async fn call(State(pool): State<PgPool>, Path(route): Path<(String, String)>, Json(call): Json<Call>) -> Reply {
    // Anything but a 200 or a 409 tells the coordinator to ask again.
    apply(&pool, &format!("{}/{}", route.0, route.1), call).await.unwrap_or_else(unavailable)
}

/// The barrier record and the business change share one local transaction.
async fn apply(pool: &PgPool, op: &str, call: Call) -> sqlx::Result<Reply> {
    let mut transaction = pool.begin().await?;
    // FOR UPDATE cannot lock a row that is not there. This makes racing calls queue on the primary key.
    let lock = "INSERT INTO barrier (tx_id) VALUES ($1) ON CONFLICT (tx_id) DO UPDATE SET state = barrier.state
                RETURNING state, customer, points";
    let (state, mut customer, mut points): (String, String, i64) =
        sqlx::query_as(lock).bind(call.tx_id).fetch_one(&mut *transaction).await?;

    // Only a first phase takes anything from its caller. The second acts on what was recorded.
    if state == "new" && matches!(op, "tcc/try" | "saga/action") {
        let (Some(name), Some(total_cents @ 0..)) = (call.customer, call.total_cents) else {
            return Ok(problem(StatusCode::BAD_REQUEST, "customer_and_total_cents_needed"));
        };
        (customer, points) = (name, total_cents / 100);
    }
    // Returning early rolls the transaction back.
    let (next_state, pending, earned) = match (state.as_str(), op) {
        ("new", "tcc/try") => ("tried", points, 0),
        ("new", "saga/action") => ("done", 0, points),
        ("tried", "tcc/confirm") => ("confirmed", -points, points),
        ("tried", "tcc/cancel") => ("cancelled", -points, 0),
        ("done", "saga/compensate") => ("cancelled", 0, -points),
        ("new", "tcc/cancel" | "saga/compensate") => ("cancelled", 0, 0),

        ("tried" | "confirmed", "tcc/try")
        | ("done", "saga/action")
        | ("confirmed", "tcc/confirm")
        | ("cancelled", "tcc/cancel" | "saga/compensate") => return Ok(success("duplicate")),
        ("cancelled", "tcc/try" | "tcc/confirm" | "saga/action") => {
            return Ok(problem(StatusCode::CONFLICT, "already_cancelled"));
        }
        ("confirmed", "tcc/cancel") => return Ok(problem(StatusCode::CONFLICT, "already_confirmed")),
        ("new", "tcc/confirm") => return Ok(problem(StatusCode::CONFLICT, "not_tried")),
        ("new", _) => return Ok(problem(StatusCode::NOT_FOUND, "not_found")),
        _ => return Ok(problem(StatusCode::UNPROCESSABLE_ENTITY, "tx_id_reused")),
    };

    let record = sqlx::query("UPDATE barrier SET state = $2, customer = $3, points = $4 WHERE tx_id = $1");
    record.bind(call.tx_id).bind(next_state).bind(&customer).bind(points).execute(&mut *transaction).await?;
    let is_empty_cancel = (state.as_str(), next_state) == ("new", "cancelled");
    if !is_empty_cancel {
        let open = sqlx::query("INSERT INTO points VALUES ($1, 0, 0) ON CONFLICT DO NOTHING");
        open.bind(&customer).execute(&mut *transaction).await?;
        let change = sqlx::query("UPDATE points SET pending = pending + $2, earned = earned + $3 WHERE customer = $1");
        change.bind(&customer).bind(pending).bind(earned).execute(&mut *transaction).await?;
    }
    transaction.commit().await?;
    Ok(success(if is_empty_cancel { "empty_cancel" } else { "applied" }))
}

async fn balance(State(pool): State<PgPool>, Path(customer): Path<String>) -> Reply {
    let select = sqlx::query_as("SELECT pending, earned FROM points WHERE customer = $1").bind(customer);
    select.fetch_optional(&pool).await.map_or_else(unavailable, |row| {
        let (pending, earned): (i64, i64) = row.unwrap_or_default();
        (StatusCode::OK, Json(json!({"pending": pending, "earned": earned})))
    })
}

fn success(outcome: &str) -> Reply {
    (StatusCode::OK, Json(json!({"outcome": outcome})))
}

fn problem(status: StatusCode, code: &str) -> Reply {
    (status, Json(json!({"code": code})))
}

fn unavailable(error: sqlx::Error) -> Reply {
    eprintln!("database: {error}");
    problem(StatusCode::SERVICE_UNAVAILABLE, "unavailable")
}
