//! The benchmark's flows: one for each kind of participant, and others that only txshop runs.

use std::path::Path;

use super::{
    super::{Bench, CLIENTS},
    KINDS,
    contender::Contender,
};
use crate::{own_shop::OwnShop, workload::Pool};

/// What a figure is called, its flow, the bytes of padding in each input, and how many clients send them.
const CASES: [(&str, &str, usize, usize); 7] = [
    ("1 instant step", "instant-1", 0, CLIENTS),
    ("16 instant steps", "instant-16", 0, CLIENTS),
    ("16 library steps", "library-16", 0, CLIENTS),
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
    let of_kind =
        |kind: &str, count| steps(count, &|step| format!("url = '{}'\nbatch = {}", url(step, kind), kind == "library"));
    let third_party = |step| format!("url = '{}'\nbarrier = false", url(step, "instant"));
    let notify = format!("[[notify]]\nname = 'listener'\nurl = '{}'", url(0, "instant/saga/action"));
    let others = [
        ("instant-1", of_kind("instant", 1)),
        ("instant-16", of_kind("instant", 16)),
        ("library-16", of_kind("library", 16)),
        ("third-parties", steps(3, &third_party)),
        ("notifying", of_kind("instant", 3) + &notify),
    ];
    let mut flows = KINDS.map(|kind| (kind, of_kind(kind, 3))).into_iter().chain(others);
    flows.try_for_each(|(name, rest)| {
        std::fs::write(dir.join(format!("{name}.toml")), format!("name = '{name}'\n{rest}"))
    })
}

pub async fn measure(bench: &mut Bench, host: &OwnShop) -> anyhow::Result<()> {
    for (name, flow, bytes, clients) in CASES {
        bench.bar.set_message(name);
        let row = || format!(r#"{{"id":{:<8},"note":"some text"}}"#, fastrand::u32(..100_000_000));
        let rows: Vec<String> = std::iter::repeat_with(row).take(bytes / row().len()).collect();
        let pool = Pool::new(&host.shop.urls[0], &["flows", flow, "transactions"], None)?;
        let contender = Contender::Txshop(pool, format!(r#","rows":[{}]"#, rows.join(",")));
        let (_, rate) = contender.time(clients, bench.duration).await?;
        bench.figures.add(&format!("Sagas/s, txshop, {name}"), rate);
    }
    Ok(())
}
