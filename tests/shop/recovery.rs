//! Races between clients, deadlines and coordinators.

use futures::future::join_all;
use nix::sys::signal::Signal;

use crate::harness::*;

const COORDINATED: [&str; 3] = ["tcc", "saga", "xa"];

#[tokio::test]
async fn an_order_finishes_wherever_its_client_leaves() {
    with_shop(&[], async |shop| {
        let stops = [("coordinator", "open_transactions", "(WITH claimed|INSERT INTO open_transactions)"), ("stock", "txshop_barrier", ""), ("order", "txshop_barrier", ""), ("payment", "txshop_barrier", ""), ("coordinator", "transactions", "WITH closed")];
        for mode in SAFE_MODES {
            for (part, table, statement) in stops {
                let goods = shop.goods(9, 900).await;
                let (basket, headers) = (goods.basket(), [PATIENT, ("idempotency-key", "k")]);
                let gate = shop.gate(part, &format!("LOCK TABLE {table} IN SHARE MODE")).await;
                tokio::select! {
                    reply = shop.order(mode, &headers, &basket) => assert_eq!((reply.status, table), (503, "open_transactions")),
                    () = shop.until_blocked(part, statement) => {}
                }
                gate.open().await;
                // Held up before it was logged, it may have been refused instead: then the key places it once.
                if table == "open_transactions" {
                    shop.order(mode, &headers, &basket).await;
                }
                until("it finishes without its client", async || shop.held(&goods).await == [0, 1, 0, 1]).await;
                shop.assert_at_rest().await;
            }
        }
    })
    .await;
}

#[tokio::test]
async fn a_payment_whose_every_reply_is_lost_is_given_back() {
    with_shop(&[], async |shop| {
        for (mode, undone) in COORDINATED.into_iter().zip([
            "payment cancel applied",
            "payment compensate applied",
            "payment rollback applied",
        ]) {
            let goods = shop.goods(9, 900).await;
            let reply = shop
                .order(
                    mode,
                    &[("x-tx-fault", "payment.forward=lose-reply*9999"), ("x-tx-timeout-ms", "2500")],
                    &goods.basket(),
                )
                .await;
            assert_eq!(reply.brief(), "409 timed_out");
            assert!(has_step(&shop.settled(&reply.id()).await, undone));
            assert_eq!(shop.held(&goods).await, [0; 4]);
        }
    })
    .await;
}

#[tokio::test]
async fn a_try_that_arrives_after_its_cancel_takes_nothing() {
    with_shop(&[], async |shop| {
        let modes = [
            ("tcc", "stock try"),
            ("saga", "stock action"),
            ("xa", "stock prepare"),
            ("outbox", "order action"),
            ("mq", "order action"),
        ];
        join_all(modes.map(async |(mode, call)| {
            let (goods, fault) = (shop.goods(9, 900).await, format!("{}=delay:4000", call.replace(' ', ".")));
            let reply = shop.order(mode, &[("x-tx-fault", &fault), ("x-tx-timeout-ms", "1000")], &goods.basket()).await;
            assert_eq!(reply.brief(), "409 timed_out");
            let late = format!("{call} already_cancelled");
            shop.order_when(&format!("/orders/{}", reply.id()), &late, |order| has_step(order, &late)).await;
            assert_eq!(shop.held(&goods).await, [0; 4]);
        }))
        .await;
    })
    .await;
}

/// The owner is paused while payment is pending. The other coordinator adopts the order and ends it one
/// way; the owner wakes with its own view of the deadline, and must follow.
#[tokio::test]
async fn an_owner_that_wakes_after_its_lease_follows_the_adopter() {
    with_shop(&["--coordinators=2"], async |shop| {
        for mode in COORDINATED {
            for adopter_times_out in [false, true] {
                let goods = shop.goods(9, 900).await;
                let (mut gate, basket) = (Some(shop.gate_payment(&goods).await), goods.basket());
                let interfere = async {
                    let pending = format!("/orders?customer={}", goods.name);
                    let id = shop
                        .order_when(&pending, "it is stuck", |page| page["items"][0]["attempts"].is_number())
                        .await["items"][0]["id"]
                        .clone();
                    if adopter_times_out {
                        shop.sql("coordinator", "UPDATE open_transactions SET timeout_ms = 1").await;
                    }
                    shop.signal("coordinator", Signal::SIGSTOP).unwrap();
                    if let Some(gate) = gate.take_if(|_| !adopter_times_out) {
                        gate.open().await;
                    }
                    let target = format!("coordinator-2/orders/{}", id.as_str().unwrap());
                    let order =
                        shop.order_when(&target, "it is adopted and ended", |order| order["status"] != "pending").await;
                    drop(gate);
                    shop.signal("coordinator", Signal::SIGCONT).unwrap();
                    order
                };
                let (heard, adopted) = tokio::join!(shop.order(mode, &[PATIENT], &basket), interfere);
                assert!(has_step(&adopted, "coordinator takeover adopted"));
                assert_eq!(heard.brief(), if adopter_times_out { "409 timed_out" } else { "201 committed" }, "{mode}");
                assert_eq!(heard.json["status"], adopted["status"]);
                assert_eq!(shop.held(&goods).await[3], i64::from(!adopter_times_out));
            }
        }
    })
    .await;
}

/// Two live drivers each get as far as their write, one to commit and one to abort, and then race.
#[tokio::test]
async fn the_last_try_at_the_deadline_with_two_drivers_ends_one_way() {
    with_shop(&["--coordinators=2"], async |shop| {
        for mode in COORDINATED {
            let goods = shop.goods(9, 900).await;
            let (payment, id) = (shop.gate_payment(&goods).await, shop.order(mode, &[ASYNC, PATIENT], &goods.basket()).await.id());
            shop.stuck(&id).await;
            shop.sql("coordinator", "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS
                     'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN coalesce(NEW, OLD); END';
                     CREATE TRIGGER deciding BEFORE UPDATE ON open_transactions FOR EACH ROW WHEN (NEW.decision IS NOT NULL) EXECUTE FUNCTION hold();
                     CREATE TRIGGER settling BEFORE DELETE ON open_transactions FOR EACH ROW EXECUTE FUNCTION hold()").await;
            let log = shop.gate("coordinator", "SELECT pg_advisory_xact_lock(1)").await;
            shop.sql("coordinator", "UPDATE open_transactions SET timeout_ms = 1, owner = (SELECT id FROM coordinators WHERE id <> owner)").await;
            shop.until_blocked("coordinator", "UPDATE open_transactions").await;
            payment.open().await;
            let paid = |order: &serde_json::Value| steps(order).iter().any(|step| step.starts_with("payment") && step.ends_with("applied"));
            shop.order_when(&format!("/orders/{id}"), "the first driver has its last answer", paid).await;
            log.open().await;
            let commits = i64::from(shop.settled(&id).await["status"] == "committed");
            assert_eq!(shop.held(&goods).await, [0, commits, 0, commits]);
            shop.sql("coordinator", "DROP FUNCTION hold CASCADE").await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_restart_with_no_further_traffic_finishes_everything_despite_unreadable_rows() {
    with_shop(&[], async |shop| {
        let goods = shop.goods(999, 99_900).await;
        let (gate, basket) = (shop.gate_payment(&goods).await, goods.basket());
        let orders =
            join_all((0..200).map(|n| shop.order(["tcc", "saga", "outbox", "mq"][n % 4], &[ASYNC, PATIENT], &basket)))
                .await;
        let outage = shop.take_down("coordinator").unwrap();
        let damage = ["input = '7'", "timeline = 'x', faults = 'y'", "flow_id = flow_id + 1"];
        for (order, change) in orders.iter().step_by(4).zip(damage) {
            shop.sql("coordinator", &format!("UPDATE open_transactions SET {change} WHERE id = '{}'", order.id()))
                .await;
        }
        gate.open().await;
        drop(outage);
        until("all but one have finished", async || shop.count("coordinator", "open_orders").await == 1).await;
        assert_eq!(shop.settled(&orders[0].id()).await["reason"]["code"], "interrupted");
        let is_explained =
            |order: &serde_json::Value| order["last_error"].as_str().is_some_and(|error| error.contains("flow"));
        shop.order_when(&format!("/orders/{}", orders[8].id()), "it says why", is_explained).await;
        let repair = ["open", "parked"]
            .map(|table| format!("UPDATE {table}_transactions SET flow_id = (SELECT id FROM flows);"));
        shop.sql("coordinator", &format!("LOCK open_transactions, parked_transactions; {}", repair.concat())).await;
        until("it is repaired", async || shop.held(&goods).await == [0, 199, 0, 199]).await;
    })
    .await;
}

#[tokio::test]
async fn every_role_reconnects_after_postgres_crashes() {
    with_shop(&[], async |shop| {
        let goods = shop.goods(9, 900).await;
        let gate = shop.gate_payment(&goods).await;
        let mut ids = Vec::new();
        for mode in SAFE_MODES {
            ids.push(shop.order(mode, &[ASYNC, PATIENT], &goods.basket()).await.id());
        }
        shop.signal("postgres", Signal::SIGKILL).unwrap();
        drop(gate);
        for id in ids {
            assert_eq!(shop.settled(&id).await["status"], "committed");
        }
        until("it is counted once", async || shop.get(&format!("/products/{}", goods.name)).await.json["sold"] == 5)
            .await;
    })
    .await;
}

#[tokio::test]
async fn time_zones_do_not_matter() {
    let mut up = txshop(&["up"]);
    up.env("TZ", "Pacific/Kiritimati").env("PGOPTIONS", "-c TimeZone=America/Adak");
    let shop = Shop::start(up, None).await;
    let goods = shop.goods(9, 900).await;
    let id = shop
        .order(
            "tcc",
            &[ASYNC, PATIENT, ("x-tx-fault", "stock.try=delay:200,coordinator.before-decision=crash")],
            &goods.basket(),
        )
        .await
        .id();
    let order = shop.settled(&id).await;
    assert_eq!(order["status"], "committed");
    assert!(order["timeline"].as_array().unwrap().iter().all(|event| event["start_us"].as_u64() < Some(120_000_000)));
}

#[tokio::test]
async fn a_settlement_that_fails_at_its_commit_is_not_told_to_the_client() {
    with_shop(&[], async |shop| {
        // The statement has given its result by the time this fails.
        let fail_once = "
            CREATE SEQUENCE commits;
            CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql AS
                $$ BEGIN IF nextval('commits') = 1 THEN RAISE 'not this time'; END IF; RETURN NULL; END $$;
            CREATE CONSTRAINT TRIGGER committing AFTER INSERT ON transactions INITIALLY DEFERRED
                FOR EACH ROW EXECUTE FUNCTION fail_once()";
        shop.sql("coordinator", fail_once).await;
        assert_eq!(shop.order("saga", &[PATIENT], &shop.goods(9, 900).await.basket()).await.status, 201);
        assert_eq!(shop.count("coordinator", "transactions, commits WHERE last_value = 2").await, 1);
    })
    .await;
}
