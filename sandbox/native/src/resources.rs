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
pub struct Resources {
    pub(crate) memory: Option<u64>,
    pub(crate) cpus: Option<u64>,
    pub(crate) processes: Option<u64>,
    pub(crate) disk: Option<u64>,
}

impl Resources {
    /// All four.
    pub fn all(settings: &Settings) -> Self {
        Self::from(|limit| Some(settings.get(limit)))
    }

    /// Those that the operator or the policy wrote down.
    pub fn asked(settings: &Settings) -> Self {
        Self::from(|limit| (settings.layer(limit) != Layer::Platform).then(|| settings.get(limit)))
    }

    fn from(figure: impl Fn(Limit) -> Option<u64>) -> Self {
        Self { memory: figure(MEMORY), cpus: figure(CPUS), processes: figure(PROCESSES), disk: figure(DISK) }
    }

    /// Binds this process, and all that it starts.
    pub(crate) fn impose(&self) -> io::Result<()> {
        // `RLIMIT_AS` would count the address space that Node, Go and Java reserve and never use.
        let limits = [(Resource::Data, self.memory), (Resource::Nproc, self.processes), (Resource::Fsize, self.disk)];
        for (resource, most) in limits {
            if let Some(most) = within(resource, most) {
                setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })?;
            }
        }
        if self.disk.is_some() {
            // The write then fails, where the program would otherwise be killed.
            // SAFETY: no handler is installed.
            unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        }
        self.cpus.map_or(Ok(()), keep_to)
    }
}

/// The ceiling on processes where nobody has set one. It leaves at least half of the user's own for everything else.
pub(crate) fn default_process_ceiling(limits: &Limits) -> u64 {
    let of_user = getrlimit(Resource::Nproc).current.unwrap_or(u64::MAX);
    limits.get(DEFAULT_PROCESSES).min(of_user / 2)
}

/// `most`, or the limit in force if that is lower.
pub(crate) fn within(resource: Resource, most: Option<u64>) -> Option<u64> {
    Some(most?.min(getrlimit(resource).current.unwrap_or(u64::MAX)))
}

/// Picks the processors by chance, so that sandboxes do not all share the first.
fn keep_to(count: u64) -> io::Result<()> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    let mut processors: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|number| allowed.is_set(*number)).collect();
    fastrand::shuffle(&mut processors);
    let mut chosen = CpuSet::new();
    processors.into_iter().zip(0..count).for_each(|(number, _)| chosen.set(number));
    Ok(rustix::thread::sched_setaffinity(None, &chosen)?)
}
