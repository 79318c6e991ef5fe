//! Every provider and route of one supervisor, as they were read at one moment.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use weir_l7::Authority;
use weir_l7::http::Request;
use weir_limits::Limits;
use weir_policy::{AgentSpec, Policy, Profile};
use weir_secrets::HostCommand;

use crate::error::{SetupError, of};
use crate::inference::{InferenceConfig, Route};
use crate::provider::selection::{Chosen, Selection};
use crate::provider::{Provider, ProviderConfig, Value};
use crate::secret::{SHORTEST_SCRUBBED, Secret};
use crate::source::{CommandOutputs, FileCheck, SourceReader, Used};

/// What [`Credentials`] are read from.
pub struct CredentialInputs<'a> {
    /// The operator's `[[provider]]` tables, which open nothing.
    pub providers: &'a [ProviderConfig],
    /// `--provider`: one of those by its name or its profile, or else a profile. Each has its endpoints opened.
    pub provider_args: &'a [String],
    /// The operator's `[inference]` table.
    pub inference: &'a InferenceConfig,
    /// What paths in the operator file are relative to.
    pub directory: &'a Path,
    /// Where rotated refresh tokens are kept.
    pub state_dir: Option<&'a Path>,
    /// The caller's variables.
    pub environment: &'a (dyn Fn(&str) -> Option<OsString> + Sync),
    /// The bounds on reading secrets.
    pub limits: &'a Limits,
}

/// What a reload starts from.
pub struct CredentialReload<'a> {
    /// The credentials that are being replaced.
    pub current: &'a Credentials,
    /// What the secrets' commands last printed. A reload runs none.
    pub command_outputs: &'a CommandOutputs,
    /// Earlier credentials, whose profiles are to be used in place of what their files hold now.
    pub reuse_profiles_of: Option<&'a Credentials>,
    /// Asked before each file is used.
    pub check_file: FileCheck<'a>,
}

/// The providers with their secrets, and the routes of inference.local. The default has neither.
#[derive(Default)]
pub struct Credentials {
    pub(crate) providers: Vec<Provider>,
    pub(crate) routes: Vec<Route>,
    /// Each with whether `--provider` names it.
    agents: Vec<(AgentSpec, bool)>,
    /// The profiles that came from files, as they were written.
    profiles: BTreeMap<PathBuf, Profile>,
    /// The values of `--provider` that have named a `[[provider]]` table.
    opened_tables: BTreeSet<String>,
    used: Used,
    outputs: CommandOutputs,
    warnings: Vec<String>,
    failures: Vec<SetupError>,
}

impl Credentials {
    /// Reads every profile and secret, opens in `policy` what `--provider` asks for, and checks that the two agree.
    pub async fn load(setup: &CredentialInputs<'_>, policy: &mut Policy) -> Result<Self, SetupError> {
        Self::load_checked(setup, policy, &|_| Ok(())).await
    }

    /// As [`Credentials::load`], but no file is read and no command is run before `check` has passed its files.
    pub async fn load_checked(
        setup: &CredentialInputs<'_>,
        policy: &mut Policy,
        check: FileCheck<'_>,
    ) -> Result<Self, SetupError> {
        let selection = Selection::new(setup, policy, None, &BTreeSet::new(), check)?.complete()?;
        let mut outputs = CommandOutputs::default();
        // The first pass finds the commands, and any mistake that would make running them pointless.
        let without_commands = Self::read(setup, &selection, &outputs, check)?.complete()?;
        if without_commands.commands().is_empty() {
            return Ok(without_commands);
        }
        for command in without_commands.commands() {
            outputs.run(command, setup.limits).await;
        }
        Self::read(setup, &selection, &outputs, check)?.complete()
    }

    /// Loads for a supervisor that is running. A secret that cannot be read is withheld and listed in
    /// [`Credentials::failures`], and everything else loads. This blocks on files, and never on a command.
    pub fn reload(
        setup: &CredentialInputs<'_>,
        policy: &mut Policy,
        reload: &CredentialReload<'_>,
    ) -> Result<Self, SetupError> {
        let kept = reload.reuse_profiles_of.map(|earlier| &earlier.profiles);
        let selection = Selection::new(setup, policy, kept, &reload.current.opened_tables, reload.check_file)?;
        let mut loaded = Self::read(setup, &selection, reload.command_outputs, reload.check_file)?;
        loaded.failures.extend(selection.unattached);
        Ok(loaded)
    }

    /// As much of [`Credentials::load`] as needs no secret.
    pub fn validate(setup: &CredentialInputs<'_>, policy: &mut Policy) -> Result<(), SetupError> {
        Selection::new(setup, policy, None, &BTreeSet::new(), &|_| Ok(()))?.complete().map(drop)
    }

    fn read(
        setup: &CredentialInputs<'_>,
        selection: &Selection,
        outputs: &CommandOutputs,
        check: FileCheck<'_>,
    ) -> Result<Self, SetupError> {
        let mut loaded = Self {
            profiles: selection.profiles.clone(),
            opened_tables: selection.opened_tables.clone(),
            outputs: outputs.clone(),
            warnings: selection.warnings.clone(),
            ..Self::default()
        };
        let used = Used { trusted_files: selection.profiles.keys().cloned().collect(), ..Used::default() };
        let mut sources = SourceReader { setup, outputs, check, used, failures: Vec::new() };
        for Chosen { config, profile, opened } in &selection.chosen {
            loaded.agents.extend(profile.agent.clone().map(|agent| (agent, *opened)));
            let provider = Provider::new(config, profile, &mut sources).map_err(of(&config.name))?;
            loaded.failures.extend(sources.failures.drain(..).map(of(&config.name)));
            loaded.attach(provider).map_err(of(&config.name))?;
        }
        loaded.routes = setup.inference.load(&mut sources, &mut loaded.failures)?;
        loaded.used = sources.used;
        Ok(loaded)
    }

    fn complete(mut self) -> Result<Self, SetupError> {
        if self.failures.is_empty() { Ok(self) } else { Err(self.failures.swap_remove(0)) }
    }

    fn attach(&mut self, mut provider: Provider) -> Result<(), SetupError> {
        for other in &self.providers {
            if other.name == provider.name {
                return Err(SetupError::Repeated);
            }
            if let Some((name, _)) = provider.variables().find(|(name, _)| other.variables().any(|(o, _)| o == *name)) {
                return Err(SetupError::Shared(name, other.name.clone()));
            }
        }
        if provider.credentials.is_empty() && provider.grants.is_empty() {
            provider.bindings.clear();
        } else if provider.bindings.is_empty() {
            self.warn(
                &provider,
                "its profile has no endpoints and no `credential_binding` names it, so it is not used",
            );
        }
        if fixed(&provider).any(|secret| secret.expose().len() < SHORTEST_SCRUBBED) {
            self.warn(
                &provider,
                &format!("a secret of fewer than {SHORTEST_SCRUBBED} bytes is not scrubbed from replies"),
            );
        }
        self.providers.push(provider);
        Ok(())
    }

    fn warn(&mut self, provider: &Provider, text: &str) {
        self.warnings.push(format!("weir: warning: provider `{}`: {text}", provider.name));
    }

    /// Whether a client could have a secret used on its behalf.
    pub fn can_inject(&self) -> bool {
        !self.providers.is_empty() || !self.routes.is_empty()
    }

    /// Whether a secret is bound to some path of this host and port.
    pub fn is_bound_to(&self, to: &Authority) -> bool {
        self.providers.iter().flat_map(|provider| &provider.bindings).any(|binding| binding.matches_authority(to))
    }

    /// Each provider's name, with each host or pattern that its secrets are bound to.
    pub fn bound_hosts(&self) -> Vec<(String, String)> {
        let bindings = self.providers.iter().flat_map(|one| one.bindings.iter().map(move |binding| (one, binding)));
        bindings.map(|(provider, binding)| (provider.name.clone(), binding.host_pattern().into())).collect()
    }

    /// Whether a secret is bound to `to`, or the head of `request` holds a placeholder.
    pub fn applies_to(&self, to: &Authority, request: &Request) -> bool {
        self.is_bound_to(to) || crate::inject::substitute::is_marked(request)
    }

    /// What the sandbox is given: placeholders, and the profiles' own variables. They are the same in every run.
    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        self.providers.iter().flat_map(Provider::variables)
    }

    /// What the profiles set up for a coding agent: all that `--provider` names, and any other that is for `command`.
    pub fn agents(&self, command: &str) -> impl Iterator<Item = &AgentSpec> {
        self.agents.iter().filter(move |(agent, opened)| *opened || agent.command == command).map(|(agent, _)| agent)
    }

    /// Whether `text` holds a secret, and so must not be handed to the sandbox.
    pub fn is_revealed_by(&self, text: &[u8]) -> bool {
        let orders = self.providers.iter().flat_map(|provider| &provider.credentials).filter_map(|c| match &c.value {
            Value::Fetched(order) => Some(order),
            Value::Fixed(_) | Value::Unreadable => None,
        });
        let secrets = self.providers.iter().flat_map(fixed).chain(orders.flat_map(|order| order.secrets()));
        let mut forms =
            secrets.chain(self.routes.iter().filter_map(|route| route.key.as_ref())).flat_map(Secret::forms);
        forms.any(|form| form.find(text).is_some())
    }

    /// The files and sockets that secrets come from, which the sandbox must not see.
    pub fn secret_files(&self) -> &[PathBuf] {
        &self.used.secret_files
    }

    /// The profiles, and the files that commands name, which the sandbox must not change.
    pub fn trusted_files(&self) -> &[PathBuf] {
        &self.used.trusted_files
    }

    /// The files that profiles were read from.
    pub fn profile_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.profiles.keys()
    }

    /// The commands that print secrets, and whose files have passed the check.
    pub fn commands(&self) -> &[HostCommand] {
        &self.used.commands
    }

    /// What those commands had printed when these credentials were loaded.
    pub fn command_outputs(&self) -> &CommandOutputs {
        &self.outputs
    }

    /// Why each secret that a reload has withheld is missing.
    pub fn failures(&self) -> &[SetupError] {
        &self.failures
    }

    /// What loaded, but probably does not do what was meant, ready to print.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn fixed(provider: &Provider) -> impl Iterator<Item = &Secret> {
    provider.credentials.iter().filter_map(|credential| provider.fixed(&credential.variables[0]))
}
