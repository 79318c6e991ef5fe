//! This module builds the next generation (one loaded configuration) from whichever parts of it can
//! be loaded.
//!
//! The policy is one part. The other is the operator file (weir's TOML configuration), with the
//! profile files that describe its credential providers. A part that does not load is replaced by
//! its last good text. A secret, a CA or a proxy login that cannot be read is left out. So a
//! mistake in one file never blocks a change to another.
//!
//! Everything here blocks on the file system, and runs on a worker thread.

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_credentials::{CommandOutputs, CredentialReload};
use weir_limits::{Limits, Settings};
use weir_middleware::{Registration, Registry};
use weir_supervisor::Generation;

use super::restart_only::RestartOnlySettings;
use crate::config::OperatorFile;
use crate::config::inputs::{ConfigInputs, LoadedConfig};
use crate::config::middleware::{self, SupervisorIdentity};
use crate::context::StartupContext;
use crate::error::DaemonError;
use crate::file_watch::FileSnapshot;
use crate::{descriptors, trusted};

/// A subset of the configuration's two parts.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ConfigParts {
    pub(super) policy: bool,
    /// The operator file together with the provider profiles that it names.
    pub(super) operator_file: bool,
}

impl ConfigParts {
    pub(super) const NONE: Self = Self {
        policy: false,
        operator_file: false,
    };
    pub(super) const ALL: Self = Self {
        policy: true,
        operator_file: true,
    };
}

/// One combination of a policy text and an operator file that a reload will try.
pub(super) struct LoadAttempt {
    pub(super) inputs: ConfigInputs,
    /// The parts that use their last good text, and not what their files contain now.
    pub(super) reused: ConfigParts,
}

/// One text to try for a part of the configuration.
struct PartVersion<T> {
    text: T,
    /// Whether this is the last good text, as opposed to what the file contains now.
    is_reused: bool,
}

/// A configuration that has loaded, and is ready to be installed as the next generation.
pub(super) struct Candidate {
    pub(super) loaded: LoadedConfig,
    /// The limits to apply.
    pub(super) settings: Settings,
    pub(super) middleware: Registry,
    /// The parts that use their last good text.
    pub(super) reused: ConfigParts,
    /// An error for each thing that was left out, and for changes that only a restart can apply.
    pub(super) problems: Vec<DaemonError>,
}

/// The parts of the current generation that the next one is built from.
pub(super) struct PreviousGeneration {
    pub(super) generation: Arc<Generation>,
    /// The latest output of each command that prints a secret.
    pub(super) command_outputs: CommandOutputs,
    /// The middleware registrations. This is empty unless the attempt has the same operator file.
    pub(super) registrations: Vec<Arc<Registration>>,
}

/// Reads and compiles candidates. It contains only what stays the same for the life of the
/// supervisor.
pub(super) struct CandidateLoader {
    pub(super) limits: Limits,
    pub(super) context: StartupContext,
    restart_only: RestartOnlySettings,
}

impl CandidateLoader {
    pub(super) fn new(initial: &LoadedConfig, limits: Limits, context: StartupContext) -> Self {
        let restart_only = RestartOnlySettings::of(initial, context.is_sidecar);
        Self {
            limits,
            context,
            restart_only,
        }
    }

    /// Fails if the sandbox could have read or written a file that the configuration names.
    pub(super) fn check_file(&self, path: &Path) -> io::Result<()> {
        self.restart_only.check_protected(path)?;
        trusted::verify(path)
    }

    /// Reads both parts, and returns the combinations to try, best first, with an error for each
    /// unreadable part.
    ///
    /// `profiles` are the provider profile files in use. A part with a file in `unsettled`, which
    /// lists the files that are still being written, is not read.
    pub(super) fn plan_attempts(
        &self,
        current: &ConfigInputs,
        profiles: &[PathBuf],
        unsettled: &[Arc<Path>],
    ) -> (Vec<LoadAttempt>, Vec<DaemonError>) {
        let mut errors = Vec::new();

        let mut policy_versions = Vec::new();
        match check_settled(current.policy_file(), unsettled).and_then(|()| current.read_policy()) {
            Ok(text) => policy_versions.push(PartVersion {
                text,
                is_reused: false,
            }),
            Err(error) => errors.push(error),
        }
        if policy_versions
            .iter()
            .all(|version| version.text != current.policy_text)
        {
            policy_versions.push(PartVersion {
                text: Arc::clone(&current.policy_text),
                is_reused: true,
            });
        }

        let mut operator_versions = Vec::new();
        let operator_paths = current
            .config_file()
            .into_iter()
            .chain(profiles.iter().map(PathBuf::as_path));
        match check_settled(operator_paths, unsettled)
            .and_then(|()| self.read_operator_file(current))
        {
            Ok(text) => operator_versions.push(PartVersion {
                text,
                is_reused: false,
            }),
            Err(error) => errors.push(error),
        }
        // A profile may have changed even if the operator file has not, so with profiles there is
        // always a fallback.
        if !profiles.is_empty()
            || operator_versions
                .iter()
                .all(|version| version.text != current.operator_file)
        {
            operator_versions.push(PartVersion {
                text: current.operator_file.clone(),
                is_reused: true,
            });
        }

        let mut attempts = Vec::new();
        for policy in policy_versions {
            for operator_file in &operator_versions {
                let mut inputs = current.clone();
                inputs.policy_text = Arc::clone(&policy.text);
                inputs.set_operator_file(operator_file.text.clone());
                let reused = ConfigParts {
                    policy: policy.is_reused,
                    operator_file: operator_file.is_reused,
                };
                attempts.push(LoadAttempt { inputs, reused });
            }
        }
        (attempts, errors)
    }

    fn read_operator_file(
        &self,
        current: &ConfigInputs,
    ) -> Result<Option<OperatorFile>, DaemonError> {
        // A pipe can be read only once.
        if current
            .operator_file
            .as_ref()
            .is_some_and(|file| !file.is_regular)
        {
            return Ok(current.operator_file.clone());
        }
        let file = OperatorFile::read(current.config_file())?;
        if let Some(OperatorFile { path, .. }) = &file {
            self.restart_only
                .check_protected(path)
                .map_err(DaemonError::cannot(format!("use {}", path.display())))?;
        }
        Ok(file)
    }

    /// Compiles an attempt's texts and reads the files that they name. It runs no command and calls
    /// no service.
    pub(super) fn load(
        &self,
        attempt: LoadAttempt,
        previous: &PreviousGeneration,
    ) -> Result<Candidate, DaemonError> {
        let LoadAttempt { inputs, reused } = attempt;
        let files = RefCell::new(FileSnapshot::default());
        let check_file = |path: &Path| {
            files.borrow_mut().add(path);
            self.check_file(path)
        };
        let mut config = inputs.parse_operator_file(&check_file, &previous.registrations)?;
        let mut policy = inputs.compile_policy(&config.settings)?;

        let current_credentials = &*previous.generation.credentials;
        let reload = CredentialReload {
            current: current_credentials,
            command_outputs: &previous.command_outputs,
            reuse_profiles_of: reused.operator_file.then_some(current_credentials),
            check_file: &check_file,
        };
        config.credentials =
            config
                .providers
                .reload(&inputs.options.providers, &mut policy, &reload)?;
        if self.context.forbids_credentials && config.credentials.can_inject() {
            return Err(DaemonError::CredentialsForbidden);
        }

        self.context.resolve_binaries(&mut policy);
        let state_dir = self.context.state_dir.as_deref();
        let identity = SupervisorIdentity {
            limits: &self.limits,
            id: &self.context.id,
            state_dir,
        };
        let middleware = middleware::build_registry(&policy, &config, &identity)?;

        let mut problems: Vec<_> = config
            .unusable_files
            .drain(..)
            .map(DaemonError::from)
            .collect();
        for error in config.credentials.failures() {
            problems.push(DaemonError::SecretUnavailable(error.to_string()));
        }

        let mut files = files.into_inner();
        files.set_paths(inputs.watched_files(&config));
        let loaded = LoadedConfig {
            config,
            policy,
            inputs,
            files,
        };
        if let Err(error) = self
            .restart_only
            .check_unchanged(&RestartOnlySettings::of(&loaded, self.context.is_sidecar))
        {
            problems.push(error);
        }

        let mut settings = descriptors::fit_supervisor(loaded.policy.settings())?;
        self.restart_only.restore_limits(&mut settings);
        Ok(Candidate {
            loaded,
            settings,
            middleware,
            reused,
            problems,
        })
    }
}

/// Fails if any of `paths` is in `unsettled`.
fn check_settled<'a>(
    paths: impl IntoIterator<Item = &'a Path>,
    unsettled: &[Arc<Path>],
) -> Result<(), DaemonError> {
    for path in paths {
        if unsettled.iter().any(|other| **other == *path) {
            return Err(DaemonError::StillBeingWritten(path.into()));
        }
    }
    Ok(())
}
