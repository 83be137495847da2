//! Batches that guess, or read without locks, and check that in the one statement that writes.

use serde_json::json;
use txshop_barrier::{Code, Writes};
use uuid::Uuid;

use crate::harness::*;

#[tokio::test]
async fn writes_take_effect_together_or_not_at_all_and_say_why_not() {
    with_shop(&[], async |shop| {
        shop.sql(
            "postgres",
            "CREATE TABLE seats (id int PRIMARY KEY, guest text); INSERT INTO seats VALUES (1, 'ada')",
        )
        .await;
        let mut connection = shop.database("postgres").unwrap().acquire().await.unwrap();
        let mut send = async |new_id: i32, old_guest: &str| {
            let mut writes = Writes::default();
            writes.wait_for_no_lock();
            writes.push("INSERT INTO seats VALUES ($1, $2)").bind(new_id).bind("'$1").must_change(1, Code::Internal);
            let update = writes.push("UPDATE seats SET guest = $2 WHERE guest = $1");
            update.bind(old_guest).bind("bob").must_change(1, Code::NotFound);
            writes.send(&mut connection).await.map_err(|problem| problem.code)
        };
        assert_eq!(send(2, "nobody").await, Err(Code::NotFound));
        assert_eq!(send(1, "ada").await, Err(Code::AlreadyExists));
        let gate = shop.gate("postgres", "SELECT FROM seats FOR UPDATE").await;
        assert_eq!(send(2, "ada").await, Err(Code::Busy));
        gate.open().await;
        assert_eq!(shop.count("postgres", "seats WHERE id = 2 OR guest = 'bob'").await, 0);
        assert_eq!(send(2, "ada").await, Ok(()));
        assert_eq!(shop.count("postgres", "seats WHERE (id, guest) IN ((1, 'bob'), (2, '''$1'))").await, 2);
    })
    .await;
}

/// In mode `mq` the half message is stored between the read and the write, so a gate at the broker can hold a batch there.
#[tokio::test]
async fn a_row_that_changes_between_the_read_and_the_write_is_decided_again() {
    with_shop(&[], async |shop| {
        let goods = shop.goods(10, 1_000).await;
        let gate = shop.gate_inserts("coordinator", "txshop_half_messages", "NEW.producer = 'stock'").await;
        let id = shop.order("mq", &[ASYNC], &goods.basket()).await.id();
        shop.until_blocked("coordinator", "INSERT INTO txshop_half_messages").await;
        let restock = shop.post(&format!("/products/{}/restock", goods.name), &[], &json!({"quantity": 5})).await;
        assert_eq!(restock.status, 200);
        gate.open().await;
        assert_eq!(shop.settled(&id).await["status"], "committed");
        let product = shop.get(&format!("/products/{}", goods.name)).await.json;
        assert_eq!([&product["available"], &product["sold"]], [14, 1]);
    })
    .await;
}

/// A wrong guess makes a service lock its rows for a while, so each case has a new one.
#[tokio::test]
async fn no_answer_rests_on_what_a_service_remembers_of_a_row() {
    with_shop(&[], async |shop| {
        let cases = [
            ("stock", 9, "products SET price_cents = 7 WHERE sku", "200 applied", json!(7)),
            ("stock", 9, "products SET supplied = sold, available = 0 WHERE sku", "409 out_of_stock", json!(null)),
            ("stock", 1, "products SET supplied = 2, available = 1 WHERE sku", "200 applied", json!(PRICE)),
            (
                "payment",
                9,
                "accounts SET supplied_cents = spent_cents, balance_cents = 0 WHERE customer",
                "409 insufficient_funds",
                json!(null),
            ),
        ];
        for (role, units, change, expected, total) in cases {
            let (service, goods) = (shop.replica(role, &[]).await, shop.goods(units, units * PRICE).await);
            let act =
                async || shop.post(&format!("{}/saga/action", service.url), &[], &goods.call(Uuid::new_v4())).await;
            assert_eq!(act().await.brief(), "200 applied");
            shop.sql(role, &format!("UPDATE {change} = '{}'", goods.name)).await;
            let reply = act().await;
            assert_eq!((reply.brief(), &reply.json["total_cents"]), (expected.into(), &total), "{change}");
        }
    })
    .await;
}

/// With stock's own half message held at the broker, the refusal has been decided and not yet written.
#[tokio::test]
async fn a_refusal_is_decided_again_if_the_row_is_filled_before_the_write() {
    with_shop(&[], async |shop| {
        let goods = shop.goods(0, 1_000).await;
        let gate = shop.gate_inserts("coordinator", "txshop_half_messages", "NEW.producer = 'stock'").await;
        let id = shop.order("mq", &[ASYNC], &goods.basket()).await.id();
        shop.until_blocked("coordinator", "INSERT INTO txshop_half_messages").await;
        shop.post(&format!("/products/{}/restock", goods.name), &[], &json!({"quantity": 1})).await;
        gate.open().await;
        assert_eq!(shop.settled(&id).await["status"], "committed");
    })
    .await;
}

#[tokio::test]
async fn no_second_phase_rests_on_what_a_service_remembers_of_its_record() {
    with_shop(&[], async |shop| {
        // Another hold keeps the table's constraints from noticing.
        let goods = shop.goods(9, 900).await;
        let (call, other) = (goods.call(Uuid::new_v4()), goods.call(Uuid::new_v4()));
        let replica = shop.replica("stock", &[]).await;
        shop.post("stock/tcc/try", &[], &other).await;
        shop.post("stock/tcc/try", &[], &call).await;
        assert_eq!(shop.post(&format!("{}/tcc/cancel", replica.url), &[], &call).await.brief(), "200 applied");
        assert_eq!(shop.post("stock/tcc/confirm", &[], &call).await.brief(), "409 already_cancelled");
        assert_eq!(shop.held(&goods).await, [1, 0, 0, 0]);
        shop.post("stock/tcc/cancel", &[], &other).await;
    })
    .await;
}

#[tokio::test]
async fn a_large_input_is_compressed_with_lz4() {
    with_shop(&[], async |shop| {
        let items = vec![json!({"sku": "pen", "quantity": 1}); 500];
        assert_eq!(shop.order("saga", &[PATIENT], &json!({"customer": "alice", "items": items})).await.status, 201);
        if shop
            .count("coordinator", "pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)")
            .await
            == 0
        {
            return skip("compression, since this Postgres was built without lz4");
        }
        assert_eq!(shop.count("coordinator", "transactions WHERE pg_column_compression(input) = 'lz4'").await, 1);
    })
    .await;
}
