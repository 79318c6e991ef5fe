//! Joining the operator's providers, `--provider` and the policy.

use std::io;
use std::path::{Path, PathBuf};

use weir_credentials::{CredentialInputs, CredentialReload, Credentials, FileCheck, InferenceConfig, ProviderConfig};
use weir_limits::Limits;
use weir_policy::Policy;

use crate::config::OperatorConfig;
use crate::places::state_dir;
use crate::runtime::new_runtime;
use crate::{CliError, print};

/// What the operator file says about credentials. No secret is in it.
#[derive(Default)]
pub(crate) struct Providers {
    pub(crate) listed: Vec<ProviderConfig>,
    pub(crate) inference: InferenceConfig,
    /// What its paths are relative to.
    pub(crate) directory: PathBuf,
}

impl OperatorConfig {
    /// Reads every secret into `self.credentials`, and opens in `policy` the endpoints of those that `--provider` names.
    pub(crate) fn attach(
        &mut self,
        opened: &[String],
        policy: &mut Policy,
        check: FileCheck<'_>,
    ) -> Result<(), CliError> {
        let Providers { listed, inference, .. } = &self.providers;
        if listed.is_empty() && inference.is_empty() && opened.is_empty() {
            return self.providers.check(opened, policy);
        }
        let (limits, state) = (Limits::new(policy.settings()), state_dir().ok());
        let setup = self.providers.setup(opened, &limits, state.as_deref());
        self.credentials =
            new_runtime()?.block_on(Credentials::load_checked(&setup, policy, check)).map_err(CliError::new)?;
        print_warnings(&self.credentials);
        Ok(())
    }
}

pub(crate) fn print_warnings(credentials: &Credentials) {
    credentials.warnings().iter().for_each(|warning| print(io::stderr(), &format!("{warning}\n")));
}

impl Providers {
    /// As [`OperatorConfig::attach`], for a supervisor that is running: a secret that cannot be read is only withheld.
    pub(crate) fn reload(
        &self,
        opened: &[String],
        policy: &mut Policy,
        reload: &CredentialReload<'_>,
    ) -> Result<Credentials, CliError> {
        let (limits, state) = (Limits::new(policy.settings()), state_dir().ok());
        Credentials::reload(&self.setup(opened, &limits, state.as_deref()), policy, reload).map_err(CliError::new)
    }

    /// As [`OperatorConfig::attach`], as far as that needs no secret.
    pub(crate) fn check(&self, opened: &[String], policy: &mut Policy) -> Result<(), CliError> {
        let limits = Limits::new(policy.settings());
        Credentials::validate(&self.setup(opened, &limits, None), policy).map_err(CliError::new)
    }

    /// For `weir policy check`: gives the number of warnings. Unless the operator file is `final`, another could
    /// attach a provider that it lacks.
    pub(crate) fn check_policy(&self, file: &Path, policy: &mut Policy, is_final: bool) -> Result<usize, CliError> {
        if is_final {
            return self.check(&[], policy).map(|()| 0);
        }
        let mut unsettled = policy.credential_bindings();
        unsettled.retain(|(name, ..)| !self.listed.iter().any(|provider| provider.name() == name));
        for (name, _, source) in &unsettled {
            let place = format!("{}:{}", file.display(), source.line.unwrap_or_default());
            print(io::stderr(), &format!("{place}: warning: the operator file must attach the provider {name:?}\n"));
        }
        Ok(unsettled.len())
    }

    fn setup<'a>(
        &'a self,
        opened: &'a [String],
        limits: &'a Limits,
        state_dir: Option<&'a Path>,
    ) -> CredentialInputs<'a> {
        let Self { listed, inference, directory } = self;
        let environment = &|name: &str| std::env::var_os(name);
        CredentialInputs {
            providers: listed,
            provider_args: opened,
            inference,
            directory,
            state_dir,
            environment,
            limits,
        }
    }
}
