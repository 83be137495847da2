//! Keeps a shop's processes running, and leaves none behind.

use std::{
    collections::BTreeMap,
    io::Write,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{self, ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use txshop_runtime::backoff;

use super::{Part, RunFile};

const STOP_LIMIT: Duration = Duration::from_secs(20);

pub struct Plan {
    pub command: Command,
    pub part: Part,
    pub output: Output,
    pub stop_with: Signal,
    /// Lower ranks are stopped first.
    pub stop_rank: u8,
    /// How often it may fail while the shop is starting.
    pub false_starts_allowed: usize,
}

#[derive(PartialEq, Eq)]
pub enum Output {
    /// Each line of its log is passed on behind its name.
    Labelled,
    AsItIs,
}

pub struct Supervisor {
    /// It leads the process group of all the parts, and kills the group when its input closes: which
    /// happens however the launcher ends, `kill -9` included.
    watchdog: process::Child,
    registry: Arc<Registry>,
    ranks: BTreeMap<u8, (CancellationToken, JoinSet<()>)>,
    failures: mpsc::Receiver<anyhow::Error>,
}

struct Registry {
    file: RunFile,
    parts: Mutex<BTreeMap<String, Part>>,
    failures: mpsc::Sender<anyhow::Error>,
}

impl Supervisor {
    pub fn new(file: RunFile) -> anyhow::Result<Self> {
        let mut watchdog = process::Command::new("/bin/sh");
        watchdog.args(["-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0"]).process_group(0);
        let watchdog = watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let (report, failures) = mpsc::channel(1);
        let registry = Arc::new(Registry { file, parts: Mutex::default(), failures: report });
        Ok(Self { watchdog, registry, ranks: BTreeMap::new(), failures })
    }

    /// Makes a command die with the launcher, and keeps Ctrl-C from reaching it out of turn.
    pub fn adopt(&self, command: &mut Command) {
        command.process_group(self.watchdog.id() as i32).stdin(Stdio::null()).kill_on_drop(true);
    }

    pub fn start(&mut self, name: String, mut plan: Plan) -> anyhow::Result<()> {
        self.adopt(&mut plan.command);
        let (stop, tasks) = self.ranks.entry(plan.stop_rank).or_default();
        let mut keeper = Keeper { name, plan, registry: Arc::clone(&self.registry) };
        let child = keeper.spawn()?;
        tasks.spawn(keeper.keep(child, stop.clone()));
        Ok(())
    }

    /// For waiting on parts that are starting.
    pub async fn unless_one_fails<T>(&mut self, waiting: impl Future<Output = T>) -> anyhow::Result<T> {
        tokio::select! {
            result = waiting => Ok(result),
            Some(failure) = self.failures.recv() => Err(failure),
        }
    }

    pub async fn stop(mut self) -> anyhow::Result<()> {
        for (stop, tasks) in self.ranks.into_values() {
            stop.cancel();
            tasks.join_all().await;
        }
        // Waiting closes its input first.
        self.watchdog.wait()?;
        Ok(self.registry.file.remove()?)
    }
}

struct Keeper {
    name: String,
    plan: Plan,
    registry: Arc<Registry>,
}

impl Keeper {
    fn spawn(&mut self) -> anyhow::Result<Child> {
        if self.plan.output == Output::Labelled {
            self.plan.command.stderr(Stdio::piped());
        }
        let mut child = self.plan.command.spawn().with_context(|| format!("cannot start {}", self.name))?;
        if let Some(stderr) = child.stderr.take() {
            let (name, mut lines) = (self.name.clone(), BufReader::new(stderr).lines());
            tokio::spawn(async move {
                while let Ok(Some(line)) = lines.next_line().await {
                    log(&name, &line);
                }
            });
        }
        let mut parts = self.registry.parts.lock();
        parts.insert(self.name.clone(), Part { pid: child.id().unwrap_or_default() as i32, ..self.plan.part.clone() });
        if let Err(error) = self.registry.file.write(&parts) {
            log(&self.name, &format!("cannot write run.json: {error}"));
        }
        Ok(child)
    }

    async fn keep(mut self, first: Child, stop: CancellationToken) {
        let (mut started, mut quick_deaths, mut failures) = (Ok(first), 0, 0);
        loop {
            let since = Instant::now();
            let death = match started {
                Ok(mut child) => match stop.run_until_cancelled(child.wait()).await {
                    Some(status) => status.map_err(anyhow::Error::from),
                    None => return self.stop(child).await,
                },
                Err(error) => Err(error),
            };
            let how = death.as_ref().map_or_else(|error| format!("{error:#}"), ExitStatus::to_string);
            // Being killed, or crashing because an order asked for it, is no failure to start.
            let has_failed = !death.is_ok_and(|status| {
                matches!(status.code(), Some(0 | 137)) || status.signal() == Some(Signal::SIGKILL as i32)
            });
            failures += usize::from(has_failed);
            if has_failed && failures > self.plan.false_starts_allowed {
                let _ = self.registry.failures.try_send(anyhow!("{} could not start ({how})", self.name));
            }
            quick_deaths = if has_failed && since.elapsed().as_secs() < 1 { quick_deaths + 1 } else { 1 };
            if stop.run_until_cancelled(sleep(backoff::after(quick_deaths))).await.is_none() {
                return;
            }
            log(&self.name, &format!("died ({how}); restarting"));
            started = self.spawn();
        }
    }

    async fn stop(&self, mut child: Child) {
        if let Some(pid) = child.id() {
            // It may have been paused.
            for signal in [self.plan.stop_with, Signal::SIGCONT] {
                let _ = kill(Pid::from_raw(pid as i32), signal);
            }
        }
        if timeout(STOP_LIMIT, child.wait()).await.is_err() {
            let _ = child.kill().await;
        }
    }
}

/// Nobody may be reading, and that must not stop the shop.
fn log(name: &str, line: &str) {
    let _ = std::io::stderr().write_all(format!("{name:<13} | {line}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_part_that_keeps_faulting_cannot_start() {
        let dir = tempfile::tempdir().unwrap();
        let (mut supervisor, mut command) = (Supervisor::new(RunFile::in_dir(dir.path())).unwrap(), Command::new("sh"));
        command.args(["-c", "ulimit -c 0; kill -s SEGV $$"]);
        let part = Part { pid: 0, url: None, database_url: String::new(), token: None };
        let (output, stop_with) = (Output::AsItIs, Signal::SIGTERM);
        let plan = Plan { command, part, output, stop_with, stop_rank: 0, false_starts_allowed: 1 };
        supervisor.start("stock".into(), plan).unwrap();
        let failure = supervisor.unless_one_fails(sleep(Duration::from_secs(60))).await.unwrap_err().to_string();
        assert!(failure.starts_with("stock could not start") && failure.contains("SIGSEGV"), "{failure}");
        supervisor.stop().await.unwrap();
    }
}
