//! The benchmark's flows, one for each kind of participant, and the cases that have no peer.

use std::path::Path;

use url::Url;

use super::{
    super::{Bench, CLIENTS},
    KINDS,
    contender::Contender,
};
use crate::{own_shop::OwnShop, workload::Pool};

/// What a figure is called, its flow, the bytes of padding in each input, and how many clients send them.
const CASES: [(&str, &str, usize, usize); 8] = [
    ("1 instant step", "instant-1", 0, CLIENTS),
    ("16 instant steps", "instant-16", 0, CLIENTS),
    ("16 library steps", "library-16", 0, CLIENTS),
    ("3 steps on a Service", "service", 0, CLIENTS),
    ("3 third parties", "third-parties", 0, CLIENTS),
    ("3 instant steps, inputs of 100 bytes", "instant", 100, CLIENTS),
    ("3 instant steps, inputs of 200 KiB", "instant", 200 << 10, 16),
    ("3 instant steps and a notification", "notifying", 0, CLIENTS),
];

/// Steps go to the participants on `ports` in turn.
pub fn write_flows(dir: &Path, ports: [u16; 3]) -> std::io::Result<()> {
    let url = |step: usize, kind: &str| format!("http://127.0.0.1:{}/{kind}", ports[step % ports.len()]);
    let steps = |count: usize, keys: &dyn Fn(usize) -> String| -> String {
        (0..count).map(|step| format!("[[participant]]\nname = 'step-{step}'\n{}\n", keys(step))).collect()
    };
    let of_kind = |kind: &str, count| {
        let takes_batches = matches!(kind, "library" | "service");
        steps(count, &|step| format!("url = '{}'\nbatch = {takes_batches}", url(step, kind)))
    };
    let third_party = |step| format!("url = '{}'\nbarrier = false", url(step, "instant"));
    let notify = format!("[[notify]]\nname = 'listener'\nurl = '{}'", url(0, "instant/saga/action"));
    let others = [
        ("instant-1", of_kind("instant", 1)),
        ("instant-16", of_kind("instant", 16)),
        ("library-16", of_kind("library", 16)),
        ("service", of_kind("service", 3)),
        ("third-parties", steps(3, &third_party)),
        ("notifying", of_kind("instant", 3) + &notify),
    ];
    let mut flows = KINDS.map(|kind| (kind, of_kind(kind, 3))).into_iter().chain(others);
    flows.try_for_each(|(name, rest)| {
        std::fs::write(dir.join(format!("{name}.toml")), format!("name = '{name}'\n{rest}"))
    })
}

/// The same `UPDATE` with no barrier, and in each form of the library, called with no coordinator.
pub async fn measure_calls(bench: &mut Bench, participant: &Url) -> anyhow::Result<()> {
    for (kind, name) in [("bare", "no barrier"), ("run", "run"), ("service", "Service"), ("library", "BatchService")] {
        bench.bar.set_message(name);
        let contender = Contender::Direct(vec![Pool::new(participant, &[kind, "saga", "action"], None)?]);
        for (clients, who) in [(1, "one client"), (CLIENTS, "many clients")] {
            let (_, rate) = contender.time(clients, bench.duration / 4).await?;
            bench.figures.add(&format!("calls/s, {who}, {name}"), rate);
        }
    }
    Ok(())
}

pub async fn measure(bench: &mut Bench, host: &OwnShop) -> anyhow::Result<()> {
    let url = &host.shop.urls[0];
    let holds = Contender::Holds(Pool::new(url, &["flows", "library", "transactions"], None)?);
    bench.figures.add("holds/s, txshop, 3 library steps", holds.time(CLIENTS, bench.duration).await?.1);
    for (name, flow, bytes, clients) in CASES {
        bench.bar.set_message(name);
        let row = || format!(r#"{{"id":{:<8},"note":"some text"}}"#, fastrand::u32(..100_000_000));
        let rows: Vec<String> = std::iter::repeat_with(row).take(bytes / row().len()).collect();
        let pool = Pool::new(url, &["flows", flow, "transactions"], None)?;
        let contender = Contender::Txshop(pool, format!(r#","rows":[{}]"#, rows.join(",")));
        let (_, rate) = contender.time(clients, bench.duration).await?;
        bench.figures.add(&format!("Sagas/s, txshop, {name}"), rate);
    }
    Ok(())
}
