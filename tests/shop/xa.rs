use futures::future::join_all;
use serde_json::json;
use uuid::Uuid;

use crate::harness::*;

const PREPARED: &str = "pg_prepared_xacts WHERE database = current_database()";

#[tokio::test]
async fn a_locked_product_holds_up_only_its_own_orders() {
    with_shop(&[], async |shop| {
        let (locked, free, tx_id) = (shop.goods(9, 9_000).await, shop.goods(9, 900).await, Uuid::new_v4());
        let earlier = locked.call(Uuid::new_v4());
        shop.post("stock/saga/action", &[], &earlier).await;
        assert_eq!(shop.post("stock/xa/prepare", &[], &locked.call(tx_id)).await.status, 200);
        assert_eq!(shop.post("stock/saga/action", &[], &earlier).await.brief(), "200 duplicate");
        let both = json!({"customer": locked.name, "items": [{"sku": free.name, "quantity": 1}, {"sku": locked.name, "quantity": 1}]});
        let mut waiting = Vec::new();
        for mode in SAFE_MODES {
            waiting.push(shop.order(mode, &[ASYNC, PATIENT], &both).await.id());
        }
        for (id, mode) in waiting.iter().zip(SAFE_MODES) {
            assert!(shop.stuck(id).await["attempts"].as_u64() > Some(0));
            assert_eq!(shop.order(mode, &[PATIENT], &json!({"customer": "alice", "items": [{"sku": "pen", "quantity": 1}]})).await.status, 201);
        }
        assert_eq!(shop.order("saga", &[PATIENT], &free.basket()).await.status, 201);
        shop.post("stock/xa/rollback", &[], &json!({"tx_id": tx_id})).await;
        for id in waiting {
            assert_eq!(shop.settled(&id).await["status"], "committed");
        }
    })
    .await;
}

#[tokio::test]
async fn rows_stay_locked_while_the_coordinator_is_down() {
    with_shop(&[], async |shop| {
        let goods = shop.goods(9, 900).await;
        let gate = shop.gate_payment(&goods).await;
        let id = shop.order("xa", &[ASYNC, PATIENT], &goods.basket()).await.id();
        shop.stuck(&id).await;
        let outage = shop.take_down("coordinator").unwrap();
        gate.open().await;
        let unlocked = format!("(SELECT FROM products WHERE sku = '{}' FOR UPDATE SKIP LOCKED) AS free", goods.name);
        assert_eq!((shop.count("stock", PREPARED).await, shop.count("stock", &unlocked).await), (1, 0));
        assert_eq!(shop.held(&goods).await, [0; 4]);
        drop(outage);
        assert_eq!(shop.settled(&id).await["status"], "committed");
        assert_eq!((shop.count("stock", PREPARED).await, shop.held(&goods).await), (0, [0, 1, 0, 1]));
    })
    .await;
}

#[tokio::test]
async fn payment_prepares_after_stock_and_without_waiting_for_order() {
    with_shop(&[], async |shop| {
        let goods = shop.goods(9, 900).await;
        let gate = shop.gate_inserts("order", "orders", "true").await;
        let id = shop.order("xa", &[ASYNC, PATIENT], &goods.basket()).await.id();
        until("payment has prepared", async || shop.count("payment", PREPARED).await == 1).await;
        assert_eq!((shop.count("stock", PREPARED).await, shop.count("order", PREPARED).await), (1, 0));
        gate.open().await;
        assert_eq!(shop.settled(&id).await["status"], "committed");
    })
    .await;
}

#[tokio::test]
async fn a_replica_learns_how_another_has_ended_the_branch_that_it_prepared() {
    with_shop(&[], async |shop| {
        let (goods, other) = (shop.goods(9, 900).await, shop.replica("stock", &[]).await);
        for (there, here, answer) in [
            ("commit", "commit", "200 duplicate"),
            ("commit", "rollback", "409 already_confirmed"),
            ("rollback", "commit", "409 already_cancelled"),
            ("rollback", "rollback", "200 duplicate"),
        ] {
            let call = goods.call(Uuid::new_v4());
            assert_eq!(shop.post("stock/xa/prepare", &[], &call).await.brief(), "200 applied");
            assert_eq!(shop.post(&format!("{}/xa/{there}", other.url), &[], &call).await.brief(), "200 applied");
            assert_eq!(shop.post(&format!("stock/xa/{here}"), &[], &call).await.brief(), answer);
        }
        assert_eq!((shop.count("stock", PREPARED).await, shop.held(&goods).await), (0, [0, 2, 0, 0]));
    })
    .await;
}

#[tokio::test]
async fn a_duplicate_prepare_during_or_after_the_rollback_leaves_nothing_prepared() {
    with_shop(&[], async |shop| {
        let (goods, tx_id) = (shop.goods(9, 900).await, Uuid::new_v4());
        let call = goods.call(tx_id);
        shop.post("stock/xa/prepare", &[], &call).await;
        shop.post("stock/xa/rollback", &[], &call).await;
        assert_eq!(shop.post("stock/xa/prepare", &[], &call).await.brief(), "409 already_cancelled");

        // This stops the rollback between ROLLBACK PREPARED and its fence.
        let (call, fence) =
            (goods.call(Uuid::new_v4()), shop.gate_inserts("stock", "txshop_barrier", "NEW.state = 'cancelled'").await);
        shop.post("stock/xa/prepare", &[], &call).await;
        let sneak_in = async {
            shop.until_blocked("stock", WRITES).await;
            assert_eq!(shop.post("stock/xa/prepare", &[], &call).await.brief(), "200 applied");
            fence.open().await;
        };
        let (rollback, ()) = tokio::join!(shop.post("stock/xa/rollback", &[], &call), sneak_in);
        assert_eq!((rollback.brief(), shop.count("stock", PREPARED).await), ("200 applied".into(), 0));
        assert_eq!(shop.post("stock/xa/prepare", &[], &call).await.brief(), "409 already_cancelled");
    })
    .await;
}

#[tokio::test]
async fn a_lost_reply_is_answered_from_the_branch_and_strangers_are_left_alone() {
    with_shop(&[], async |shop| {
        let tx_id = Uuid::new_v4();
        let lookalike = format!("txshop:txshop_stock:stock:{tx_id}:1:1");
        shop.sql("postgres", &format!("BEGIN; PREPARE TRANSACTION '{lookalike}'")).await;
        shop.sql("stock", &format!("BEGIN; PREPARE TRANSACTION 'theirs:{tx_id}'")).await;
        assert_eq!(shop.post("stock/xa/rollback", &[], &json!({"tx_id": tx_id})).await.brief(), "200 empty_cancel");

        let reply = shop
            .order("xa", &[("x-tx-fault", "stock.prepare=lose-reply"), PATIENT], &shop.goods(9, 900).await.basket())
            .await;
        assert_eq!((reply.status, &reply.json["total_cents"]), (201, &json!(PRICE)));
        assert!(has_step(&shop.settled(&reply.id()).await, "stock prepare duplicate"));
        assert_eq!(shop.count("postgres", "pg_prepared_xacts").await, 2);
    })
    .await;
}

#[tokio::test]
async fn a_server_without_prepared_transactions_names_the_setting() {
    with_shop(&[], async |shop| {
        shop.restart_postgres_with("max_prepared_transactions = 0").await;
        let basket = json!({"customer": "alice", "items": [{"sku": "pen", "quantity": 1}]});
        until("the other modes work", async || shop.order("tcc", &[PATIENT], &basket).await.status == 201).await;
        let reply = shop.order("xa", &[PATIENT], &basket).await;
        let (url, out) = (shop.url("coordinator"), shop.dir().join("report"));
        let compare =
            ["compare", "--quick", "--scenario=flaky", "--modes=tcc,xa", "--url", &url, "--out", out.to_str().unwrap()];
        let (ok, report, _) = run(txshop(&compare)).await;
        assert!(!ok && report.contains("Mode xa FAILED: it committed nothing, and ended in xa_disabled"), "{report}");
        assert_eq!(reply.brief(), "409 xa_disabled");
        assert!(reply.json["reason"]["detail"].as_str().unwrap().contains("max_prepared_transactions"));
    })
    .await;
}

#[tokio::test]
async fn more_orders_than_the_server_can_prepare_take_turns() {
    with_shop(&[], async |shop| {
        let goods = join_all((0..60).map(|_| shop.goods(1, 100))).await;
        shop.restart_postgres_with("max_prepared_transactions = 10").await;
        // A new one knows the limit from its first order on.
        let coordinator = shop.replica("coordinator", &[]).await;
        let (orders, headers) =
            (format!("{}/orders", coordinator.url), [PATIENT, ("x-tx-mode", "xa"), ("prefer", "wait=60")]);
        let replies =
            join_all(goods.iter().map(async |goods| shop.post(&orders, &headers, &goods.basket()).await.status)).await;
        assert_eq!(replies, [201; 60]);
        assert_eq!(shop.metric(&coordinator.url, r#"txshop_retries_total{service="order"}"#).await, Some(0.0));
    })
    .await;
}

#[tokio::test]
async fn a_branch_is_found_under_any_name_of_its_database() {
    with_shop(&[], async |shop| {
        // The name in the URL is only an alias: the parameter decides.
        let alias = format!("{}&dbname=txshop_stock", shop.database_url("stock").replace("/txshop_stock?", "/alias?"));
        let (stock, call) =
            (shop.replica("stock", &["--database-url", &alias]).await, shop.goods(9, 900).await.call(Uuid::new_v4()));
        shop.post(&format!("{}/xa/prepare", stock.url), &[], &call).await;
        assert_eq!(shop.count("stock", &format!("{PREPARED} AND gid LIKE 'txshop:txshop_stock:%'")).await, 1);
        assert_eq!(shop.post("stock/xa/commit", &[], &call).await.brief(), "200 applied");

        let tx_id = Uuid::new_v4();
        shop.sql("stock", &format!("BEGIN; PREPARE TRANSACTION 'txshop:alias:stock:{tx_id}:1:1'")).await;
        assert_eq!(shop.post("stock/xa/rollback", &[], &json!({"tx_id": tx_id})).await.brief(), "200 applied");
        assert_eq!(shop.count("stock", PREPARED).await, 0);
    })
    .await;
}

#[tokio::test]
async fn a_login_that_cannot_finish_the_branches_says_so_at_start() {
    with_shop(&[], async |shop| {
        let call = shop.goods(9, 900).await.call(Uuid::new_v4());
        shop.post("stock/xa/prepare", &[], &call).await;
        shop.sql("postgres", "CREATE ROLE rotated LOGIN PASSWORD 'new' IN ROLE txshop_stock").await;
        let url = format!("{}&user=rotated&password=new", shop.database_url("stock"));
        let log = shop.replica("stock", &["--database-url", &url]).await.log();
        assert!(log.contains("the login rotated cannot finish 1 XA branches that txshop_stock prepared"), "{log}");
        assert!(!shop.replica("stock", &[]).await.log().contains("cannot finish"));
        shop.post("stock/xa/rollback", &[], &call).await;
    })
    .await;
}
