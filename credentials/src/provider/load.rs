//! Loads one provider: finds the source of each credential in its profile, and reads the secret
//! from it.
//!
//! A profile describes a service's endpoints and credentials. A provider is a profile together with
//! its `[[provider]]` table, which says where the secrets come from. The table's `material` has the
//! secrets that OAuth tokens are requested with.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use weir_policy::{CredentialSpec, Profile, RefreshSpec, TokenGrant};
use weir_secrets::SecretSource;

use crate::config::ProviderConfig;
use crate::error::SetupError;
use crate::provider::{
    Credential, CredentialValue, GrantAudience, GrantCredential, Provider, aws_keys,
};
use crate::secret::Secret;
use crate::source::SourceReader;
use crate::token::request::{OAuthMaterial, TokenRequest};

/// The keys of a provider's `material` table that the supported refresh strategies use.
const MATERIAL_KEYS: [&str; 3] = ["client_id", "client_secret", "refresh_token"];

/// Reads every secret of one provider. A secret that cannot be read is not an error here: `sources`
/// records it.
pub(crate) fn load_provider(
    config: &ProviderConfig,
    profile: &Profile,
    sources: &mut SourceReader<'_>,
) -> Result<Provider, SetupError> {
    validate_config_keys(config, profile)?;

    let mut loader = CredentialLoader { config, sources };
    let mut credentials = Vec::new();
    let mut grants = Vec::new();
    for spec in &profile.credentials {
        if let Some(grant) = &spec.token_grant {
            grants.push(loader.load_grant(spec, grant)?);
        } else if !spec.variables.is_empty()
            && let Some(value) = loader.load_value(spec)?
        {
            let variables = spec.variables.clone();
            credentials.push(Credential {
                variables,
                auth_style: spec.auth_style.clone(),
                value,
            });
        }
    }

    if credentials.is_empty()
        && grants.is_empty()
        && let Some(error) = no_credential_error(profile)
    {
        return Err(error);
    }
    Ok(Provider {
        name: config.name.clone(),
        bindings: profile.bindings.clone(),
        credentials,
        grants,
        environment: profile.environment.clone(),
    })
}

/// Loads the credentials of one provider.
struct CredentialLoader<'a, 'b> {
    config: &'a ProviderConfig,
    sources: &'a mut SourceReader<'b>,
}

impl CredentialLoader<'_, '_> {
    /// Finds a credential's value, or returns `None` if it is optional and absent.
    ///
    /// A source in the operator file comes first, then material for a refresh strategy, and then
    /// the environment.
    fn load_value(&mut self, spec: &CredentialSpec) -> Result<Option<CredentialValue>, SetupError> {
        let config = self.config;
        if let Some((_, source)) = config
            .credentials
            .iter()
            .find(|(key, _)| is_named_by(spec, key))
        {
            return Ok(Some(self.read_static(source)));
        }

        let has_material = !config.material.is_empty() || config.client_id.is_some();
        if let Some(refresh) = &spec.refresh
            && has_material
            && unsupported_strategy(spec).is_none()
        {
            return self.load_refresh(refresh).map(Some);
        }

        // A provider that lists its sources does not pick up optional secrets that the user happens
        // to have set.
        let lists_sources = has_material || !config.credentials.is_empty();
        if spec.discoverable && (spec.required || !lists_sources) {
            let environment = self.sources.inputs.environment;
            let is_set = |name: &&String| environment(name).is_some_and(|value| !value.is_empty());
            if let Some(name) = spec.variables.iter().find(is_set) {
                return Ok(Some(self.read_static(&SecretSource::Env(name.clone()))));
            }
        }

        // Long-lived AWS keys have no session token, and a profile for temporary keys serves them
        // just as well.
        if spec.required && spec.variables != [aws_keys::SESSION_TOKEN] {
            return Err(missing_secret_error(spec));
        }
        Ok(None)
    }

    fn read_static(&mut self, source: &SecretSource) -> CredentialValue {
        match self.sources.read(source) {
            Some(secret) => CredentialValue::Static(secret),
            None => CredentialValue::Unreadable,
        }
    }

    /// Builds the token request of a credential that has an OAuth refresh strategy.
    fn load_refresh(&mut self, refresh: &RefreshSpec) -> Result<CredentialValue, SetupError> {
        let mut secrets = BTreeMap::new();
        if let Some(client_id) = &self.config.client_id {
            secrets.insert("client_id", Secret::new(client_id.clone()));
        }
        // Every source is read even after one has failed, so that all of their files and failures
        // are recorded.
        let mut is_complete = true;
        for (name, source) in &self.config.material {
            if let Some(secret) = self.sources.read(source) {
                secrets.insert(name.as_str(), secret);
            } else {
                is_complete = false;
            }
        }
        if !is_complete {
            return Ok(CredentialValue::Unreadable);
        }

        let uses_refresh_token = refresh.strategy == "oauth2_refresh_token";
        let missing = |name: &str| SetupError::MissingMaterial {
            strategy: refresh.strategy,
            name: name.into(),
        };
        let required_by_profile = refresh
            .required_material
            .iter()
            .map(String::as_str)
            .filter(|name| MATERIAL_KEYS.contains(name));
        let required_by_strategy = if uses_refresh_token {
            "refresh_token"
        } else {
            "client_secret"
        };
        for name in required_by_profile.chain([required_by_strategy]) {
            if !secrets.contains_key(name) {
                return Err(missing(name));
            }
        }

        let material = OAuthMaterial {
            client_id: secrets
                .remove("client_id")
                .ok_or_else(|| missing("client_id"))?,
            client_secret: secrets.remove("client_secret"),
            refresh_token: if uses_refresh_token {
                secrets.remove("refresh_token")
            } else {
                None
            },
        };
        let request = TokenRequest::for_refresh(refresh, material, self.sources.inputs)?;
        Ok(CredentialValue::Token(Arc::new(request)))
    }

    /// Builds the token requests of a credential that has a `token_grant`, one for each audience.
    fn load_grant(
        &mut self,
        spec: &CredentialSpec,
        grant: &TokenGrant,
    ) -> Result<GrantCredential, SetupError> {
        let socket = self
            .workload_api_socket()
            .ok_or(SetupError::MissingWorkloadApi)?;
        self.sources.used.secret_files.push(socket.clone());

        let mut audiences = Vec::new();
        for audience in &grant.audiences {
            let request =
                TokenRequest::for_grant(grant, audience, &socket, self.sources.inputs.limits)?;
            audiences.push(GrantAudience {
                binding: audience.binding.clone(),
                token_request: Arc::new(request),
            });
        }
        Ok(GrantCredential {
            name: spec.name.clone(),
            auth_style: spec.auth_style.clone(),
            audiences,
        })
    }

    /// Returns the path of the SPIFFE Workload API's socket, from an address such as
    /// `unix:///run/spire.sock`.
    fn workload_api_socket(&self) -> Option<PathBuf> {
        let address = match &self.config.workload_api {
            Some(address) => address.clone(),
            None => (self.sources.inputs.environment)("SPIFFE_ENDPOINT_SOCKET")?
                .into_string()
                .ok()?,
        };
        let path = address
            .strip_prefix("unix://")
            .or_else(|| address.strip_prefix("unix:"))?;
        if path.starts_with('/') {
            Some(path.into())
        } else {
            None
        }
    }
}

/// Checks that each key of `credentials` names a different credential, and that each key of
/// `material` is used.
fn validate_config_keys(config: &ProviderConfig, profile: &Profile) -> Result<(), SetupError> {
    let mut unmatched: Vec<_> = profile
        .credentials
        .iter()
        .filter(|spec| !spec.variables.is_empty())
        .collect();
    let known = unmatched
        .iter()
        .map(|spec| spec.variables.join(" or "))
        .collect::<Vec<_>>()
        .join(", ");
    for key in config.credentials.keys() {
        let Some(index) = unmatched.iter().position(|spec| is_named_by(spec, key)) else {
            return Err(SetupError::UnknownCredential {
                name: key.clone(),
                known,
            });
        };
        unmatched.remove(index);
    }

    let Some(unknown) = config
        .material
        .keys()
        .find(|name| !MATERIAL_KEYS.contains(&name.as_str()))
    else {
        return Ok(());
    };
    // If the profile has a strategy that weir lacks, the material was probably written for that.
    match profile
        .credentials
        .iter()
        .find(|spec| unsupported_strategy(spec).is_some())
    {
        Some(spec) => Err(missing_secret_error(spec)),
        None => Err(SetupError::UnknownMaterial(unknown.clone())),
    }
}

/// Returns whether `key` is the credential's name or one of its variables.
fn is_named_by(spec: &CredentialSpec, key: &str) -> bool {
    spec.name == key || spec.variables.iter().any(|variable| variable == key)
}

/// Returns the credential's refresh strategy, if it has one that weir does not implement.
fn unsupported_strategy(spec: &CredentialSpec) -> Option<&'static str> {
    let strategy = spec.refresh.as_ref()?.strategy;
    if strategy.starts_with("oauth2_") {
        None
    } else {
        Some(strategy)
    }
}

/// Returns the error for a provider that has no credential at all, or `None` if its profile expects
/// none.
fn no_credential_error(profile: &Profile) -> Option<SetupError> {
    let expected: Vec<_> = profile
        .credentials
        .iter()
        .filter(|spec| spec.discoverable && !spec.variables.is_empty())
        .collect();
    // A credential with an unsupported strategy is the likeliest cause, so it is reported in
    // preference to the first.
    let reported = expected
        .iter()
        .find(|spec| unsupported_strategy(spec).is_some())
        .or(expected.first())?;
    if reported.refresh.is_some() {
        return Some(missing_secret_error(reported));
    }
    let variables: Vec<_> = expected
        .iter()
        .map(|spec| spec.variables.join(" or "))
        .collect();
    Some(SetupError::MissingSecret {
        variables: variables.join(" or "),
    })
}

/// Returns the error that tells the operator how to supply one credential.
fn missing_secret_error(spec: &CredentialSpec) -> SetupError {
    let variables = spec.variables.join(" or ");
    match (unsupported_strategy(spec), &spec.refresh) {
        (Some(strategy), _) => SetupError::UnsupportedStrategy {
            strategy,
            variables,
        },
        (None, Some(refresh)) => SetupError::MissingMaterial {
            strategy: refresh.strategy,
            name: "client_id".into(),
        },
        (None, None) => SetupError::MissingSecret { variables },
    }
}
