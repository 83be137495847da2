//! One participant's, row's or transaction's trouble stays its own.

use futures::future::join_all;
use serde_json::json;
use uuid::Uuid;

use crate::{flows::*, harness::*};

const FLOW: &str = "name = 'trip'\ntimeout = '1h'\nparticipant = [{name = 'a', url = 'URL/a', call_timeout = '1h'}, {name = 'b', url = 'URL/b'}]";

#[tokio::test]
async fn cancels_that_hang_hold_up_no_other_call_to_their_participant() {
    let stage = Stage::start().await;
    let (file, tcc) = (stage.file(FLOW), ("x-tx-mode", "tcc"));
    let (shop, input, unawaited) = (start_flows(&file, &[]).await, json!({}), [tcc, ASYNC]);
    stage.answer("/a/tcc/cancel", 0, None, "");
    stage.answer("/b/tcc/try", 409, None, "");
    join_all((0..300).map(|_| shop.post(START, &unawaited, &input))).await;
    until("all are cancelling", async || stage.heard("/b/tcc/cancel").len() >= 300).await;
    stage.answer("/b/tcc/try", 200, None, "");
    assert_eq!(shop.post(START, &[tcc, ("prefer", "wait=60")], &input).await.brief(), "201 committed");
}

#[tokio::test]
async fn a_retry_after_is_kept_to_and_its_transactions_leave_room_for_others() {
    let stage = Stage::start().await;
    let (file, mut up) = (stage.file(FLOW), txshop(&["up", "--no-shop", "--flow"]));
    up.arg(file.path()).env("TXSHOP_MAX_IN_FLIGHT", "1");
    let (shop, mut ids) = (Shop::start(up, None).await, Vec::new());
    for (count, wait) in [(1, "600"), (2, "Tue, 31 Dec 2999 23:59:59 GMT")] {
        stage.answer("/b/saga/action", 429, Some(wait), "");
        until("there is room", async || {
            let reply = shop.post(START, &[ASYNC], &json!({})).await;
            (reply.status == 202).then(|| ids.push(reply.id())).is_some()
        })
        .await;
        until_parked(&shop, count).await;
    }
    assert_eq!(shop.count("coordinator", "parked_transactions WHERE wake_at > now() + interval '9 minutes'").await, 2);
    assert_eq!(stage.heard("/b/").len(), 2);
    stage.answer("/b/saga/action", 200, None, "");
    for id in ids {
        shop.post(&format!("/transactions/{id}/retry"), &[], &json!(null)).await;
        assert_eq!(ended(&shop, &id).await["status"], "committed");
    }
}

#[tokio::test]
async fn chains_behind_a_locked_product_make_room_for_other_orders_and_finish_once_it_is_free() {
    let mut up = txshop(&["up"]);
    up.env("TXSHOP_MAX_IN_FLIGHT", "40");
    let shop = Shop::start(up, None).await;
    let (locked, free) = (shop.goods(99, 9_900).await, shop.goods(9, 900).await);
    let (branch, basket) = (locked.call(Uuid::new_v4()), locked.basket());
    assert_eq!(shop.post("stock/xa/prepare", &[], &branch).await.status, 200);
    let orders = join_all((0..40).map(|_| shop.order("outbox", &[ASYNC, PATIENT], &basket))).await;
    until("they have all been parked", async || {
        shop.count("coordinator", "unfinished_transactions WHERE wake_at IS NOT NULL").await == 40
    })
    .await;
    assert_eq!(shop.order("outbox", &[PATIENT], &free.basket()).await.brief(), "201 committed");
    // A check-back reaches the timeline of a chain that has no driver, too.
    let ids: Vec<_> = orders.iter().map(Reply::id).collect();
    let news = json!({"producer": "order", "committed": false, "ids": ids});
    assert_eq!(shop.post("/internal/checked-back", &[], &news).await.status, 200);
    for id in &ids {
        assert!(has_step(&shop.get(&format!("/orders/{id}")).await.json, "order check-back rollback"));
    }
    shop.post("stock/xa/rollback", &[], &branch).await;
    shop.assert_at_rest().await;
    assert_eq!(shop.held(&locked).await, [0, 40, 0, 40]);
}

#[tokio::test]
async fn rows_that_stay_locked_take_no_connection_from_a_short_wait() {
    with_shop(&[], async |shop| {
        let stuck = join_all((0..30).map(|_| shop.goods(9, 900))).await;
        let (gate, other) = (shop.gate("payment", "SELECT FROM accounts FOR UPDATE").await, shop.goods(9, 900).await);
        let call =
            async |goods: &Goods| shop.post("payment/saga/action", &[], &goods.call(Uuid::new_v4())).await.status;
        let waiting = async || {
            shop.count("payment", "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
                .await
        };
        // Once each has timed out, all thirty share three connections.
        for goods in stuck.chunks(10) {
            assert_eq!(join_all(goods.iter().map(call)).await, [503; 10]);
        }
        let meanwhile = async {
            until("they wait", async || waiting().await > 0).await;
            for _ in 0..10 {
                assert!(waiting().await <= 3);
            }
        };
        tokio::join!(join_all(stuck.iter().map(call)), meanwhile);
        assert_eq!(call(&other).await, 200);
        gate.open().await;
    })
    .await;
}
