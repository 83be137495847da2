//! A real RocketMQ or Kafka, from `scripts/broker`.

use std::{
    net::TcpListener,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tempfile::TempDir;
use txshop_lab::shop::eventually;

use crate::harness::*;

pub struct Broker {
    pub kind: &'static str,
    pub port: u16,
    pub url: String,
    script: Option<Child>,
    dir: TempDir,
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.stop();
        if std::thread::panicking() {
            eprintln!("{}{}", self.read("output"), self.read("log"));
        }
    }
}

impl Broker {
    pub async fn start(kind: &'static str, arguments: &[&str]) -> Option<Self> {
        if kind == "kafka" && !cfg!(feature = "kafka") {
            skip("a test on Kafka, which needs --features kafka");
            return None;
        }
        if ["javac", "mvn"].iter().any(|tool| which::which(tool).is_err()) {
            skip("a test on a real broker, which needs Java 25 and Maven");
            return None;
        }
        // Below the ports of `free_port`, since a broker that restarts leaves its own free for a while.
        let is_free = |port: u16| (port..port + 10).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok());
        let port = txshop_lab::launcher::claim_port(6_000..8_000, 10, is_free).unwrap();
        let (url, dir) =
            (format!("{kind}://127.0.0.1:{port}"), TempDir::with_prefix_in("txshop-", "/var/tmp").unwrap());
        let mut broker = Self { kind, port, url, script: None, dir };
        broker.restart(arguments).await;
        Some(broker)
    }

    pub async fn restart(&mut self, arguments: &[&str]) {
        self.stop();
        let output = std::fs::File::create(self.path("output")).unwrap();
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/broker"));
        script
            .args([self.kind, "--port", &self.port.to_string(), "--data-dir"])
            .arg(self.dir.path())
            .args(["--prefix", "txshop"])
            .args(arguments);
        self.script = script.stdout(output.try_clone().unwrap()).stderr(output).process_group(0).spawn().ok();
        // On a busy machine its first start, with the download, takes minutes.
        let is_ready = eventually(Duration::from_mins(10), async || {
            assert!(self.script.as_mut().unwrap().try_wait().unwrap().is_none(), "the broker did not start");
            self.read("output").contains(&self.url)
        });
        assert!(is_ready.await, "the broker was never ready");
    }

    fn stop(&mut self) {
        if let Some(mut script) = self.script.take() {
            let _ = killpg(Pid::from_raw(script.id() as i32), Signal::SIGKILL);
            let _ = script.wait();
            let _ = std::fs::remove_file(self.path("pid"));
            while TcpListener::bind(("127.0.0.1", self.port)).is_err() {
                std::thread::yield_now();
            }
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }
}

/// As `with_shop`, with the shop's messages on a broker of this kind.
pub async fn with_shop_on(kind: &'static str, test: impl AsyncFnOnce(&Shop, &Broker)) {
    let Some(broker) = Broker::start(kind, &[]).await else { return };
    with_shop(&["--broker", &broker.url], async |shop| test(shop, &broker).await).await;
}
