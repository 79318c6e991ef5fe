//! This module defines a native sandbox's limits on memory, CPUs, processes and disk.
//!
//! The sandbox's cgroup enforces a limit where it has the controller for it. This module applies
//! the other limits to each process, with rlimits and CPU affinity.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};
use weir_limits::backend::{CPUS, DISK, MEMORY, PROCESSES};
use weir_limits::sandbox::DEFAULT_PROCESSES;
use weir_limits::{Layer, Limit, Limits, Settings};

/// The resource limits of one sandbox. A field that is `None` has no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResourceLimits {
    /// The memory, in bytes.
    pub(crate) memory: Option<u64>,
    /// The number of CPUs.
    pub(crate) cpus: Option<u64>,
    /// The number of processes and threads.
    pub(crate) processes: Option<u64>,
    /// The size of one file, in bytes.
    pub(crate) disk: Option<u64>,
}

impl ResourceLimits {
    /// Returns all four limits, including those that have only their default value.
    pub fn all(settings: &Settings) -> Self {
        Self::from_fn(|limit| Some(settings.get(limit)))
    }

    /// Returns only the limits that the operator file or the policy sets.
    pub fn configured(settings: &Settings) -> Self {
        Self::from_fn(|limit| match settings.layer(limit) {
            Layer::Platform => None,
            _ => Some(settings.get(limit)),
        })
    }

    fn from_fn(value_of: impl Fn(Limit) -> Option<u64>) -> Self {
        Self {
            memory: value_of(MEMORY),
            cpus: value_of(CPUS),
            processes: value_of(PROCESSES),
            disk: value_of(DISK),
        }
    }

    /// Returns whether any limit is set that a cgroup can enforce.
    pub(crate) fn needs_cgroup(&self) -> bool {
        self.memory.is_some() || self.cpus.is_some() || self.processes.is_some()
    }

    /// Applies the limits to this process, and so to every process that it starts.
    pub(crate) fn apply_to_process(&self) -> io::Result<()> {
        // `RLIMIT_AS` would count the address space that Node, Go and Java reserve and never use.
        let limits = [
            (Resource::Data, self.memory),
            (Resource::Nproc, self.processes),
            (Resource::Fsize, self.disk),
        ];
        for (resource, value) in limits {
            if let Some(value) = clamp_to_rlimit(resource, value) {
                setrlimit(
                    resource,
                    Rlimit {
                        current: Some(value),
                        maximum: Some(value),
                    },
                )?;
            }
        }
        if self.disk.is_some() {
            // A write past the limit then fails, instead of killing the program.
            weir_sys::signal::ignore(libc::SIGXFSZ);
        }
        self.cpus.map_or(Ok(()), restrict_cpus)
    }
}

/// Returns the limit on processes for a sandbox that has none set. It leaves at least half of the
/// user's own limit for everything else.
pub(crate) fn default_process_limit(limits: &Limits) -> u64 {
    let user_limit = getrlimit(Resource::Nproc).current.unwrap_or(u64::MAX);
    limits.get(DEFAULT_PROCESSES).min(user_limit / 2)
}

/// Returns `value`, or the current rlimit on `resource` if that is lower.
pub(crate) fn clamp_to_rlimit(resource: Resource, value: Option<u64>) -> Option<u64> {
    Some(value?.min(getrlimit(resource).current.unwrap_or(u64::MAX)))
}

/// Restricts this process to `count` CPUs. They are picked at random, so that sandboxes do not all
/// share the first.
fn restrict_cpus(count: u64) -> io::Result<()> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    let mut processors: Vec<usize> = (0..CpuSet::MAX_CPU)
        .filter(|number| allowed.is_set(*number))
        .collect();
    fastrand::shuffle(&mut processors);

    let mut chosen = CpuSet::new();
    for cpu in processors
        .into_iter()
        .take(usize::try_from(count).unwrap_or(usize::MAX))
    {
        chosen.set(cpu);
    }
    Ok(rustix::thread::sched_setaffinity(None, &chosen)?)
}
