//! One participant of the benchmark's flow, in several kinds. Its action adds one to an account.

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use axum::{Json, Router, body::Bytes, extract::State, routing::post, serve::ListenerExt};
use clap::Args;
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool, postgres::PgPoolOptions};
use tokio::net::TcpListener;
use txshop_barrier::{Answer, Applied, BatchService, BatchTx, Call, Effect, Problem, Service, Wait, Work};
use txshop_protocol::json;
use uuid::Uuid;

pub const ACCOUNTS: i32 = 1_000;

const TABLES: &str = "
    CREATE TABLE calls (tx_id uuid PRIMARY KEY);
    CREATE TABLE accounts (id int PRIMARY KEY, balance int8 NOT NULL) WITH (fillfactor = 50)";

const ADD_TO_ALL: &str = "
    UPDATE accounts SET balance = balance + change.amount
    FROM unnest($1::int4[], $2::int8[]) AS change (id, amount) WHERE accounts.id = ANY($1) AND accounts.id = change.id";

/// The actions that it has answered since it was last asked. A coordinator that does not tell its client of the end is timed by them.
static ANSWERED: AtomicUsize = AtomicUsize::new(0);

#[derive(Args, Debug)]
pub struct Options {
    port: u16,
    /// An empty database
    #[arg(long, env = "DATABASE_URL")]
    database_url: String,
}

#[derive(Serialize, Deserialize)]
struct Payload {
    input: Input,
}

#[derive(Serialize, Deserialize)]
struct Input {
    account: i32,
}

pub async fn run(options: Options) -> anyhow::Result<bool> {
    let pool = PgPoolOptions::new().test_before_acquire(false).connect(&options.database_url).await?;
    txshop_barrier::migrate(&pool).await?;
    sqlx::raw_sql(TABLES).execute(&pool).await?;
    sqlx::query("INSERT INTO accounts SELECT generate_series(0, $1 - 1), 0").bind(ACCOUNTS).execute(&pool).await?;
    let routes = Router::new()
        .route("/answered", post(async || Json(ANSWERED.swap(0, Relaxed))))
        .route("/instant/saga/action", post(async |_: Bytes| yes()))
        .route("/plain/saga/action", post(plain))
        .route("/bare/saga/action", post(bare))
        .route("/run/saga/action", post(with_run))
        .with_state(pool.clone())
        .nest("/service", txshop_barrier::routes(&pool, OneAtATime))
        .nest("/library", txshop_barrier::routes_with_max_batch(&pool, Library, 512));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)).await?;
    axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), routes).await?;
    Ok(true)
}

fn yes() -> Json<serde_json::Value> {
    ANSWERED.fetch_add(1, Relaxed);
    Json(serde_json::json!({}))
}

async fn add_one(tx: &mut PgConnection, input: &Input) -> Result<Answer, Problem> {
    sqlx::query("UPDATE accounts SET balance = balance + 1 WHERE id = $1").bind(input.account).execute(tx).await?;
    Ok(Answer::yes(()))
}

/// As a service without our library has it: one transaction for each call, with a row that stops a repeat.
async fn plain(State(pool): State<PgPool>, body: Bytes) -> Result<Json<serde_json::Value>, Problem> {
    #[derive(Deserialize)]
    struct Identified {
        tx_id: Uuid,
        input: Input,
    }
    let (Identified { tx_id, input }, mut tx) = (json::parse(&body)?, pool.begin().await?);
    let record = sqlx::query("INSERT INTO calls VALUES ($1) ON CONFLICT DO NOTHING").bind(tx_id);
    if record.execute(&mut *tx).await?.rows_affected() == 1 {
        add_one(&mut tx, &input).await?;
    }
    tx.commit().await?;
    Ok(yes())
}

/// The same with nothing to stop a repeat, which is what the barrier's cost is measured against.
async fn bare(State(pool): State<PgPool>, body: Bytes) -> Result<Answer, Problem> {
    let (Payload { input }, mut tx) = (json::parse(&body)?, pool.begin().await?);
    let answer = add_one(&mut tx, &input).await?;
    tx.commit().await?;
    Ok(answer)
}

async fn with_run(State(pool): State<PgPool>, call: Call) -> Result<Answer, Problem> {
    let mut tx = pool.begin().await?;
    let answer = txshop_barrier::run(&mut tx, call, async |tx, _, Payload { input }| add_one(tx, input).await).await?;
    tx.commit().await?;
    Ok(answer)
}

struct OneAtATime;

impl Service for OneAtATime {
    type Payload = Payload;

    async fn apply(&self, tx: &mut PgConnection, _: Effect, payload: &Payload) -> Result<Answer, Problem> {
        add_one(tx, &payload.input).await
    }
}

struct Library;

impl BatchService for Library {
    type Payload = Payload;
    type Pending = ();

    const BRANCH: &str = "bench";

    async fn apply(&self, tx: &mut BatchTx<'_>, work: &[Work<'_, Payload>], _: &Wait) -> Result<Vec<Applied>, Problem> {
        let mut changes = BTreeMap::<i32, i64>::new();
        for Work { effect, payload, .. } in work {
            *changes.entry(payload.input.account).or_default() += if *effect == Some(Effect::Revert) { -1 } else { 1 };
        }
        let (accounts, amounts): (Vec<_>, Vec<_>) = changes.into_iter().unzip();
        tx.writes().push(ADD_TO_ALL).bind(accounts).bind(amounts);
        Ok(work.iter().map(|_| Applied::Answered(Answer::yes(()))).collect())
    }

    fn answered(&self, _: &Call, answer: &Answer) {
        ANSWERED.fetch_add(usize::from(answer.is_yes()), Relaxed);
    }
}
