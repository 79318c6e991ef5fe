//! Chooses the providers to attach, and reconciles their profiles with the policy. No secret is
//! read here.
//!
//! A profile describes a service's endpoints and credentials, and a provider is a profile together
//! with the sources of its secrets. A binding names a host, a port and a path that the secrets may
//! be sent to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use weir_limits::Settings;
use weir_policy::{Policy, Profile};

use crate::config::{CredentialInputs, FileCheck, ProviderConfig};
use crate::error::SetupError;
use crate::provider::{base_url, format_warning, profiles};

/// The providers that the operator file and `--provider` ask for. Each one's profile includes the
/// policy's bindings.
#[derive(Default)]
pub(crate) struct ProviderSelection {
    pub(crate) providers: Vec<SelectedProvider>,
    /// The values of `--provider` that have matched a `[[provider]]` table, in this load or an
    /// earlier one.
    pub(crate) matched_args: BTreeSet<String>,
    /// The profiles that came from files, as they were parsed.
    pub(crate) file_profiles: BTreeMap<PathBuf, Profile>,
    pub(crate) warnings: Vec<String>,
    /// An error for each `credential_binding` that names no attached provider, and so binds
    /// nothing.
    pub(crate) unattached_bindings: Vec<SetupError>,
}

/// A provider whose secrets have not been read yet.
pub(crate) struct SelectedProvider {
    pub(crate) config: ProviderConfig,
    pub(crate) profile: Profile,
    /// Whether `--provider` names it, so that its endpoints are added to the policy.
    pub(crate) is_requested: bool,
}

impl ProviderSelection {
    /// Selects the providers for the first load, where a `credential_binding` without its provider
    /// is an error.
    pub(crate) fn at_startup(
        inputs: &CredentialInputs<'_>,
        policy: &mut Policy,
        check_file: FileCheck<'_>,
    ) -> Result<Self, SetupError> {
        let mut selection =
            Self::new(inputs, policy, BTreeMap::new(), BTreeSet::new(), check_file)?;
        if selection.unattached_bindings.is_empty() {
            Ok(selection)
        } else {
            Err(selection.unattached_bindings.swap_remove(0))
        }
    }

    /// Selects the providers, and adds the endpoints of those that `--provider` names to `policy`.
    ///
    /// `file_profiles` and `matched_args` come from an earlier selection. A profile in the former
    /// is not read again.
    pub(crate) fn new(
        inputs: &CredentialInputs<'_>,
        policy: &mut Policy,
        file_profiles: BTreeMap<PathBuf, Profile>,
        matched_args: BTreeSet<String>,
        check_file: FileCheck<'_>,
    ) -> Result<Self, SetupError> {
        let mut selection = Self {
            file_profiles,
            matched_args,
            ..Self::default()
        };
        for config in inputs.providers {
            let profile = selection
                .load_profile(
                    &config.profile,
                    inputs.directory,
                    policy.settings(),
                    check_file,
                )
                .map_err(|error| error.for_provider(&config.name))?;
            selection.providers.push(SelectedProvider {
                config: config.clone(),
                profile,
                is_requested: false,
            });
        }
        for arg in inputs.provider_args {
            selection.apply_provider_arg(arg, policy.settings(), check_file)?;
        }

        for SelectedProvider {
            config,
            profile,
            is_requested,
        } in &mut selection.providers
        {
            let with_name = |error: SetupError| error.for_provider(&config.name);
            if let Some(warning) = base_url::apply(profile, config, inputs).map_err(with_name)? {
                selection
                    .warnings
                    .push(format_warning(&config.name, &warning));
            }
            if *is_requested {
                policy
                    .add_provider(&config.name, profile)
                    .map_err(SetupError::InvalidProfile)
                    .map_err(with_name)?;
            }
        }

        selection.apply_policy_bindings(policy)?;
        Ok(selection)
    }

    /// Handles one value of `--provider`. It is matched against the providers' names, and then
    /// against their profiles. If nothing matches, it names a profile, for which a provider is
    /// added.
    fn apply_provider_arg(
        &mut self,
        arg: &str,
        settings: &Settings,
        check_file: FileCheck<'_>,
    ) -> Result<(), SetupError> {
        let mut matched = self
            .providers
            .iter()
            .position(|provider| provider.config.name == arg);
        if matched.is_none() {
            let has_profile = |provider: &SelectedProvider| {
                provider.config.profile == arg || provider.profile.id == arg
            };
            if self
                .providers
                .iter()
                .filter(|provider| has_profile(provider))
                .count()
                > 1
            {
                return Err(SetupError::AmbiguousProfile.for_provider(arg));
            }
            matched = self.providers.iter().position(has_profile);
        }

        match matched {
            Some(index) => {
                self.providers[index].is_requested = true;
                self.matched_args.insert(arg.into());
            }
            // The operator has removed the table that this used to match, which revokes the
            // provider.
            None if self.matched_args.contains(arg) => {}
            None => {
                // A path on the command line is relative to the working directory, and not to the
                // operator file.
                let working_directory = Path::new("");
                let profile = self.load_profile(arg, working_directory, settings, check_file)?;
                let config = ProviderConfig {
                    name: profile.id.clone(),
                    profile: arg.into(),
                    ..Default::default()
                };
                self.providers.push(SelectedProvider {
                    config,
                    profile,
                    is_requested: true,
                });
            }
        }
        Ok(())
    }

    /// Returns the profile called `name`. Each file is read only once.
    fn load_profile(
        &mut self,
        name: &str,
        directory: &Path,
        settings: &Settings,
        check_file: FileCheck<'_>,
    ) -> Result<Profile, SetupError> {
        let Some(path) = profiles::file_path(name, directory) else {
            return profiles::built_in(name, settings);
        };
        if let Some(profile) = self.file_profiles.get(&path) {
            return Ok(profile.clone());
        }
        let profile = profiles::read_file(&path, settings, check_file)?;
        self.warnings
            .extend(profile.warnings.iter().map(ToString::to_string));
        self.file_profiles.insert(path, profile.clone());
        Ok(profile)
    }

    /// Adds each `credential_binding` of the policy to its provider's profile, and checks that
    /// request rules apply wherever a secret may be sent.
    fn apply_policy_bindings(&mut self, policy: &Policy) -> Result<(), SetupError> {
        let policy_bindings = policy.credential_bindings();
        for weir_policy::CredentialBinding {
            provider: name,
            source,
            ..
        } in &policy_bindings
        {
            let line = source.line.unwrap_or_default();
            match self
                .providers
                .iter()
                .find(|provider| provider.config.name == *name)
            {
                // The policy may bind only a provider whose profile has no endpoints of its own.
                Some(provider) if provider.profile.bindings.is_empty() => {}
                Some(_) => return Err(SetupError::AlreadyBound { line }.for_provider(name)),
                None => self
                    .unattached_bindings
                    .push(SetupError::NotAttached { line }.for_provider(name)),
            }
        }

        for SelectedProvider {
            config, profile, ..
        } in &mut self.providers
        {
            let for_this_provider = policy_bindings
                .iter()
                .filter(|bound| bound.provider == config.name);
            profile
                .bindings
                .extend(for_this_provider.map(|bound| bound.binding.clone()));
            if !profile.credentials.is_empty()
                && let Some(endpoint) =
                    policy.find_endpoint_unsafe_for_credentials(&profile.bindings)
            {
                let entry = endpoint.entry.to_string();
                let line = endpoint.line.unwrap_or_default();
                return Err(
                    SetupError::UninspectedEndpoint { entry, line }.for_provider(&config.name)
                );
            }
        }
        Ok(())
    }
}
