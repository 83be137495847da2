//! What an order costs on a network, where its time is its count of sequential round trips.

use std::time::Duration;

use txshop_protocol::Mode;

use super::{Bench, CLIENTS};
use crate::{
    own_shop::OwnShop,
    workload::{Keys, Orders, Pace, Shape, Workload},
};

const MODES: [Mode; 5] = [Mode::Saga, Mode::Tcc, Mode::Xa, Mode::Outbox, Mode::Mq];
/// The difference between the two leaves out all time that is not spent on a link.
const LATENCIES_MS: [u8; 2] = [5, 25];

/// A service reads a product or an account only if it has not seen it lately. So many of each are nearly all new.
const ROWS: [(&str, usize); 2] = [("new rows", 1_000), ("known rows", 1)];

pub async fn measure(bench: &mut Bench) -> anyhow::Result<()> {
    bench.bar.set_message("round trips");
    let cases: Vec<_> = MODES.into_iter().flat_map(|mode| ROWS.map(|rows| (mode, rows))).collect();
    let mut waits_ms = [Vec::new(), Vec::new()];
    for (latency, waits_ms) in LATENCIES_MS.into_iter().zip(&mut waits_ms) {
        let own = OwnShop::start(&[&format!("--latency={latency}ms")]).await?;
        for &(mode, (_, count)) in &cases {
            let orders = Orders::create(&own.shop, Shape { skus: count, customers: count, ..Shape::default() }).await?;
            let summary = Workload::new(&orders, &[mode], Pace::Clients(1)).of_count(7).run(&own.shop).await?;
            summary.ensure_all_answered()?;
            waits_ms.push(summary.committed.p50_ms);
        }
        for mode in [Mode::Saga, Mode::Tcc].into_iter().filter(|_| latency == LATENCIES_MS[0]) {
            let orders = Orders::create(&own.shop, Shape::default()).await?;
            let warm_up = Workload::new(&orders, &[mode], Pace::Clients(CLIENTS)).lasting(Duration::from_millis(500));
            warm_up.run(&own.shop).await?;
            let rate = bench.flat_out(&own.shop, mode, Shape::default(), Keys::None).await?;
            bench.figures.add(&format!("orders/s, {mode}, {latency} ms on every link"), rate);
        }
    }
    for (((mode, (rows, _)), near), far) in cases.iter().zip(&waits_ms[0]).zip(&waits_ms[1]) {
        let trips = (far - near) / f64::from(LATENCIES_MS[1] - LATENCIES_MS[0]);
        bench.figures.add(&format!("round trips, {mode}, {rows}"), trips);
    }
    Ok(())
}
