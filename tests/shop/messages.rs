//! The outbox and the broker.

use futures::future::join_all;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{broker::with_shop_on, harness::*};

fn action(mode: &str, goods: &Goods, tx_id: Uuid) -> Value {
    json!({"op": format!("{mode}/action"), "body": goods.call(tx_id)})
}

fn enqueue(call: &str) -> String {
    format!("INSERT INTO txshop_outbox (topic, id, payload) VALUES ('payment', gen_random_uuid(), '{call}')")
}

/// A half message from stock that charges the customer.
fn half(id: Uuid, goods: &Goods) -> Value {
    let call = action("saga", goods, id).to_string();
    json!({"id": id, "producer": "stock", "messages": [{"topic": "payment", "id": id, "payload": call}]})
}

/// What holds on every transport.
async fn check_transport(shop: &Shop) {
    outbox_rows_that_commit_out_of_order_are_all_delivered(shop).await;
    a_batch_that_its_sender_left_behind_is_delivered(shop).await;
    an_undeliverable_message_is_visible_kept_and_in_nobodys_way(shop).await;
    check_back_fences_a_local_transaction_that_has_none_and_the_attempt_is_made_again(shop).await;
    an_order_that_was_accepted_never_times_out(shop).await;
}

#[tokio::test]
async fn on_our_own_transports() {
    with_shop(&[], check_transport).await;
}

#[tokio::test]
async fn on_rocketmq() {
    with_shop_on("rocketmq", async |shop, _| check_transport(shop).await).await;
}

#[tokio::test]
async fn on_kafka() {
    with_shop_on("kafka", async |shop, _| check_transport(shop).await).await;
}

async fn outbox_rows_that_commit_out_of_order_are_all_delivered(shop: &Shop) {
    let goods = shop.goods(0, 900).await;
    let charge = || enqueue(&action("saga", &goods, Uuid::new_v4()).to_string());
    let earlier = shop.gate("stock", &charge()).await;
    shop.sql("stock", &charge()).await;
    until("the later row is delivered", async || shop.held(&goods).await[3] == 1).await;
    earlier.open().await;
    until("the earlier row is too", async || shop.held(&goods).await[3] == 2).await;
}

async fn a_batch_that_its_sender_left_behind_is_delivered(shop: &Shop) {
    let goods = shop.goods(0, 900).await;
    let calls = [(); 3].map(|()| format!("'{}'", action("saga", &goods, Uuid::new_v4()))).join(",");
    let insert = format!(
        "INSERT INTO txshop_outbox_batches (due_at, topic, ids, payloads)
             VALUES (now(), 'payment', array_fill(gen_random_uuid(), '{{3}}'), ARRAY[{calls}])"
    );
    shop.sql("stock", &insert).await;
    shop.assert_at_rest().await;
    assert_eq!(shop.held(&goods).await[3], 3);
}

async fn an_undeliverable_message_is_visible_kept_and_in_nobodys_way(shop: &Shop) {
    shop.sql("stock", &enqueue("not even JSON")).await;
    for mode in ["outbox", "mq"] {
        let (cursed, fine) = (shop.goods(9, 900).await, shop.goods(9, 900).await);
        shop.sql(
            "payment",
            &format!(
                "ALTER TABLE accounts ADD CONSTRAINT curse CHECK (customer <> '{}' OR spent_cents = 0)",
                cursed.name
            ),
        )
        .await;
        let id = shop.order(mode, &[ASYNC, ("x-tx-timeout-ms", "2000")], &cursed.basket()).await.id();
        let target = format!("/orders/{id}");
        until("retries are made on request", async || {
            shop.post(&format!("{target}/retry"), &[], &json!(null)).await;
            shop.get(&target).await.json["attempts"].as_u64() > Some(100)
        })
        .await;
        let stuck = shop.stuck(&id).await;
        assert!(
            stuck["last_error"].as_str().unwrap().contains("curse") && has_step(&stuck, "stock action applied"),
            "{stuck}"
        );
        assert_eq!(shop.order(mode, &[PATIENT], &fine.basket()).await.status, 201);
        shop.sql("payment", "ALTER TABLE accounts DROP CONSTRAINT curse").await;
        assert_eq!(shop.settled(&id).await["status"], "committed");
    }
    until("the bad row says why", async || {
        shop.count("stock", "undelivered_messages WHERE last_error IS NOT NULL").await == 1
    })
    .await;
    until("it is removed by hand", async || {
        shop.sql("stock", "DELETE FROM txshop_outbox").await;
        shop.count("stock", "txshop_outbox").await == 0
    })
    .await;
}

async fn check_back_fences_a_local_transaction_that_has_none_and_the_attempt_is_made_again(shop: &Shop) {
    let (goods, slow) =
        (shop.goods(9, 900).await, shop.gate_inserts("stock", "txshop_verdicts", "NEW.committed").await);
    let id = shop.order("mq", &[ASYNC, PATIENT], &goods.basket()).await.id();
    shop.order_when(&format!("/orders/{id}"), "check-back wins", |order| has_step(order, "stock check-back rollback"))
        .await;
    assert_eq!(shop.held(&goods).await, [0; 4]);
    slow.open().await;
    assert_eq!(shop.settled(&id).await["status"], "committed");
    assert_eq!(shop.held(&goods).await, [0, 1, 0, 1]);
}

async fn an_order_that_was_accepted_never_times_out(shop: &Shop) {
    for mode in ["outbox", "mq"] {
        let goods = shop.goods(9, 900).await;
        let gate = shop.gate_payment(&goods).await;
        let headers = [ASYNC, ("x-tx-fault", "order.forward=lose-reply*9999"), ("x-tx-timeout-ms", "2000")];
        let id = shop.order(mode, &headers, &goods.basket()).await.id();
        shop.order_when(&format!("/orders/{id}"), "the fence loses", |order| {
            has_step(order, "order fence already_accepted")
        })
        .await;
        gate.open().await;
        assert_eq!(shop.settled(&id).await["status"], "committed");
    }
}

#[tokio::test]
async fn three_relays_at_once_apply_each_message_once_and_purge_it() {
    with_shop(&["--outbox-poll-ms=20"], async |shop| {
        let polling = ["--outbox-poll-ms=5", "--max-batch=7"];
        let _relays = [shop.replica("stock", &polling).await, shop.replica("stock", &polling).await];
        let goods = shop.goods(200, 20_000).await;
        let basket = goods.basket();
        assert!(
            join_all((0..200).map(|_| shop.order("outbox", &[PATIENT], &basket)))
                .await
                .iter()
                .all(|reply| reply.status == 201)
        );
        assert_eq!(shop.held(&goods).await, [0, 200, 0, 200]);
        until("the outbox is empty", async || shop.count("stock", "undelivered_messages").await == 0).await;
    })
    .await;
}

#[tokio::test]
async fn of_a_batch_only_what_was_not_taken_is_sent_again() {
    with_shop(&[], async |shop| {
        let (free, locked, id) = (shop.goods(0, 900).await, shop.goods(0, 900).await, Uuid::new_v4());
        let mut both = half(id, &free);
        both["messages"].as_array_mut().unwrap().push(half(Uuid::new_v4(), &locked)["messages"][0].take());
        let gate = shop.gate_payment(&locked).await;
        shop.sql("stock", &format!("INSERT INTO txshop_verdicts VALUES ('{id}', true)")).await;
        shop.post("/internal/half", &[], &both).await;
        shop.post("/internal/verdict", &[], &json!({"id": id, "committed": true})).await;
        shop.until_blocked("payment", "SELECT customer").await;
        until("one is left", async || shop.count("coordinator", "undelivered_messages").await == 1).await;
        let repeats = r#"txshop_barrier_outcomes_total{mode="saga",op="action",outcome="duplicate"}"#;
        assert_eq!(shop.metric("payment", repeats).await, Some(0.0), "the message that was taken came again");
        assert_eq!((shop.held(&free).await[3], shop.held(&locked).await[3]), (1, 0));
        gate.open().await;
        until("it follows", async || shop.held(&locked).await[3] == 1).await;
    })
    .await;
}

#[tokio::test]
async fn check_back_waits_for_a_local_transaction_that_has_its_verdict() {
    with_shop(&[], async |shop| {
        let (goods, id) = (shop.goods(0, 900).await, Uuid::new_v4());
        let slow = shop.gate("stock", &format!("INSERT INTO txshop_verdicts VALUES ('{id}', true)")).await;
        shop.post("/internal/half", &[], &half(id, &goods)).await;
        shop.until_blocked("stock", "INSERT INTO txshop_verdicts").await;
        assert_eq!(shop.held(&goods).await[3], 0, "a consumer saw a half message");
        slow.open().await;
        until("it is delivered", async || shop.held(&goods).await[3] == 1).await;
    })
    .await;
}

#[tokio::test]
async fn the_first_verdict_is_final() {
    with_shop(&[], async |shop| {
        let goods = shop.goods(0, 900).await;
        // Check-back would give a verdict of its own, so it is held up.
        let gate = shop.gate("stock", "LOCK TABLE txshop_verdicts").await;
        for (verdicts, charged) in [([false, true], 0), ([true, false], 1)] {
            let id = Uuid::new_v4();
            assert_eq!(shop.post("/internal/half", &[], &half(id, &goods)).await.status, 200);
            for committed in verdicts {
                let verdict = json!({"id": id, "committed": committed});
                assert_eq!(shop.post("/internal/verdict", &[], &verdict).await.status, 200);
            }
            shop.assert_at_rest().await;
            assert_eq!(shop.held(&goods).await[3], charged);
        }
        gate.open().await;
    })
    .await;
}

#[tokio::test]
async fn a_half_message_outlasts_any_absence_of_its_producer() {
    with_shop(&[], async |shop| {
        let (goods, id) = (shop.goods(0, 900).await, Uuid::new_v4());
        let outage = shop.take_down("stock").unwrap();
        shop.sql("stock", &format!("INSERT INTO txshop_verdicts VALUES ('{id}', true)")).await;
        shop.post("/internal/half", &[], &half(id, &goods)).await;
        shop.sql(
            "coordinator",
            "UPDATE txshop_half_messages SET created_at = now() - interval '5 years', checks = 1000000",
        )
        .await;
        until("it is still asked about", async || {
            shop.count("coordinator", "txshop_half_messages WHERE checks > 1000001").await == 1
        })
        .await;
        drop(outage);
        shop.until_ready("stock").await;
        until("it is delivered", async || shop.held(&goods).await[3] == 1).await;
    })
    .await;
}
