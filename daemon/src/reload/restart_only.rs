//! What a sandbox is given when it starts, and no reload can change.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use weir_limits::{Layer, Limit, Settings, backend, sandbox};
use weir_policy::FilesystemSection;

use super::StartupContext;
use crate::CliError;
use crate::supervisor::inputs::LoadedConfig;

const AT_START: [Limit; 5] =
    [backend::MEMORY, backend::CPUS, backend::PROCESSES, backend::DISK, sandbox::SCRATCH_BYTES];

pub(super) struct Fixed {
    filesystem: Option<FilesystemSection>,
    run_as: (Option<u32>, Option<u32>),
    figures: [u64; AT_START.len()],
    identify_binaries: bool,
    variables: BTreeMap<String, String>,
    /// Those that are made read-only, or hidden.
    files: BTreeSet<PathBuf>,
}

impl Fixed {
    pub(super) fn of(LoadedConfig { config, policy, .. }: &LoadedConfig) -> Self {
        let credentials = &config.credentials;
        Self {
            filesystem: policy.filesystem().map(FilesystemSection::without_baseline),
            run_as: policy.run_as(),
            figures: AT_START.map(|limit| policy.settings().get(limit)),
            identify_binaries: config.identify_binaries,
            variables: credentials.variables().collect(),
            files: config.trusted_files().chain(config.hidden_files()).cloned().collect(),
        }
    }

    /// Refuses a file that the sandbox may be able to read or write, since nothing named it when the sandbox started.
    pub(super) fn guards(&self, path: &Path, surroundings: &StartupContext) -> Result<(), String> {
        if surroundings.is_sidecar || self.files.contains(path) {
            return Ok(());
        }
        Err("it is newly named, and only a restart can keep it from the sandbox".into())
    }

    /// Puts back the figures that the sandbox was started with, and still has.
    pub(super) fn restore_figures(&self, settings: &mut Settings, surroundings: &StartupContext) {
        for (limit, figure) in AT_START.into_iter().zip(self.figures) {
            if !surroundings.is_sidecar && settings.get(limit) != figure {
                // It was accepted at the start, so it is within the row's range.
                let _ = settings.set_value(Layer::Platform, limit, figure);
            }
        }
    }

    /// Names each thing that `new` would change, and that stays as it is.
    pub(super) fn differences(&self, new: &Self, surroundings: &StartupContext) -> Option<CliError> {
        let mut changed = Vec::new();
        if !surroundings.is_sidecar {
            changed.extend((self.filesystem != new.filesystem).then(|| "`filesystem_policy`".to_owned()));
            changed.extend((self.run_as != new.run_as).then(|| "`process`".to_owned()));
            let figures = AT_START.iter().zip(self.figures.iter().zip(new.figures));
            changed.extend(figures.filter(|(_, (was, is))| **was != *is).map(|(limit, _)| format!("`{}`", limit.id())));
            changed.extend(new.files.difference(&self.files).map(|path| format!("the newly named {}", path.display())));
        }
        changed.extend((self.identify_binaries != new.identify_binaries).then(|| "`identity.binaries`".to_owned()));
        let added = new.variables.iter().filter(|(name, value)| self.variables.get(*name) != Some(value));
        changed.extend(added.map(|(name, _)| format!("the provider's variable {name}")));
        if changed.is_empty() {
            return None;
        }
        Some(CliError::new(format!("only a restart can apply {}", changed.join(", "))))
    }
}
