//! This module describes where a supervisor's configuration comes from, and loads it at start-up.
//!
//! The two main inputs are the policy (YAML) and the operator file (TOML), which has the limits,
//! network options and credential providers. A policy may instead be a numbered revision from a
//! gateway, the server of a fleet.
//!
//! A reload starts from a copy of the same [`ConfigInputs`], and calls the individual steps again.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_credentials::FileCheck;
use weir_limits::policy::FILE_BYTES;
use weir_limits::{Layer, Limit, Settings};
use weir_middleware::Registration;
use weir_policy::{AllowFlag, Policy};

use super::file::OperatorFile;
use super::operator::{NO_PREVIOUS_MIDDLEWARE, OperatorConfig};
use super::providers::Providers;
use crate::error::DaemonError;
use crate::file_watch::FileSnapshot;
use crate::fleet::membership::Membership;
use crate::report::Reporter;
use crate::trusted;

/// Where a policy's text comes from.
#[derive(Clone, Default)]
pub enum PolicySource {
    /// There is no policy, so only what the `--allow` and `--provider` flags name is allowed.
    #[default]
    None,
    /// The policy is in a file, which is read again at each reload.
    File(PathBuf),
    /// The policy is in memory. It came from a gateway, from a pipe, or from rules approved without
    /// a policy file.
    Text {
        /// The name by which messages refer to the policy.
        name: String,
        /// The policy's YAML.
        text: Arc<str>,
    },
}

impl From<Option<&PathBuf>> for PolicySource {
    fn from(file: Option<&PathBuf>) -> Self {
        file.cloned().map_or(Self::None, Self::File)
    }
}

/// The choices that the command line, or a long-lived sandbox's specification, makes about the
/// configuration.
#[derive(Clone, Default)]
pub struct InputOptions {
    /// The policy.
    pub policy: PolicySource,
    /// The operator file, or `None` to use the user's default file if it exists.
    pub config: Option<PathBuf>,
    /// The values of `--allow`.
    pub allow: Vec<AllowFlag>,
    /// The values of `--provider`.
    pub providers: Vec<String>,
    /// Whether to ignore the operator file's providers and inference routes.
    pub without_providers: bool,
    /// Resource limits from a template. Like a policy's limits, they can only lower the operator's.
    pub resources: Vec<(Limit, u64)>,
}

/// Everything from which a configuration is loaded: the options, the fleet membership, and the
/// texts that were last read.
#[derive(Clone)]
pub struct ConfigInputs {
    /// The supervisor's membership in a fleet, if it has joined one.
    pub membership: Option<Arc<Membership>>,
    pub(crate) options: InputOptions,
    /// Whether the policy is a gateway's revision, which cannot be changed locally.
    pub(crate) is_gateway_policy: bool,
    /// The policy's text. It is empty until the policy has been read.
    pub(crate) policy_text: Arc<str>,
    /// The operator file, once it has been read.
    pub(crate) operator_file: Option<OperatorFile>,
    /// The policy file that a gateway's revision has overridden. A later run may read it, so it
    /// stays protected.
    overridden_policy_file: Option<PathBuf>,
    reporter: Reporter,
}

/// The result of loading a [`ConfigInputs`] once.
pub struct LoadedConfig {
    /// The operator's settings, with the providers' secrets.
    pub config: OperatorConfig,
    /// The compiled policy, including what the flags allow.
    pub policy: Policy,
    /// The inputs, including the texts that were read.
    pub inputs: ConfigInputs,
    /// The state that the watched files were in before they were read.
    pub(crate) files: FileSnapshot,
}

impl ConfigInputs {
    /// Creates inputs from which nothing has been read yet. `reporter` receives all of the daemon's
    /// messages.
    pub fn new(options: InputOptions, reporter: Reporter) -> Self {
        Self {
            membership: None,
            options,
            is_gateway_policy: false,
            policy_text: Arc::default(),
            operator_file: None,
            overridden_policy_file: None,
            reporter,
        }
    }

    /// Returns the reporter that receives messages for the user.
    pub fn reporter(&self) -> &Reporter {
        &self.reporter
    }

    /// Reads the operator file, the policy and every secret. Unlike in a reload, anything
    /// unreadable is an error.
    pub fn load(mut self) -> Result<LoadedConfig, DaemonError> {
        // Each file's metadata is recorded before it is read, so that a change during the read
        // triggers a reload.
        let files = RefCell::new(FileSnapshot::of(
            self.policy_file().into_iter().chain(self.config_file()),
        ));
        let check_file = |path: &Path| {
            files.borrow_mut().add(path);
            trusted::verify(path)
        };

        self.set_operator_file(OperatorFile::read(self.config_file())?);
        let mut config = self
            .parse_operator_file(&check_file, NO_PREVIOUS_MIDDLEWARE)?
            .require_all_files()?;

        self.policy_text = self.read_policy()?;
        if let Some(path) = self.policy_file()
            && !path.is_file()
        {
            // A pipe can be read only once, so reloads must reuse its text.
            let name = path.display().to_string();
            self.options.policy = PolicySource::Text {
                name,
                text: Arc::clone(&self.policy_text),
            };
        }
        let mut policy = self.compile_policy(&config.settings)?;
        self.reporter.diagnostics(policy.warnings());

        config.credentials =
            config
                .providers
                .load(&self.options.providers, &mut policy, &check_file)?;
        self.reporter.diagnostics(config.credentials.warnings());

        let mut files = files.into_inner();
        files.set_paths(self.watched_files(&config));
        tracing::debug!(
            policy_bytes = self.policy_text.len(),
            "configuration loaded"
        );
        Ok(LoadedConfig {
            config,
            policy,
            inputs: self,
            files,
        })
    }

    /// Returns the path of the operator file. Once the file has been read, this is also set for the
    /// default file.
    pub(crate) fn config_file(&self) -> Option<&Path> {
        self.options.config.as_deref()
    }

    /// Returns the file from which the policy is read, if it comes from a file.
    pub(crate) fn policy_file(&self) -> Option<&Path> {
        match &self.options.policy {
            PolicySource::File(path) => Some(path),
            PolicySource::None | PolicySource::Text { .. } => None,
        }
    }

    /// Returns the policy file that a sandbox must not change, even if a gateway's revision has
    /// overridden it.
    pub(crate) fn protected_policy_file(&self) -> Option<&Path> {
        self.policy_file()
            .or(self.overridden_policy_file.as_deref())
    }

    /// Stores the operator file's text, and makes later reloads read the same path.
    pub(crate) fn set_operator_file(&mut self, file: Option<OperatorFile>) {
        self.options.config = file.as_ref().map(|file| file.path.clone());
        self.operator_file = file;
    }

    /// Makes a gateway's revision the policy. Any policy file is ignored from now on.
    pub(crate) fn set_gateway_policy(&mut self, name: String, text: &str) {
        self.overridden_policy_file = self.protected_policy_file().map(PathBuf::from);
        self.policy_text = text.into();
        self.options.policy = PolicySource::Text {
            name,
            text: Arc::clone(&self.policy_text),
        };
        self.is_gateway_policy = true;
    }

    /// Parses the stored operator file with [`OperatorConfig::parse`], and applies this sandbox's
    /// options to it.
    pub(crate) fn parse_operator_file(
        &self,
        check_file: FileCheck<'_>,
        previous_middleware: &[Arc<Registration>],
    ) -> Result<OperatorConfig, DaemonError> {
        let mut config =
            OperatorConfig::parse(self.operator_file.as_ref(), check_file, previous_middleware)?;
        if self.options.without_providers {
            config.providers = Providers::default();
        }
        for &(limit, value) in &self.options.resources {
            config
                .settings
                .set_value(Layer::Policy, limit, value)
                .map_err(DaemonError::cannot("give what the template asks"))?;
        }
        config
            .secret_files
            .extend_from_slice(self.fleet_secret_files());
        Ok(config)
    }

    /// Returns the policy's current text, reading its file if it has one.
    pub(crate) fn read_policy(&self) -> Result<Arc<str>, DaemonError> {
        match &self.options.policy {
            PolicySource::None => Ok(Arc::default()),
            PolicySource::Text { text, .. } => Ok(Arc::clone(text)),
            PolicySource::File(path) => {
                let name = path.display().to_string();
                let bytes = trusted::read(path, FILE_BYTES, FILE_BYTES.row().ceiling)
                    .map_err(DaemonError::cannot(format!("read the policy {name}")))?;
                Ok((*weir_policy::decode_text(&name, &bytes)?).into())
            }
        }
    }

    /// Compiles the stored policy text under the operator's limits, and adds the `--allow` flags.
    pub(crate) fn compile_policy(&self, operator: &Settings) -> Result<Policy, DaemonError> {
        let text = self.policy_text.as_bytes();
        let mut policy = match &self.options.policy {
            PolicySource::None => Policy::deny_all(operator),
            PolicySource::Text { name, .. } => Policy::parse(name, text, operator)?,
            PolicySource::File(path) => Policy::parse(&path.display().to_string(), text, operator)?,
        };
        for flag in &self.options.allow {
            policy.add_allow_flag(flag.clone());
        }
        Ok(policy)
    }

    /// Returns the files whose change triggers a reload.
    pub(crate) fn watched_files(&self, config: &OperatorConfig) -> Vec<PathBuf> {
        let mut files = Vec::from_iter(self.protected_policy_file().map(PathBuf::from));
        files.extend(config.loaded_files().cloned());

        // After `weir policy confirm`, a file that was rejected may load.
        let confirmations: Vec<_> = files
            .iter()
            .filter_map(|path| trusted::confirmation_file(path))
            .collect();
        files.extend(confirmations);

        // A gateway's store is hidden too, but it is not watched: it changes for as long as the
        // gateway runs.
        files.extend(
            config
                .hidden_files()
                .filter(|path| !self.fleet_secret_files().contains(path))
                .cloned(),
        );
        files
    }

    fn fleet_secret_files(&self) -> &[PathBuf] {
        match &self.membership {
            Some(membership) => &membership.secret_files,
            None => &[],
        }
    }
}
