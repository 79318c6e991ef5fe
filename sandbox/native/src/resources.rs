//! Ceilings on a native sandbox: by its control group where that has the controller, and else on each process.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};
use weir_limits::backend::{CPUS, DISK, MEMORY, PROCESSES};
use weir_limits::sandbox::DEFAULT_PROCESSES;
use weir_limits::{Layer, Limit, Limits, Settings};

/// `None` is no ceiling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResourceLimits {
    pub(crate) memory: Option<u64>,
    pub(crate) cpus: Option<u64>,
    pub(crate) processes: Option<u64>,
    pub(crate) disk: Option<u64>,
}

impl ResourceLimits {
    /// All four.
    pub fn all(settings: &Settings) -> Self {
        Self::from_fn(|limit| Some(settings.get(limit)))
    }

    /// Those that the operator or the policy wrote down.
    pub fn configured(settings: &Settings) -> Self {
        Self::from_fn(|limit| (settings.layer(limit) != Layer::Platform).then(|| settings.get(limit)))
    }

    fn from_fn(value_of: impl Fn(Limit) -> Option<u64>) -> Self {
        Self { memory: value_of(MEMORY), cpus: value_of(CPUS), processes: value_of(PROCESSES), disk: value_of(DISK) }
    }

    /// Binds this process, and all that it starts.
    pub(crate) fn apply_to_process(&self) -> io::Result<()> {
        // `RLIMIT_AS` would count the address space that Node, Go and Java reserve and never use.
        let limits = [(Resource::Data, self.memory), (Resource::Nproc, self.processes), (Resource::Fsize, self.disk)];
        for (resource, value) in limits {
            if let Some(value) = clamp_to_rlimit(resource, value) {
                setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) })?;
            }
        }
        if self.disk.is_some() {
            // The write then fails, where the program would otherwise be killed.
            // SAFETY: no handler is installed.
            unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        }
        self.cpus.map_or(Ok(()), restrict_cpus)
    }
}

/// The ceiling on processes where nobody has set one. It leaves at least half of the user's own for everything else.
pub(crate) fn default_process_limit(limits: &Limits) -> u64 {
    let user_limit = getrlimit(Resource::Nproc).current.unwrap_or(u64::MAX);
    limits.get(DEFAULT_PROCESSES).min(user_limit / 2)
}

/// `most`, or the limit in force if that is lower.
pub(crate) fn clamp_to_rlimit(resource: Resource, value: Option<u64>) -> Option<u64> {
    Some(value?.min(getrlimit(resource).current.unwrap_or(u64::MAX)))
}

/// Picks the processors by chance, so that sandboxes do not all share the first.
fn restrict_cpus(count: u64) -> io::Result<()> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    let mut processors: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|number| allowed.is_set(*number)).collect();
    fastrand::shuffle(&mut processors);
    let mut chosen = CpuSet::new();
    processors.into_iter().zip(0..count).for_each(|(number, _)| chosen.set(number));
    Ok(rustix::thread::sched_setaffinity(None, &chosen)?)
}
