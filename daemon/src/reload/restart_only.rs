//! This module records the settings that are fixed when a sandbox starts, so that a reload can
//! report changes to them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use weir_limits::{Layer, Limit, Settings, backend, sandbox};
use weir_policy::FilesystemSection;

use crate::config::inputs::LoadedConfig;
use crate::error::DaemonError;

/// The limits that are applied once, when the sandbox is created.
const STARTUP_LIMITS: [Limit; 5] = [
    backend::MEMORY,
    backend::CPUS,
    backend::PROCESSES,
    backend::DISK,
    sandbox::SCRATCH_BYTES,
];

/// The parts of a configuration that only a restart can change.
pub(super) struct RestartOnlySettings {
    identify_binaries: bool,
    /// The credential providers' variables, which are in the workload's environment with
    /// placeholders for their secrets.
    variables: BTreeMap<String, String>,
    /// This is `None` for a sidecar (`weir proxy`), whose workload weir does not confine.
    confinement: Option<Confinement>,
}

/// The settings with which weir confined a sandbox.
struct Confinement {
    filesystem: Option<FilesystemSection>,
    /// The user id and the group id from the policy's `process` section.
    run_as: (Option<u32>, Option<u32>),
    /// The value of each of [`STARTUP_LIMITS`].
    limit_values: [u64; STARTUP_LIMITS.len()],
    /// The files that were made read-only or hidden in the sandbox.
    protected_files: BTreeSet<PathBuf>,
}

impl RestartOnlySettings {
    /// Extracts the settings from a configuration.
    pub(super) fn of(loaded: &LoadedConfig, is_sidecar: bool) -> Self {
        Self {
            identify_binaries: loaded.config.identify_binaries,
            variables: loaded.config.credentials.variables().collect(),
            confinement: if is_sidecar {
                None
            } else {
                Some(Confinement::of(loaded))
            },
        }
    }

    /// Rejects a file that the sandbox may be able to read or write, because nothing named it when
    /// the sandbox started.
    pub(super) fn check_protected(&self, path: &Path) -> io::Result<()> {
        match &self.confinement {
            Some(confinement) if !confinement.protected_files.contains(path) => {
                Err(io::Error::other(
                    "it is newly named, and only a restart can keep it from the sandbox",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Resets the start-up limits in `settings` to the values with which the sandbox was created,
    /// and which it still has.
    pub(super) fn restore_limits(&self, settings: &mut Settings) {
        let Some(confinement) = &self.confinement else {
            return;
        };
        for (limit, value) in STARTUP_LIMITS.into_iter().zip(confinement.limit_values) {
            if settings.get(limit) != value {
                // This cannot fail: the value was accepted at start-up, so it is within the limit's
                // range.
                let _ = settings.set_value(Layer::Platform, limit, value);
            }
        }
    }

    /// Fails with a list of the settings that `new` would change, if there are any.
    pub(super) fn check_unchanged(&self, new: &Self) -> Result<(), DaemonError> {
        let mut changed = match (&self.confinement, &new.confinement) {
            (Some(old), Some(new)) => old.changes(new),
            _ => Vec::new(),
        };
        if self.identify_binaries != new.identify_binaries {
            changed.push("`identity.binaries`".into());
        }
        for (name, value) in &new.variables {
            if self.variables.get(name) != Some(value) {
                changed.push(format!("the provider's variable {name}"));
            }
        }
        if changed.is_empty() {
            Ok(())
        } else {
            Err(DaemonError::RestartRequired(changed))
        }
    }
}

impl Confinement {
    fn of(LoadedConfig { config, policy, .. }: &LoadedConfig) -> Self {
        Self {
            filesystem: policy.filesystem().map(FilesystemSection::without_baseline),
            run_as: policy.run_as(),
            limit_values: STARTUP_LIMITS.map(|limit| policy.settings().get(limit)),
            protected_files: config
                .trusted_files()
                .chain(config.hidden_files())
                .cloned()
                .collect(),
        }
    }

    /// Returns a description of each setting that differs in `new`.
    fn changes(&self, new: &Self) -> Vec<String> {
        let mut changed = Vec::new();
        if self.filesystem != new.filesystem {
            changed.push("`filesystem_policy`".into());
        }
        if self.run_as != new.run_as {
            changed.push("`process`".into());
        }
        for (index, limit) in STARTUP_LIMITS.iter().enumerate() {
            if self.limit_values[index] != new.limit_values[index] {
                changed.push(format!("`{}`", limit.id()));
            }
        }
        for path in new.protected_files.difference(&self.protected_files) {
            changed.push(format!("the newly named {}", path.display()));
        }
        changed
    }
}
