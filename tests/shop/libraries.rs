//! The two libraries, as someone else's program uses them. The shop only lends its Postgres.

use axum::{Router, extract::State, routing::post};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::{PgConnection, PgPool};
use txshop_barrier::{Answer, Call, Effect, Problem, Service};
use txshop_outbox::{Broker, Http, Message, Producer, Received, Relay, RemoteBroker};
use uuid::Uuid;

use crate::harness::*;

#[derive(Serialize, Deserialize)]
struct Booking {
    flight: String,
    note: Option<String>,
}

struct Seats;

impl Service for Seats {
    type Payload = Booking;

    /// It writes before it refuses or fails, which the barrier must discard.
    async fn apply(&self, tx: &mut PgConnection, effect: Effect, booking: &Booking) -> Result<Answer, Problem> {
        let insert = sqlx::query("INSERT INTO effects VALUES ($1, $2, txid_current())");
        insert.bind(&booking.flight).bind(format!("{effect:?}")).execute(&mut *tx).await?;
        sqlx::query("SELECT 1 / ($1 <> 'broken')::int FROM flights WHERE name = $1 FOR UPDATE")
            .bind(&booking.flight)
            .execute(tx)
            .await?;
        Ok(if booking.flight == "full" {
            Answer::no("sold_out", "no seat")
        } else {
            Answer::yes(json!({"note": booking.note}))
        })
    }
}

async fn by_hand(State(pool): State<PgPool>, call: Call) -> Result<Answer, Problem> {
    let mut tx = pool.begin().await?;
    let answer =
        txshop_barrier::run(&mut tx, call, async |tx, effect, booking| Seats.apply(tx, effect, booking).await).await?;
    tx.commit().await?;
    Ok(answer)
}

/// Gives the URL of the library's routes. Those on `run` are under `/own`.
async fn airline(shop: &Shop) -> String {
    let pool = shop.database("postgres").unwrap();
    // Replicas that start together.
    join_all([(); 3].map(|()| txshop_barrier::migrate(&pool))).await.into_iter().for_each(Result::unwrap);
    let tables = "CREATE TABLE effects (flight text, effect text, transaction int8);
                  CREATE TABLE flights AS SELECT unnest('{free, full, broken, locked}'::text[]) AS name";
    shop.sql("postgres", tables).await;
    mock(
        txshop_barrier::routes(&pool, Seats)
            .merge(Router::new().route("/own/{mode}/{step}", post(by_hand)).with_state(pool)),
    )
    .await
}

fn booking(flight: &str) -> Value {
    json!({"tx_id": Uuid::new_v4(), "flight": flight, "note": "it's a long note ".repeat(20)})
}

#[tokio::test]
async fn a_services_own_sql_runs_once_for_each_branch_and_its_answer_is_replayed() {
    with_shop(&[], async |shop| {
        let url = airline(shop).await;
        let protocols =
            [("tcc/try", "tcc/cancel"), ("xa/prepare", "xa/rollback"), ("own/saga/action", "own/saga/compensate")];
        for (first, undo) in protocols.map(|(first, undo)| (format!("{url}/{first}"), format!("{url}/{undo}"))) {
            let call = booking("free");
            for branch in [&[][..], &[("x-tx-branch", "way back")]] {
                let replies = join_all([(); 4].map(|()| shop.post(&first, branch, &call))).await;
                assert_eq!(
                    replies.iter().filter(|reply| reply.brief() == "200 applied").count(),
                    1,
                    "{first} {replies:?}"
                );
                let repeat = shop.post(&first, branch, &call).await;
                assert_eq!((repeat.brief(), &repeat.json["note"]), ("200 duplicate".into(), &call["note"]));
                let changed = json!({"tx_id": call["tx_id"], "flight": "full"});
                assert_eq!(shop.post(&first, branch, &changed).await.brief(), "422 tx_id_reused");
                // It acts on what was recorded, whatever this body says.
                assert_eq!(shop.post(&undo, branch, &changed).await.brief(), "200 applied");
                assert_eq!(shop.post(&first, branch, &call).await.brief(), "409 already_cancelled");
            }
            let (full, broken) = (booking("full"), booking("broken"));
            for _ in 0..2 {
                assert_eq!(shop.post(&first, &[], &full).await.brief(), "409 sold_out");
                assert_eq!(shop.post(&first, &[], &broken).await.brief(), "500 internal");
            }
        }
        for effect in ["Hold", "Release", "Apply", "Revert"] {
            assert_eq!(shop.count("postgres", &format!("effects WHERE effect = '{effect}'")).await, 2, "{effect}");
        }
        assert_eq!(shop.count("postgres", "effects WHERE flight <> 'free'").await, 0);
    })
    .await;
}

#[tokio::test]
async fn single_calls_share_commits_and_no_refused_broken_or_locked_one_harms_its_neighbours() {
    with_shop(&[], async |shop| {
        let action = format!("{}/saga/action", airline(shop).await);
        let gate = shop.gate("postgres", "SELECT FROM flights WHERE name = 'locked' FOR UPDATE").await;
        let flights = ["free", "full", "free", "broken"].repeat(50).into_iter().chain(["locked"]);
        let replies =
            join_all(flights.map(async |flight| (flight, shop.post(&action, &[], &booking(flight)).await.status)))
                .await;
        let expected = [("free", 200), ("full", 409), ("broken", 500), ("locked", 503)];
        assert!(replies.iter().all(|reply| expected.contains(reply)), "{replies:?}");
        gate.open().await;
        assert_eq!(shop.count("postgres", "effects").await, 100);
        assert!(shop.count("postgres", "(SELECT DISTINCT transaction FROM effects) AS commits").await < 100);
    })
    .await;
}

#[tokio::test]
async fn a_batch_keeps_each_yes_once_wherever_its_first_no_stands() {
    with_shop(&[], async |shop| {
        let batch = format!("{}/batch", airline(shop).await);
        for flights in ["free free", "full free full free", "free free full free", "free broken"] {
            shop.sql("postgres", "TRUNCATE effects").await;
            let calls = flights.split(' ').map(|flight| json!({"op": "saga/action", "body": booking(flight)}));
            let reply = shop.post(&batch, &[], &json!({"calls": Vec::from_iter(calls)})).await;
            let agreed = reply.json["results"].as_array().unwrap().iter().map(|result| result["status"] == 200);
            assert!(agreed.eq(flights.split(' ').map(|flight| flight == "free")), "{reply:?}");
            assert_eq!(shop.count("postgres", "effects").await, flights.matches("free").count() as i64, "{flights}");
        }
    })
    .await;
}

#[tokio::test]
async fn the_outbox_example_awards_each_booking_once_through_kills_at_the_worst_moments() {
    with_shop(&[], async |shop| {
        let ports = [free_port(), free_port()];
        let start = async |role: &str| {
            let mut command = example("outbox", &shop.database_url("postgres"));
            command.arg(role).envs(["HOTEL", "AIRLINE"].into_iter().zip(ports.map(|port| format!("127.0.0.1:{port}"))));
            Process::start(command, ports[usize::from(role == "airline")]).await
        };
        let (hotel, airline) = (start("hotel").await, start("airline").await);
        let bookings = format!("{}/bookings", hotel.url);
        let book = async |guests: std::ops::Range<u32>| {
            let replies =
                join_all(guests.map(async |guest| shop.post(&bookings, &[], &json!(guest)).await.status)).await;
            assert!(replies.iter().all(|status| *status == 200));
        };

        // The consumer dies in the middle of its transaction.
        let gate = shop.gate_inserts("postgres", "miles", "true").await;
        book(0..20).await;
        shop.until_blocked("postgres", "INSERT INTO miles").await;
        drop(airline);
        gate.open().await;
        assert_eq!(shop.count("postgres", "miles").await, 0);

        // The producer dies after the consumer has committed, and before it can know.
        let (_airline, gate) = (start("airline").await, shop.gate_inserts("postgres", "miles", "true").await);
        book(20..40).await;
        shop.until_blocked("postgres", "INSERT INTO miles").await;
        drop(hotel);
        gate.open().await;
        assert!(shop.count("postgres", "txshop_outbox_waiting").await > 0);

        let _hotel = start("hotel").await;
        until("the outbox is empty", async || shop.count("postgres", "txshop_outbox_waiting").await == 0).await;
        assert_eq!(shop.count("postgres", "miles").await, 40);
        assert_eq!(
            shop.count("postgres", "(SELECT guest FROM bookings EXCEPT SELECT guest FROM miles) AS lost").await,
            0
        );
    })
    .await;
}

#[tokio::test]
async fn a_half_message_is_delivered_only_if_its_transaction_commits_even_with_no_verdict() {
    with_shop(&[], async |shop| {
        let (pool, port) = (shop.database("postgres").unwrap(), free_port());
        txshop_outbox::migrate(&pool).await.unwrap();
        let (heard, mut delivered) = tokio::sync::mpsc::unbounded_channel();
        let consumer =
            mock(Router::new().fallback(async move |it: Received<String>| heard.send(it.payload).unwrap())).await;
        let producer =
            Producer::new(&pool, "hotel", RemoteBroker::new(&format!("http://127.0.0.1:{port}"), None).unwrap());
        let relay = Relay::new(&pool).topic("bookings", Http::new(&consumer).unwrap());
        let broker = Broker::new(relay).producer("hotel", &mock(producer.routes()).await, None).unwrap();
        broker.start();
        let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        tokio::spawn(axum::serve(listener, broker.routes()).into_future());

        let message = |text: &str| vec![Message::new("bookings", &text).unwrap()];
        producer.commit(pool.begin().await.unwrap(), message("told")).await.unwrap();
        for (text, commits) in [("rolled back", false), ("silent", true)] {
            let mut tx = pool.begin().await.unwrap();
            let mut writes = txshop_outbox::Writes::default();
            producer.send_half(&mut writes, message(text)).await.unwrap();
            writes.send(&mut tx).await.unwrap();
            if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
        }
        let waiting = "(SELECT id FROM txshop_half_messages UNION ALL SELECT id FROM txshop_outbox_waiting) AS waiting";
        until("the broker is empty", async || shop.count("postgres", waiting).await == 0).await;
        let texts: std::collections::BTreeSet<_> = std::iter::from_fn(|| delivered.try_recv().ok()).collect();
        assert_eq!(Vec::from_iter(texts), ["silent", "told"]);
    })
    .await;
}
