//! Every provider and route of one supervisor, as they were read at one moment.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use weir_l7::Authority;
use weir_l7::http::Request;
use weir_limits::{Limits, Settings};
use weir_policy::{Agent, Policy, Profile};

use crate::fault::SetupError;
use crate::inference::{InferenceConfig, Route};
use crate::profiles;
use crate::provider::{Provider, ProviderConfig, Value};
use crate::secret::{SHORTEST_SCRUBBED, Secret};

/// What [`Credentials`] are read from.
pub struct Setup<'a> {
    /// The operator's `[[provider]]` tables, which open nothing.
    pub providers: &'a [ProviderConfig],
    /// `--provider`: one of those by its name or its profile, or else a profile. Each has its endpoints opened.
    pub opened: &'a [String],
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

/// The providers with their secrets, and the routes of inference.local. The default has neither.
#[derive(Default)]
pub struct Credentials {
    pub(crate) providers: Vec<Provider>,
    pub(crate) routes: Vec<Route>,
    /// Each with whether `--provider` names it.
    agents: Vec<(Agent, bool)>,
    files: Files,
    warnings: Vec<String>,
}

/// What was read, or run.
#[derive(Default)]
pub(crate) struct Files {
    pub(crate) secret: Vec<PathBuf>,
    pub(crate) trusted: Vec<PathBuf>,
}

/// A provider before its secrets are read.
struct Chosen {
    config: ProviderConfig,
    profile: Profile,
    opened: bool,
}

impl Credentials {
    /// Reads every profile and secret, opens in `policy` what `--provider` asks for, and checks that the two agree.
    pub async fn load(setup: &Setup<'_>, policy: &mut Policy) -> Result<Self, SetupError> {
        let mut loaded = Self::default();
        for Chosen { config, profile, opened } in &loaded.settle(setup, policy)? {
            loaded.agents.extend(profile.agent.clone().map(|agent| (agent, *opened)));
            let provider = Provider::new(config, profile, setup, &mut loaded.files).await;
            loaded.attach(provider.map_err(of(&config.name))?).map_err(of(&config.name))?;
        }
        loaded.routes = setup.inference.load(setup, &mut loaded.files).await?;
        Ok(loaded)
    }

    /// As much of [`Credentials::load`] as needs no secret.
    pub fn check(setup: &Setup<'_>, policy: &mut Policy) -> Result<(), SetupError> {
        Self::default().settle(setup, policy).map(drop)
    }

    /// The providers, each with a profile that has the policy's bindings too.
    fn settle(&mut self, setup: &Setup<'_>, policy: &mut Policy) -> Result<Vec<Chosen>, SetupError> {
        let mut chosen = self.choose(setup, policy.settings())?;
        for Chosen { config, profile, .. } in chosen.iter().filter(|chosen| chosen.opened) {
            policy.open(&config.name, profile).map_err(SetupError::Invalid).map_err(of(&config.name))?;
        }
        let written = policy.credential_bindings();
        for (name, _, source) in &written {
            match chosen.iter().find(|chosen| chosen.config.name == *name) {
                Some(chosen) if chosen.profile.bindings.is_empty() => {}
                Some(_) => return Err(of(name)(SetupError::AlreadyBound(source.line.unwrap_or_default()))),
                None => return Err(of(name)(SetupError::NotAttached(source.line.unwrap_or_default()))),
            }
        }
        for Chosen { config, profile, .. } in &mut chosen {
            let own = written.iter().filter(|(name, ..)| *name == config.name);
            profile.bindings.extend(own.map(|(_, binding, _)| binding.clone()));
            if let Some(source) = policy.unguarded(&profile.bindings).filter(|_| !profile.credentials.is_empty()) {
                let (entry, line) = (source.entry.to_string(), source.line.unwrap_or_default());
                return Err(of(&config.name)(SetupError::Unguarded(entry, line)));
            }
        }
        Ok(chosen)
    }

    fn choose(&mut self, setup: &Setup<'_>, settings: &Settings) -> Result<Vec<Chosen>, SetupError> {
        let mut chosen: Vec<Chosen> = Vec::new();
        for config in setup.providers {
            let profile = self.profile(&config.profile, setup.directory, settings).map_err(of(&config.name))?;
            chosen.push(Chosen { config: config.clone(), profile, opened: false });
        }
        for asked in setup.opened {
            let by_name = chosen.iter().any(|chosen| chosen.config.name == *asked);
            let mut meant = chosen.iter_mut().filter(|Chosen { config, profile, .. }| match by_name {
                true => config.name == *asked,
                false => config.profile == *asked || profile.id == *asked,
            });
            match (meant.next(), meant.next()) {
                (Some(_), Some(_)) if !by_name => return Err(of(asked)(SetupError::Ambiguous)),
                (Some(only), _) => only.opened = true,
                (None, _) => {
                    let profile = self.profile(asked, Path::new(""), settings)?;
                    let config = ProviderConfig { name: profile.id.clone(), profile: asked.clone(), ..<_>::default() };
                    chosen.push(Chosen { config, profile, opened: true });
                }
            }
        }
        Ok(chosen)
    }

    fn profile(&mut self, name: &str, directory: &Path, settings: &Settings) -> Result<Profile, SetupError> {
        let (profile, file) = profiles::load(name, directory, settings)?;
        self.files.trusted.extend(file);
        self.warnings.extend(profile.warnings.iter().map(ToString::to_string));
        Ok(profile)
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
    pub fn lends(&self) -> bool {
        !self.providers.is_empty() || !self.routes.is_empty()
    }

    /// Whether a secret is bound to some path of this host and port.
    pub fn binds(&self, to: &Authority) -> bool {
        self.providers.iter().flat_map(|provider| &provider.bindings).any(|binding| binding.reaches(to))
    }

    /// Each provider's name, with each host or pattern that its secrets are bound to.
    pub fn bound_hosts(&self) -> Vec<(String, String)> {
        let bindings = self.providers.iter().flat_map(|one| one.bindings.iter().map(move |binding| (one, binding)));
        bindings.map(|(provider, binding)| (provider.name.clone(), binding.hosts().into())).collect()
    }

    /// Whether a secret is bound to `to`, or the head of `request` holds a placeholder.
    pub fn concern(&self, to: &Authority, request: &Request) -> bool {
        self.binds(to) || crate::swap::is_marked(request)
    }

    /// What the sandbox is given: placeholders, and the profiles' own variables. They are the same in every run.
    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        self.providers.iter().flat_map(Provider::variables)
    }

    /// What the profiles set up for a coding agent: all that `--provider` names, and any other that is for `command`.
    pub fn agents(&self, command: &str) -> impl Iterator<Item = &Agent> {
        self.agents.iter().filter(move |(agent, opened)| *opened || agent.command == command).map(|(agent, _)| agent)
    }

    /// Whether `text` holds a secret, and so must not be handed to the sandbox.
    pub fn is_revealed_by(&self, text: &[u8]) -> bool {
        let orders = self.providers.iter().flat_map(|provider| &provider.credentials).filter_map(|c| match &c.value {
            Value::Fetched(order) => Some(order),
            Value::Fixed(_) => None,
        });
        let secrets = self.providers.iter().flat_map(fixed).chain(orders.flat_map(|order| order.secrets()));
        let mut forms =
            secrets.chain(self.routes.iter().filter_map(|route| route.key.as_ref())).flat_map(Secret::forms);
        forms.any(|form| form.find(text).is_some())
    }

    /// The files and sockets that secrets come from, which the sandbox must not see.
    pub fn secret_files(&self) -> &[PathBuf] {
        &self.files.secret
    }

    /// The profiles, and the files that commands name, which the sandbox must not change.
    pub fn trusted_files(&self) -> &[PathBuf] {
        &self.files.trusted
    }

    /// What loaded, but probably does not do what was meant, ready to print.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn fixed(provider: &Provider) -> impl Iterator<Item = &Secret> {
    provider.credentials.iter().filter_map(|credential| provider.fixed(&credential.variables[0]))
}

fn of(provider: &str) -> impl FnOnce(SetupError) -> SetupError {
    move |error| SetupError::Provider(provider.into(), Box::new(error))
}
