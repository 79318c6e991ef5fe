//! This module loads credentials from providers. A provider says where one service's secrets come
//! from, and to which hosts they may be sent.
//!
//! Providers are configured in the operator file (weir's TOML configuration), or named by
//! `--provider` flags. In every method, `provider_args` are the values of those flags. The
//! endpoints of the providers that they name are added to the policy.

use std::path::{Path, PathBuf};

use weir_credentials::{
    CredentialInputs, CredentialReload, Credentials, FileCheck, InferenceConfig, ProviderConfig,
};
use weir_limits::Limits;
use weir_policy::{CredentialBinding, Policy};

use crate::error::DaemonError;
use crate::paths::state_dir;
use crate::report::Reporter;
use crate::runtime::new_runtime;

/// The operator file's `[[provider]]` and `[inference]` sections. They say where secrets come from,
/// and contain none.
#[derive(Default)]
pub struct Providers {
    configured: Vec<ProviderConfig>,
    inference: InferenceConfig,
    /// The directory to which the paths in those sections are relative.
    directory: PathBuf,
}

impl Providers {
    pub(super) fn new(
        configured: Vec<ProviderConfig>,
        inference: InferenceConfig,
        directory: &Path,
    ) -> Self {
        Self {
            configured,
            inference,
            directory: directory.into(),
        }
    }

    /// Reads every secret, for a supervisor that is starting. A secret that cannot be read is an
    /// error.
    ///
    /// `check_file` is called before a file is read or run, and rejects one that a sandbox could
    /// have written.
    pub(super) fn load(
        &self,
        provider_args: &[String],
        policy: &mut Policy,
        check_file: FileCheck<'_>,
    ) -> Result<Credentials, DaemonError> {
        // With no secrets to read, start-up can skip creating a runtime.
        if self.configured.is_empty() && self.inference.is_empty() && provider_args.is_empty() {
            self.validate(provider_args, policy)?;
            return Ok(Credentials::default());
        }
        let limits = Limits::new(policy.settings());
        let state_dir = state_dir().ok();
        let inputs = self.inputs(provider_args, &limits, state_dir.as_deref());
        new_runtime()?
            .block_on(Credentials::load_checked(&inputs, policy, check_file))
            .map_err(DaemonError::other)
    }

    /// Reads every secret again, for a running supervisor. A secret that cannot be read is only
    /// marked as unavailable.
    pub(crate) fn reload(
        &self,
        provider_args: &[String],
        policy: &mut Policy,
        reload: &CredentialReload<'_>,
    ) -> Result<Credentials, DaemonError> {
        let limits = Limits::new(policy.settings());
        let state_dir = state_dir().ok();
        let inputs = self.inputs(provider_args, &limits, state_dir.as_deref());
        Credentials::reload(&inputs, policy, reload).map_err(DaemonError::other)
    }

    /// Makes the checks of start-up that need no secret.
    pub fn validate(
        &self,
        provider_args: &[String],
        policy: &mut Policy,
    ) -> Result<(), DaemonError> {
        let limits = Limits::new(policy.settings());
        Credentials::validate(&self.inputs(provider_args, &limits, None), policy)
            .map_err(DaemonError::other)
    }

    /// Warns about each provider that a `credential_binding` in the policy refers to, but that the
    /// operator file does not configure. `file` is the policy's path. Returns the number of
    /// warnings.
    pub fn warn_of_missing(&self, file: &Path, policy: &Policy, reporter: &Reporter) -> usize {
        let mut warnings = 0;
        for CredentialBinding {
            provider: name,
            source,
            ..
        } in policy.credential_bindings()
        {
            if self
                .configured
                .iter()
                .any(|provider| provider.name() == name)
            {
                continue;
            }
            let location = format!("{}:{}", file.display(), source.line.unwrap_or_default());
            reporter.diagnostic(format_args!(
                "{location}: warning: the operator file must attach \
                 the provider {name:?}"
            ));
            warnings += 1;
        }
        warnings
    }

    fn inputs<'a>(
        &'a self,
        provider_args: &'a [String],
        limits: &'a Limits,
        state_dir: Option<&'a Path>,
    ) -> CredentialInputs<'a> {
        CredentialInputs {
            providers: &self.configured,
            provider_args,
            inference: &self.inference,
            directory: &self.directory,
            state_dir,
            environment: &|name: &str| std::env::var_os(name),
            limits,
        }
    }
}
