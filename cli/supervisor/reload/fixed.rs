//! What a sandbox is given when it starts, and no reload can change.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use weir_limits::{Limit, backend, sandbox};
use weir_policy::Filesystem;

use super::Surroundings;
use crate::Failure;
use crate::supervisor::inputs::Loaded;

const AT_START: [Limit; 5] =
    [backend::MEMORY, backend::CPUS, backend::PROCESSES, backend::DISK, sandbox::SCRATCH_BYTES];

pub(super) struct Fixed {
    filesystem: Option<Filesystem>,
    run_as: (Option<u32>, Option<u32>),
    figures: [u64; AT_START.len()],
    identify_binaries: bool,
    variables: BTreeMap<String, String>,
    lends: bool,
    /// Those that are made read-only, or hidden.
    files: BTreeSet<PathBuf>,
}

impl Fixed {
    pub(super) fn of(Loaded { config, policy, .. }: &Loaded) -> Self {
        let credentials = &config.credentials;
        Self {
            filesystem: policy.filesystem().map(Filesystem::as_written),
            run_as: policy.run_as(),
            figures: AT_START.map(|limit| policy.settings().get(limit)),
            identify_binaries: config.identify_binaries,
            variables: credentials.variables().collect(),
            lends: credentials.lends(),
            files: config.trusted_files().chain(config.hidden_files()).cloned().collect(),
        }
    }

    /// Refuses `new` by the name of each thing that it would change.
    pub(super) fn admits(&self, new: &Self, surroundings: &Surroundings) -> Result<(), Failure> {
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
        changed.extend((surroundings.may_not_lend && new.lends).then(|| "credentials for any client".to_owned()));
        match changed.is_empty() {
            true => Ok(()),
            false => Err(Failure::new(format!("only a restart can apply {}", changed.join(", ")))),
        }
    }
}
