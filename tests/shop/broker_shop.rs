//! What a shop does on a real broker, beside the fault matrix and the tests of messages.

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::{
    broker::{Broker, with_shop_on},
    harness::*,
};

const RESENT: &str = r#"txshop_resent_messages_total{by="coordinator"}"#;

/// Gives the order, once its message to payment is with the broker and nowhere else.
async fn strand_an_order(shop: &Shop, mode: &str, goods: &Goods) -> String {
    let id = shop.order(mode, &[ASYNC, PATIENT], &goods.basket()).await.id();
    let records = format!("records WHERE tx_id = '{id}'");
    until("stock has taken its part", async || shop.count("stock", &records).await == 1).await;
    let kept = "(SELECT id FROM txshop_outbox_waiting UNION ALL SELECT id FROM txshop_half_copies) AS kept";
    until("stock keeps no message", async || shop.count("stock", kept).await == 0).await;
    id
}

async fn the_timeline_names_the_broker(shop: &Shop, kind: &str, mq: &str) {
    assert_eq!(shop.get("/shop").await.json["brokers"], json!({"outbox": kind, "mq": mq}));
    let id = shop.order("outbox", &[PATIENT], &shop.goods(9, 900).await.basket()).await.id();
    assert!(has_step(&shop.settled(&id).await, &format!("stock relay {kind}")));
}

/// The roles come back with no broker, and then a new shop meets what they have left in it.
async fn leaving_a_broker_loses_nothing_and_harms_no_other_shop(shop: &Shop, broker: &Broker, modes: &[&str]) {
    let (goods, mut ids) = (shop.goods(9, 900).await, Vec::new());
    let outage = shop.take_down("payment").unwrap();
    for mode in modes {
        ids.push(strand_an_order(shop, mode, &goods).await);
    }
    let mut roles = Vec::new();
    for role in ROLES.into_iter().rev() {
        let (url, _) = (shop.url(role), shop.signal(role, Signal::SIGKILL));
        // A process that is dying breaks its connections before it stops listening.
        until("it has gone", async || TcpStream::connect(url.trim_prefix("http://")).await.is_err()).await;
        let port = url.rsplit(':').next().unwrap();
        roles.push(Process::start(shop.serve(role, &["--port", port]), port.parse().unwrap()).await);
    }
    for id in ids {
        until("the order goes on", async || {
            shop.post(&format!("/orders/{id}/retry"), &[], &Value::Null).await.json["status"] == "committed"
        })
        .await;
    }
    assert!(shop.metric("coordinator", RESENT).await >= Some(modes.len() as f64));
    shop.assert_at_rest().await;

    with_shop(&["--broker", &broker.url], async |next| {
        until("it meets a stranger's message", async || next.log().contains("messages of another deployment")).await;
        assert_eq!(next.count("payment", "records").await, 0);
    })
    .await;
    drop((roles, outage));
}

#[tokio::test]
async fn on_rocketmq() {
    with_shop_on("rocketmq", async |shop, broker| {
        the_timeline_names_the_broker(shop, "rocketmq", "rocketmq").await;

        // Killed between its commit and its verdict, and before its commit.
        for (point, verdict) in [("after", "commit"), ("before", "rollback")] {
            let (goods, fault) = (shop.goods(9, 900).await, format!("order.{point}-commit=crash"));
            // It keeps the order in flight until the check-back has come.
            let gate = shop.gate_payment(&goods).await;
            let id = shop.order("mq", &[ASYNC, PATIENT, ("x-tx-fault", &fault)], &goods.basket()).await.id();
            let step = format!("order check-back {verdict}");
            shop.order_when(&format!("/orders/{id}"), &step, |order| has_step(order, &step)).await;
            gate.open().await;
            assert_eq!(shop.settled(&id).await["status"], "committed");
            assert_eq!(shop.held(&goods).await, [0, 1, 0, 1]);
        }
        assert_eq!(shop.metric("order", r#"txshop_resent_messages_total{by="producer"}"#).await, Some(0.0));
        assert_eq!(shop.count("coordinator", "txshop_half_messages").await, 0);

        leaving_a_broker_loses_nothing_and_harms_no_other_shop(shop, broker, &["outbox", "mq"]).await;
    })
    .await;
}

#[tokio::test]
async fn on_kafka() {
    with_shop_on("kafka", async |shop, broker| {
        the_timeline_names_the_broker(shop, "kafka", "postgres").await;
        leaving_a_broker_loses_nothing_and_harms_no_other_shop(shop, broker, &["outbox"]).await;
    })
    .await;
}

#[tokio::test]
async fn chaos_that_kills_the_broker_loses_nothing() {
    for kind in ["rocketmq", "kafka"] {
        let Some(broker) = Broker::start(kind, &["--prefix", "txshop-lab"]).await else { continue };
        let mut chaos = txshop(&["chaos", "--duration=8s", "--seed=1", "--clients=32", "--modes=outbox,mq", "--json"]);
        chaos.args(["--broker", &broker.url, "--broker-pid"]).arg(broker.path("pid"));
        let (ok, output, errors) = run(chaos).await;
        assert!(ok, "{output}{errors}");
        assert!(output.parse::<Value>().unwrap()["faults"]["broker_kill"].as_u64() >= Some(1), "{output}");
    }
}
