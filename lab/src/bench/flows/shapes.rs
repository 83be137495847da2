//! The benchmark's flows, one for each kind of participant, and the cases that have no peer.

use std::path::Path;

use super::{
    super::{Bench, CLIENTS},
    KINDS, Participant, checked_rate,
    contender::Contender,
};
use crate::{own_shop::OwnShop, workload::Pool};

/// What a figure is called, its flow, the bytes of padding in each input, how many clients send them, and what each
/// adds to the accounts of the three participants.
const CASES: [(&str, &str, usize, usize, [i64; 3]); 8] = [
    ("1 instant step", "instant-1", 0, CLIENTS, [0; 3]),
    ("16 instant steps", "instant-16", 0, CLIENTS, [0; 3]),
    ("16 library steps", "library-16", 0, CLIENTS, [6, 5, 5]),
    ("3 steps on a Service", "service", 0, CLIENTS, [1; 3]),
    ("3 third parties", "third-parties", 0, CLIENTS, [0; 3]),
    ("3 instant steps, inputs of 100 bytes", "instant", 100, CLIENTS, [0; 3]),
    ("3 instant steps, inputs of 200 KiB", "instant", 200 << 10, 16, [0; 3]),
    ("3 instant steps and a notification", "notifying", 0, CLIENTS, [0; 3]),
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
pub async fn measure_calls(bench: &mut Bench, participants: &[Participant]) -> anyhow::Result<()> {
    for (kind, name) in [("bare", "no barrier"), ("run", "run"), ("service", "Service"), ("library", "BatchService")] {
        bench.bar.set_message(name);
        let contender = Contender::Direct(vec![Pool::new(&participants[0].0.url, &[kind, "saga", "action"], None)?]);
        for (clients, who) in [(1, "one client"), (CLIENTS, "many clients")] {
            let rate = checked_rate(&contender, clients, bench.duration / 4, participants, [1, 0, 0]).await?;
            bench.figures.add(&format!("calls/s, {who}, {name}"), rate);
        }
    }
    Ok(())
}

pub async fn measure(bench: &mut Bench, host: &OwnShop, participants: &[Participant]) -> anyhow::Result<()> {
    let url = &host.shop.urls[0];
    let holds = Contender::Holds(Pool::new(url, &["flows", "library", "transactions"], None)?);
    // Both the try and the confirm add one.
    let rate = checked_rate(&holds, CLIENTS, bench.duration, participants, [2; 3]).await?;
    bench.figures.add("holds/s, txshop, 3 library steps", rate);
    for (name, flow, bytes, clients, added) in CASES {
        bench.bar.set_message(name);
        let row = || format!(r#"{{"id":{:<8},"note":"some text"}}"#, fastrand::u32(..100_000_000));
        let rows: Vec<String> = std::iter::repeat_with(row).take(bytes / row().len()).collect();
        let pool = Pool::new(url, &["flows", flow, "transactions"], None)?;
        let contender = Contender::Txshop(pool, format!(r#","rows":[{}]"#, rows.join(",")));
        let rate = checked_rate(&contender, clients, bench.duration, participants, added).await?;
        bench.figures.add(&format!("Sagas/s, txshop, {name}"), rate);
    }
    Ok(())
}
