//! What a measurement ran on, and what processes have used of it.

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, Pid, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

pub fn describe() -> String {
    let wanted =
        RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()).with_memory(MemoryRefreshKind::everything());
    let Ok(system) = System::new_with_specifics(wanted) else { return "an unknown machine".into() };
    format!(
        "{} cores of {}, {} GB, {}; txshop {}",
        std::thread::available_parallelism().map_or(1, usize::from),
        system.cpus().first().map_or("an unknown CPU", |cpu| cpu.brand().trim()),
        system.total_memory().div_ceil(1 << 30),
        System::long_os_version().unwrap_or_default(),
        env!("CARGO_PKG_VERSION"),
    )
}

pub fn own_cpu_seconds() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_SELF);
    usage.map_or(0.0, |usage| (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

/// The resident megabytes and the CPU seconds so far of each process.
pub fn usage(pids: impl IntoIterator<Item = i32>) -> anyhow::Result<Vec<(f64, f64)>> {
    let pids: Vec<Pid> = pids.into_iter().map(|pid| Pid::from_u32(pid.unsigned_abs())).collect();
    let mut system = System::new()?;
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&pids),
        true,
        ProcessRefreshKind::nothing().with_cpu().with_memory(),
    );
    let processes = pids.iter().filter_map(|pid| system.process(*pid));
    Ok(processes.map(|process| (process.memory() as f64 / 1e6, process.accumulated_cpu_time() as f64 / 1e3)).collect())
}
