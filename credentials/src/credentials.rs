//! [`Credentials`]: the providers and inference routes of one loaded configuration, and how they
//! are loaded and reloaded.
//!
//! A provider is a service's profile (its endpoints and credentials) together with the secrets. The
//! sandbox sees only placeholders, and each secret is bound to the hosts that it may be sent to. An
//! inference route is a model server that the sandbox reaches as `inference.local`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use weir_l7::Authority;
use weir_l7::http::Request;
use weir_policy::{AgentSpec, Policy, Profile};
use weir_secrets::HostCommand;

use crate::config::{CredentialInputs, FileCheck};
use crate::error::{InferenceError, SetupError};
use crate::inference::InferenceCall;
use crate::inference::route::{self, InferenceRoute};
use crate::placeholder;
use crate::provider::load::load_provider;
use crate::provider::selection::{ProviderSelection, SelectedProvider};
use crate::provider::{Provider, format_warning};
use crate::secret::MIN_REDACTED_BYTES;
use crate::source::{CommandOutputs, SourceReader, UsedSources};

/// An immutable snapshot of the providers, their secrets and the routes of inference.local. The
/// default is empty.
#[derive(Default)]
pub struct Credentials {
    pub(crate) providers: Vec<Provider>,
    routes: Vec<InferenceRoute>,
    agents: Vec<ProviderAgent>,
    /// The profiles that came from files, as they were parsed.
    file_profiles: BTreeMap<PathBuf, Profile>,
    /// The values of `--provider` that have matched a `[[provider]]` table.
    matched_args: BTreeSet<String>,
    used: UsedSources,
    command_outputs: CommandOutputs,
    warnings: Vec<String>,
    failures: Vec<SetupError>,
}

/// The setup for a coding agent that a provider's profile describes.
struct ProviderAgent {
    spec: AgentSpec,
    /// Whether `--provider` names the provider.
    is_requested: bool,
}

/// The state that [`Credentials::reload`] carries over from the running supervisor.
pub struct CredentialReload<'a> {
    /// The credentials that are being replaced.
    pub current: &'a Credentials,
    /// The latest outputs of the commands that print secrets. A reload runs no command itself.
    pub command_outputs: &'a CommandOutputs,
    /// Earlier credentials whose profiles are to be used, instead of reading the profiles' files
    /// again.
    pub reuse_profiles_of: Option<&'a Credentials>,
    /// The check that each file must pass before it is used.
    pub check_file: FileCheck<'a>,
}

impl Credentials {
    /// Reads every profile and secret, adds the endpoints that `--provider` opens to `policy`, and
    /// checks that the providers and the policy agree.
    pub async fn load(
        inputs: &CredentialInputs<'_>,
        policy: &mut Policy,
    ) -> Result<Self, SetupError> {
        Self::load_checked(inputs, policy, &|_| Ok(())).await
    }

    /// Loads like [`Credentials::load`], but reads no file and runs no command until `check_file`
    /// has accepted its files.
    pub async fn load_checked(
        inputs: &CredentialInputs<'_>,
        policy: &mut Policy,
        check_file: FileCheck<'_>,
    ) -> Result<Self, SetupError> {
        let selection = ProviderSelection::at_startup(inputs, policy, check_file)?;
        let mut outputs = CommandOutputs::default();

        // The first pass finds the commands, and any error that would make running them pointless.
        let first_pass =
            Self::read_secrets(inputs, &selection, &outputs, check_file)?.require_no_failures()?;
        if first_pass.commands().is_empty() {
            return Ok(first_pass);
        }

        for command in first_pass.commands() {
            outputs.run(command, inputs.limits).await;
        }
        Self::read_secrets(inputs, &selection, &outputs, check_file)?.require_no_failures()
    }

    /// Loads new credentials for a running supervisor. A secret that cannot be read is left out and
    /// listed in [`Credentials::failures`], and everything else loads. This blocks on files, but
    /// never on a command.
    pub fn reload(
        inputs: &CredentialInputs<'_>,
        policy: &mut Policy,
        reload: &CredentialReload<'_>,
    ) -> Result<Self, SetupError> {
        let file_profiles = reload
            .reuse_profiles_of
            .map(|earlier| earlier.file_profiles.clone())
            .unwrap_or_default();
        let matched_args = reload.current.matched_args.clone();
        let selection = ProviderSelection::new(
            inputs,
            policy,
            file_profiles,
            matched_args,
            reload.check_file,
        )?;

        let mut loaded = Self::read_secrets(
            inputs,
            &selection,
            reload.command_outputs,
            reload.check_file,
        )?;
        loaded.failures.extend(selection.unattached_bindings);
        Ok(loaded)
    }

    /// Does the part of [`Credentials::load`] that needs no secret, including the changes to
    /// `policy`.
    pub fn validate(inputs: &CredentialInputs<'_>, policy: &mut Policy) -> Result<(), SetupError> {
        // Selecting the providers is what checks them and changes the policy, so the selection
        // itself is not needed.
        let _selection = ProviderSelection::at_startup(inputs, policy, &|_| Ok(()))?;
        Ok(())
    }

    fn read_secrets(
        inputs: &CredentialInputs<'_>,
        selection: &ProviderSelection,
        command_outputs: &CommandOutputs,
        check_file: FileCheck<'_>,
    ) -> Result<Self, SetupError> {
        let mut loaded = Self {
            file_profiles: selection.file_profiles.clone(),
            matched_args: selection.matched_args.clone(),
            command_outputs: command_outputs.clone(),
            warnings: selection.warnings.clone(),
            ..Self::default()
        };
        let trusted_files = selection.file_profiles.keys().cloned().collect();
        let used = UsedSources {
            trusted_files,
            ..UsedSources::default()
        };
        let mut sources = SourceReader {
            inputs,
            command_outputs,
            check_file,
            used,
            failures: Vec::new(),
        };

        for SelectedProvider {
            config,
            profile,
            is_requested,
        } in &selection.providers
        {
            if let Some(spec) = &profile.agent {
                loaded.agents.push(ProviderAgent {
                    spec: spec.clone(),
                    is_requested: *is_requested,
                });
            }
            let with_name = |error: SetupError| error.for_provider(&config.name);
            let provider = load_provider(config, profile, &mut sources).map_err(with_name)?;
            loaded
                .failures
                .extend(sources.failures.drain(..).map(with_name));
            loaded.attach(provider).map_err(with_name)?;
        }

        loaded.routes = route::load_routes(inputs.inference, &mut sources, &mut loaded.failures)?;
        loaded.used = sources.used;
        Ok(loaded)
    }

    fn require_no_failures(mut self) -> Result<Self, SetupError> {
        if self.failures.is_empty() {
            Ok(self)
        } else {
            Err(self.failures.swap_remove(0))
        }
    }

    /// Adds `provider`, unless it shares its name or a variable with another.
    fn attach(&mut self, mut provider: Provider) -> Result<(), SetupError> {
        for other in &self.providers {
            if other.name == provider.name {
                return Err(SetupError::DuplicateName);
            }
            for (variable, _) in provider.variables() {
                if other.variables().any(|(name, _)| name == variable) {
                    return Err(SetupError::DuplicateVariable {
                        variable,
                        other_provider: other.name.clone(),
                    });
                }
            }
        }

        if provider.credentials.is_empty() && provider.grants.is_empty() {
            // There is no secret to protect, so the provider's hosts are treated like any others.
            provider.bindings.clear();
        } else if provider.bindings.is_empty() {
            let warning = "its profile has no endpoints and no `credential_binding` names it, so it is not used";
            self.warnings.push(format_warning(&provider.name, warning));
        }
        if provider
            .static_secrets()
            .any(|secret| secret.expose().len() < MIN_REDACTED_BYTES)
        {
            let warning = format!(
                "a secret of fewer than {MIN_REDACTED_BYTES} bytes is not redacted from responses"
            );
            self.warnings.push(format_warning(&provider.name, &warning));
        }
        self.providers.push(provider);
        Ok(())
    }

    /// Returns whether there is any provider or route, so that a client could have a secret used on
    /// its behalf.
    pub fn can_inject(&self) -> bool {
        !self.providers.is_empty() || !self.routes.is_empty()
    }

    /// Returns whether a secret is bound to any path on this host and port.
    pub fn is_bound_to(&self, destination: &Authority) -> bool {
        self.providers
            .iter()
            .any(|provider| provider.bindings_for(destination).next().is_some())
    }

    /// Returns whether a secret is bound to `destination`, or the head of `request` contains a
    /// placeholder.
    pub fn applies_to(&self, destination: &Authority, request: &Request) -> bool {
        self.is_bound_to(destination) || placeholder::is_in_head(request)
    }

    /// Returns a pair of a provider's name and a host pattern for each binding of each provider.
    pub fn bound_hosts(&self) -> Vec<(String, String)> {
        let mut hosts = Vec::new();
        for provider in &self.providers {
            for binding in &provider.bindings {
                hosts.push((provider.name.clone(), binding.host_pattern().into()));
            }
        }
        hosts
    }

    /// Returns whether inference.local has any route.
    pub fn has_inference_routes(&self) -> bool {
        !self.routes.is_empty()
    }

    /// Routes a request for inference.local to the first route that serves its protocol.
    pub fn route_inference(&self, request: &Request) -> Result<InferenceCall<'_>, InferenceError> {
        InferenceCall::new(&self.routes, request)
    }

    /// Returns the names and values of the variables to set in the sandbox: the placeholders, and
    /// the profiles' own variables. They are the same in every run.
    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        self.providers.iter().flat_map(Provider::variables)
    }

    /// Returns the coding agents to set up: those of the providers that `--provider` names, and any
    /// other whose command is `command`.
    pub fn agents(&self, command: &str) -> impl Iterator<Item = &AgentSpec> {
        let wanted = self
            .agents
            .iter()
            .filter(move |agent| agent.is_requested || agent.spec.command == command);
        wanted.map(|agent| &agent.spec)
    }

    /// Returns whether `text` contains a secret, and so must not be passed to the sandbox.
    pub fn is_revealed_by(&self, text: &[u8]) -> bool {
        let provider_secrets = self.providers.iter().flat_map(Provider::configured_secrets);
        let route_keys = self.routes.iter().filter_map(InferenceRoute::api_key);
        provider_secrets
            .chain(route_keys)
            .any(|secret| secret.occurs_in(text))
    }

    /// Returns the files and sockets that secrets come from, which the sandbox must not see.
    pub fn secret_files(&self) -> &[PathBuf] {
        &self.used.secret_files
    }

    /// Returns the profiles' files and the files that commands name, which the sandbox must not
    /// change.
    pub fn trusted_files(&self) -> &[PathBuf] {
        &self.used.trusted_files
    }

    /// Returns the files that profiles were read from.
    pub fn profile_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.file_profiles.keys()
    }

    /// Returns the commands that print secrets, leaving out any whose files failed the
    /// [`FileCheck`].
    pub fn commands(&self) -> &[HostCommand] {
        &self.used.commands
    }

    /// Returns the outputs of those commands that these credentials were loaded with.
    pub fn command_outputs(&self) -> &CommandOutputs {
        &self.command_outputs
    }

    /// Returns an error for each secret or `credential_binding` that a reload has had to leave out.
    pub fn failures(&self) -> &[SetupError] {
        &self.failures
    }

    /// Returns printable warnings about settings that loaded but probably do not do what the
    /// operator intended.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
