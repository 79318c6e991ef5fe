//! This module gives a sandbox its own cgroup, where cgroup v2 is delegated to the user. The cgroup
//! enforces resource limits, and freezes a suspended sandbox.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, os, thread};

use weir_limits::Limits;
use weir_limits::backend::STOP_WAIT;

use crate::resources::ResourceLimits;

const CGROUP2_MAGIC: rustix::fs::FsWord = 0x6367_7270;
const CPU_PERIOD_MICROS: u64 = 100_000;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A cgroup directory. Dropping the value removes the directory, which works once its processes
/// have gone.
pub(super) struct Cgroup {
    path: PathBuf,
    /// The open directory, for `CLONE_INTO_CGROUP`.
    pub(super) directory: File,
}

impl Cgroup {
    /// Creates a cgroup, or returns `None` if there is nowhere to create one.
    ///
    /// The symbolic link `link` is pointed at the cgroup before that is created, so that a crash
    /// never leaves a cgroup that nothing refers to. The cgroup that `link` referred to before is
    /// removed.
    pub(super) fn create(link: Option<&Path>, limits: &Limits) -> Option<Cgroup> {
        if let Some(old) = link.and_then(|link| fs::read_link(link).ok()) {
            // The processes of a supervisor that was killed outlive it by a moment.
            let is_busy = || {
                fs::remove_dir(&old).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
            };
            let started = tokio::time::Instant::now();
            while is_busy() {
                if started.elapsed() > limits.time(STOP_WAIT) {
                    // The link stays, so that the old cgroup is still removed with the sandbox.
                    return None;
                }
                thread::sleep(POLL_INTERVAL);
            }
        }

        candidate_parents().into_iter().find_map(|parent| {
            let path = parent.join(format!("weir-{:012x}", fastrand::u64(..1 << 48)));
            if let Some(link) = link {
                let _ = fs::remove_file(link);
                os::unix::fs::symlink(&path, link).ok()?;
            }
            fs::create_dir(&path).ok()?;
            Some(Cgroup {
                directory: File::open(&path).ok()?,
                path,
            })
        })
    }

    /// Sets the limits that the cgroup has controllers for, and returns the others.
    pub(super) fn apply_limits(&self, requested: ResourceLimits) -> ResourceLimits {
        if requested.memory.is_some() {
            // This file is absent where there is no swap to account for.
            let _ = self.write("memory.swap.max", "0");
        }

        // This writes one limit, and returns its value if that fails.
        let try_apply = |file, limit: Option<u64>, format: fn(u64) -> String| {
            let value = limit?;
            self.write(file, &format(value)).is_err().then_some(value)
        };
        let cpu_max = |count: u64| format!("{} {CPU_PERIOD_MICROS}", count * CPU_PERIOD_MICROS);
        ResourceLimits {
            memory: try_apply("memory.max", requested.memory, |bytes| bytes.to_string()),
            cpus: try_apply("cpu.max", requested.cpus, cpu_max),
            processes: try_apply("pids.max", requested.processes, |count| count.to_string()),
            disk: requested.disk,
        }
    }

    /// Starts to freeze or to thaw the cgroup's processes.
    pub(super) fn freeze(&self, frozen: bool) -> io::Result<()> {
        self.write("cgroup.freeze", if frozen { "1" } else { "0" })
    }

    /// Returns whether every process has finished freezing.
    pub(super) fn is_frozen(&self) -> io::Result<bool> {
        Ok(fs::read_to_string(self.path.join("cgroup.events"))?.contains("frozen 1"))
    }

    fn write(&self, file: &str, text: &str) -> io::Result<()> {
        File::options()
            .write(true)
            .open(self.path.join(file))?
            .write_all(text.as_bytes())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}

/// Returns the cgroups under which a new one might be created, best first.
fn candidate_parents() -> Vec<PathBuf> {
    let is_cgroup =
        |path: &PathBuf| rustix::fs::statfs(path).is_ok_and(|stat| stat.f_type == CGROUP2_MAGIC);
    if let Some(named) = env::var_os("WEIR_CGROUP") {
        return [named.into()].into_iter().filter(is_cgroup).collect();
    }

    let listed = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mount = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
        .map(PathBuf::from)
        .into_iter()
        .find(is_cgroup);
    // The line for cgroup v2 has the form `0::/PATH`.
    let Some((mount, relative)) =
        mount.zip(listed.lines().find_map(|line| line.strip_prefix("0::/")))
    else {
        return Vec::new();
    };
    let current = mount.join(relative);

    // A cgroup that contains processes has no controllers to give its children, but its parent may.
    // If a user can write to the parent, it is delegated. Root can write anywhere, and so stays
    // inside its own cgroup.
    let mut candidates = Vec::new();
    if !rustix::process::geteuid().is_root() {
        candidates.extend(current.parent().map(Path::to_owned));
    }
    candidates.push(current);
    candidates.retain(is_cgroup);
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_without_a_controller_are_returned_unapplied() {
        let scratch = tempfile::tempdir().unwrap();
        ["memory.max", "cpu.max"]
            .iter()
            .for_each(|file| fs::write(scratch.path().join(file), "").unwrap());
        let cgroup = Cgroup {
            path: scratch.path().into(),
            directory: File::open(&scratch).unwrap(),
        };

        let unapplied = cgroup.apply_limits(ResourceLimits {
            memory: Some(4096),
            cpus: Some(2),
            processes: Some(9),
            disk: Some(7),
        });
        assert_eq!(
            unapplied,
            ResourceLimits {
                processes: Some(9),
                disk: Some(7),
                ..ResourceLimits::default()
            }
        );
        let written = ["memory.max", "cpu.max"]
            .map(|file| fs::read_to_string(scratch.path().join(file)).unwrap());
        // Two CPUs are a quota of two periods in each period.
        assert_eq!(written, ["4096", "200000 100000"]);
    }
}
