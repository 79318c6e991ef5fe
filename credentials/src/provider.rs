//! A provider: a profile, and where each of its secrets comes from.

mod base_url;
pub(crate) mod profiles;
pub(crate) mod selection;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use weir_policy::{AuthStyle, Binding, CredentialSpec, Profile, RefreshSpec, TokenGrant};
use weir_secrets::SecretSource;

use crate::error::SetupError;
use crate::secret::Secret;
use crate::source::SourceReader;
use crate::token::{Material, Order};

const MATERIAL: [&str; 3] = ["client_id", "client_secret", "refresh_token"];

/// One `[[provider]]` of the operator file.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProviderConfig {
    pub(crate) name: String,
    pub(crate) profile: String,
    /// By a credential's name, or by one of its variables.
    #[serde(default)]
    pub(crate) credentials: BTreeMap<String, SecretSource>,
    /// What a refresh strategy needs.
    #[serde(default)]
    pub(crate) material: BTreeMap<String, SecretSource>,
    /// Stands for `material.client_id`, which is no secret.
    pub(crate) client_id: Option<String>,
    pub(crate) workload_api: Option<String>,
}

pub(crate) struct Provider {
    pub(crate) name: String,
    pub(crate) bindings: Vec<Binding>,
    pub(crate) credentials: Vec<Credential>,
    pub(crate) grants: Vec<Granted>,
    pub(crate) environment: Vec<(String, String)>,
}

/// A secret that has placeholders.
pub(crate) struct Credential {
    /// Never empty.
    pub(crate) variables: Vec<String>,
    pub(crate) style: AuthStyle,
    pub(crate) value: Value,
}

pub(crate) enum Value {
    Fixed(Secret),
    Fetched(Arc<Order>),
    /// Its source cannot be read just now, so every request that needs it is refused.
    Unreadable,
}

/// A token that is added to every request to some places.
pub(crate) struct Granted {
    pub(crate) name: String,
    pub(crate) style: AuthStyle,
    /// Of two that are equally specific, the later wins.
    pub(crate) orders: Vec<(Binding, Arc<Order>)>,
}

/// One provider while its secrets are read.
struct Reading<'a, 'b> {
    config: &'a ProviderConfig,
    sources: &'a mut SourceReader<'b>,
}

impl ProviderConfig {
    /// What `credential_binding` and `--provider` call it.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl Provider {
    /// Reads every secret. One that cannot be read is no error here: `sources` notes it.
    pub(crate) fn new(
        config: &ProviderConfig,
        profile: &Profile,
        sources: &mut SourceReader<'_>,
    ) -> Result<Self, SetupError> {
        check_names(config, profile)?;
        let mut reading = Reading { config, sources };
        let (mut credentials, mut grants) = (Vec::new(), Vec::new());
        for spec in &profile.credentials {
            if let Some(grant) = &spec.token_grant {
                grants.push(reading.granted(spec, grant)?);
            } else if !spec.variables.is_empty()
                && let Some(value) = reading.value(spec)?
            {
                credentials.push(Credential {
                    variables: spec.variables.clone(),
                    style: spec.auth_style.clone(),
                    value,
                });
            }
        }
        let sought = profile.credentials.iter().filter(|spec| spec.discoverable && !spec.variables.is_empty());
        let alternatives = sought.clone().flat_map(|spec| spec.variables.clone()).collect::<Vec<_>>().join(" or ");
        if let Some(first) = sought.min_by_key(|spec| lacked_strategy(spec).is_none())
            && credentials.is_empty()
            && grants.is_empty()
        {
            return Err(if first.refresh.is_some() { missing(first) } else { SetupError::Missing(alternatives) });
        }
        let (bindings, environment) = (profile.bindings.clone(), profile.environment.clone());
        Ok(Self { name: config.name.clone(), bindings, credentials, grants, environment })
    }

    /// The variables that it sets in the sandbox.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let names = self.credentials.iter().flat_map(|credential| &credential.variables);
        names.map(|name| (name.clone(), crate::placeholder::of(name))).chain(self.environment.iter().cloned())
    }

    pub(crate) fn credential(&self, variable: &str) -> Option<&Credential> {
        self.credentials.iter().find(|credential| credential.is_in(variable))
    }

    pub(crate) fn fixed(&self, variable: &str) -> Option<&Secret> {
        match &self.credential(variable)?.value {
            Value::Fixed(secret) => Some(secret),
            Value::Fetched(_) | Value::Unreadable => None,
        }
    }
}

impl Credential {
    pub(crate) fn is_in(&self, variable: &str) -> bool {
        self.variables.iter().any(|own| own == variable)
    }
}

impl Reading<'_, '_> {
    /// A source that the operator gives comes first, then material for a strategy, then the caller's environment.
    fn value(&mut self, spec: &CredentialSpec) -> Result<Option<Value>, SetupError> {
        let config = self.config;
        if let Some((_, source)) = config.credentials.iter().find(|(key, _)| is_called(spec, key)) {
            return Ok(Some(self.fixed(source)));
        }
        let has_material = !config.material.is_empty() || config.client_id.is_some();
        if let Some(refresh) = spec.refresh.as_ref().filter(|_| has_material && lacked_strategy(spec).is_none()) {
            return self.refreshed(refresh).map(Some);
        }
        // A provider that names its sources is not completed with whatever the caller happens to have set.
        let looks = spec.discoverable && (spec.required || (config.credentials.is_empty() && !has_material));
        let is_set = |name: &&String| (self.sources.setup.environment)(name).is_some_and(|value| !value.is_empty());
        match spec.variables.iter().find(is_set).filter(|_| looks) {
            Some(name) => Ok(Some(self.fixed(&SecretSource::Env(name.clone())))),
            // Long-lived AWS keys have none, and a profile for temporary ones serves them just as well.
            None if spec.required && spec.variables != [crate::sigv4::SESSION_TOKEN] => Err(missing(spec)),
            None => Ok(None),
        }
    }

    fn fixed(&mut self, source: &SecretSource) -> Value {
        self.sources.read(source).map_or(Value::Unreadable, Value::Fixed)
    }

    fn refreshed(&mut self, refresh: &RefreshSpec) -> Result<Value, SetupError> {
        let mut given = BTreeMap::new();
        given.extend(self.config.client_id.clone().map(|id| ("client_id", Secret::new(id))));
        let mut is_complete = true;
        for (name, source) in &self.config.material {
            let secret = self.sources.read(source);
            is_complete &= secret.is_some();
            given.extend(secret.map(|secret| (name.as_str(), secret)));
        }
        if !is_complete {
            return Ok(Value::Unreadable);
        }
        let rotates = refresh.strategy == "oauth2_refresh_token";
        let needs = |name: &str| SetupError::Material(name.into(), refresh.strategy);
        let listed = refresh.required_material.iter().map(String::as_str).filter(|name| MATERIAL.contains(name));
        let mut required = listed.chain([if rotates { "refresh_token" } else { "client_secret" }]);
        if let Some(name) = required.find(|name| !given.contains_key(name)) {
            return Err(needs(name));
        }
        let material = Material {
            client_id: given.remove("client_id").ok_or_else(|| needs("client_id"))?,
            client_secret: given.remove("client_secret"),
            refresh_token: given.remove("refresh_token").filter(|_| rotates),
        };
        Ok(Value::Fetched(Arc::new(Order::refreshed(refresh, material, self.sources.setup)?)))
    }

    fn granted(&mut self, spec: &CredentialSpec, grant: &TokenGrant) -> Result<Granted, SetupError> {
        let setup = self.sources.setup;
        let inherited = || (setup.environment)("SPIFFE_ENDPOINT_SOCKET")?.into_string().ok();
        let address = self.config.workload_api.clone().or_else(inherited);
        let path = address.as_deref().and_then(|address| address.strip_prefix("unix:"));
        let path = path.map(|path| path.strip_prefix("//").unwrap_or(path)).filter(|path| path.starts_with('/'));
        let socket = PathBuf::from(path.ok_or(SetupError::WorkloadApi)?);
        self.sources.used.secret_files.push(socket.clone());
        let order = |audience: &weir_policy::TokenAudience| {
            Ok((audience.binding.clone(), Arc::new(Order::granted(grant, audience, &socket, setup.limits)?)))
        };
        let orders = grant.audiences.iter().map(order).collect::<Result<_, SetupError>>()?;
        Ok(Granted { name: spec.name.clone(), style: spec.auth_style.clone(), orders })
    }
}

fn check_names(config: &ProviderConfig, profile: &Profile) -> Result<(), SetupError> {
    let mut unused: Vec<_> = profile.credentials.iter().filter(|spec| !spec.variables.is_empty()).collect();
    let known = unused.iter().map(|spec| spec.variables.join(" or ")).collect::<Vec<_>>().join(", ");
    for key in config.credentials.keys() {
        let place = unused.iter().position(|spec| is_called(spec, key));
        unused.remove(place.ok_or_else(|| SetupError::UnknownCredential(key.clone(), known.clone()))?);
    }
    let lacked = profile.credentials.iter().find(|spec| lacked_strategy(spec).is_some());
    match config.material.keys().find(|name| !MATERIAL.contains(&name.as_str())) {
        Some(name) => Err(lacked.map_or_else(|| SetupError::UnknownMaterial(name.clone()), missing)),
        None => Ok(()),
    }
}

fn is_called(spec: &CredentialSpec, key: &str) -> bool {
    spec.name == key || spec.variables.iter().any(|variable| variable == key)
}

fn lacked_strategy(spec: &CredentialSpec) -> Option<&'static str> {
    spec.refresh.as_ref().map(|refresh| refresh.strategy).filter(|strategy| !strategy.starts_with("oauth2_"))
}

fn missing(spec: &CredentialSpec) -> SetupError {
    let variables = spec.variables.join(" or ");
    match (lacked_strategy(spec), &spec.refresh) {
        (Some(strategy), _) => SetupError::Strategy(variables, strategy),
        (None, Some(refresh)) => SetupError::Material("client_id".into(), refresh.strategy),
        (None, None) => SetupError::Missing(variables),
    }
}
