//! Choosing the providers, and fitting their profiles to the policy. No secret is read here.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use weir_limits::Settings;
use weir_policy::{Policy, Profile};

use crate::credentials::CredentialInputs;
use crate::error::{SetupError, of};
use crate::provider::ProviderConfig;
use crate::provider::{base_url, profiles};
use crate::source::FileCheck;

/// The providers of the operator file and of `--provider`, each with a profile that has the policy's bindings too.
#[derive(Default)]
pub(crate) struct Selection {
    /// The values of `--provider` that have named a `[[provider]]` table, now or at an earlier load.
    pub(crate) opened_tables: BTreeSet<String>,
    pub(crate) chosen: Vec<Chosen>,
    /// The profiles that came from files, as they were written.
    pub(crate) profiles: BTreeMap<PathBuf, Profile>,
    pub(crate) warnings: Vec<String>,
    /// An error for each `credential_binding` that names no provider, and so binds nothing.
    pub(crate) unattached: Vec<SetupError>,
}

/// A provider before its secrets are read.
pub(crate) struct Chosen {
    pub(crate) config: ProviderConfig,
    pub(crate) profile: Profile,
    /// Whether `--provider` names it.
    pub(crate) opened: bool,
}

impl Selection {
    /// Opens in `policy` what `--provider` asks for. A profile in `kept` is not read again.
    pub(crate) fn new(
        setup: &CredentialInputs<'_>,
        policy: &mut Policy,
        kept: Option<&BTreeMap<PathBuf, Profile>>,
        opened_tables: &BTreeSet<String>,
        check: FileCheck<'_>,
    ) -> Result<Self, SetupError> {
        let mut selection = Self {
            profiles: kept.cloned().unwrap_or_default(),
            opened_tables: opened_tables.clone(),
            ..Self::default()
        };
        selection.choose(setup, policy.settings(), check)?;
        for Chosen { config, profile, opened } in &mut selection.chosen {
            if let Some(warning) = base_url::apply(profile, config, setup).map_err(of(&config.name))? {
                selection.warnings.push(format!("weir: warning: provider `{}`: {warning}", config.name));
            }
            if *opened {
                policy.add_provider(&config.name, profile).map_err(SetupError::Invalid).map_err(of(&config.name))?;
            }
        }
        selection.bind(policy)?;
        Ok(selection)
    }

    /// Refuses a selection that leaves a `credential_binding` without its provider.
    pub(crate) fn complete(mut self) -> Result<Self, SetupError> {
        if self.unattached.is_empty() { Ok(self) } else { Err(self.unattached.swap_remove(0)) }
    }

    fn choose(
        &mut self,
        setup: &CredentialInputs<'_>,
        settings: &Settings,
        check: FileCheck<'_>,
    ) -> Result<(), SetupError> {
        for config in setup.providers {
            let profile = self.profile(&config.profile, setup.directory, settings, check).map_err(of(&config.name))?;
            self.chosen.push(Chosen { config: config.clone(), profile, opened: false });
        }
        for asked in setup.provider_args {
            let by_name = self.chosen.iter().any(|chosen| chosen.config.name == *asked);
            let mut meant = self.chosen.iter_mut().filter(|Chosen { config, profile, .. }| match by_name {
                true => config.name == *asked,
                false => config.profile == *asked || profile.id == *asked,
            });
            match (meant.next(), meant.next()) {
                (Some(_), Some(_)) if !by_name => return Err(of(asked)(SetupError::Ambiguous)),
                (Some(only), _) => {
                    only.opened = true;
                    self.opened_tables.insert(asked.clone());
                }
                // The operator has removed its table, which revokes it.
                (None, _) if self.opened_tables.contains(asked) => {}
                (None, _) => {
                    let profile = self.profile(asked, Path::new(""), settings, check)?;
                    let config = ProviderConfig { name: profile.id.clone(), profile: asked.clone(), ..<_>::default() };
                    self.chosen.push(Chosen { config, profile, opened: true });
                }
            }
        }
        Ok(())
    }

    fn profile(
        &mut self,
        name: &str,
        directory: &Path,
        settings: &Settings,
        check: FileCheck<'_>,
    ) -> Result<Profile, SetupError> {
        let Some(path) = profiles::file(name, directory) else { return profiles::built_in(name, settings) };
        if let Some(profile) = self.profiles.get(&path) {
            return Ok(profile.clone());
        }
        let profile = profiles::read(&path, settings, check)?;
        self.warnings.extend(profile.warnings.iter().map(ToString::to_string));
        self.profiles.insert(path, profile.clone());
        Ok(profile)
    }

    /// Gives each profile the policy's bindings, and checks that rules apply wherever a secret may go.
    fn bind(&mut self, policy: &Policy) -> Result<(), SetupError> {
        let written = policy.credential_bindings();
        for (name, _, source) in &written {
            let line = source.line.unwrap_or_default();
            match self.chosen.iter().find(|chosen| chosen.config.name == *name) {
                Some(chosen) if chosen.profile.bindings.is_empty() => {}
                Some(_) => return Err(of(name)(SetupError::AlreadyBound(line))),
                None => self.unattached.push(of(name)(SetupError::NotAttached(line))),
            }
        }
        for Chosen { config, profile, .. } in &mut self.chosen {
            let own = written.iter().filter(|(name, ..)| *name == config.name);
            profile.bindings.extend(own.map(|(_, binding, _)| binding.clone()));
            if let Some(source) = policy
                .find_endpoint_unsafe_for_credentials(&profile.bindings)
                .filter(|_| !profile.credentials.is_empty())
            {
                let (entry, line) = (source.entry.to_string(), source.line.unwrap_or_default());
                return Err(of(&config.name)(SetupError::Unguarded(entry, line)));
            }
        }
        Ok(())
    }
}
