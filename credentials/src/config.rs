//! The inputs that credentials are loaded from: the operator file's tables, the command line and
//! the environment.
//!
//! The operator file is the TOML configuration of whoever runs weir. A profile describes a
//! service's endpoints and credentials, and a provider is a profile together with the sources of
//! its secrets.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::Path;

use schemars::JsonSchema;
use serde::Deserialize;
use weir_limits::Limits;
use weir_secrets::SecretSource;

/// A callback that decides whether a file may be used, before it is read or run. An error says why
/// it may not.
pub type FileCheck<'a> = &'a dyn Fn(&Path) -> io::Result<()>;

/// Everything that [`Credentials`](crate::Credentials) are loaded from, apart from the policy.
pub struct CredentialInputs<'a> {
    /// The operator file's `[[provider]]` tables. A table opens no endpoint by itself.
    pub providers: &'a [ProviderConfig],
    /// The values of `--provider`, whose endpoints are added to the policy. Each is the name or the
    /// profile of one of `providers`, or else the name of a profile.
    pub provider_args: &'a [String],
    /// The operator file's `[inference]` table.
    pub inference: &'a InferenceConfig,
    /// The directory that paths in the operator file are relative to.
    pub directory: &'a Path,
    /// The directory under which rotated refresh tokens are saved.
    pub state_dir: Option<&'a Path>,
    /// Looks up a variable in the environment that weir was started with.
    pub environment: &'a (dyn Fn(&str) -> Option<OsString> + Sync),
    /// The limits that apply while secrets are read.
    pub limits: &'a Limits,
}

/// One `[[provider]]` of the operator file.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProviderConfig {
    pub(crate) name: String,
    pub(crate) profile: String,
    /// The source of each secret, keyed by the credential's name or by one of its variables.
    #[serde(default)]
    pub(crate) credentials: BTreeMap<String, SecretSource>,
    /// The sources of the secrets that a refresh strategy needs.
    #[serde(default)]
    pub(crate) material: BTreeMap<String, SecretSource>,
    /// The OAuth client id, which is not secret. It is an alternative to `material.client_id`.
    pub(crate) client_id: Option<String>,
    pub(crate) workload_api: Option<String>,
}

impl ProviderConfig {
    /// Returns the name by which `credential_binding` and `--provider` refer to this provider.
    pub fn name(&self) -> &str {
        &self.name
    }
}

/// The `[inference]` table of the operator file.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct InferenceConfig {
    pub(crate) route: Vec<RouteConfig>,
}

impl InferenceConfig {
    /// Returns whether the table has no routes.
    pub fn is_empty(&self) -> bool {
        self.route.is_empty()
    }
}

/// One `[[inference.route]]` of the operator file: a model server, and the protocols that it
/// serves.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RouteConfig {
    pub(crate) name: String,
    pub(crate) endpoint: String,
    pub(crate) model: String,
    pub(crate) protocols: Vec<String>,
    pub(crate) provider_type: Option<String>,
    pub(crate) api_key: Option<SecretSource>,
}
