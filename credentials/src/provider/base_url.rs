//! Binding a key to the base URL that the user's environment gives with it.

use weir_l7::Url;
use weir_policy::Profile;
use weir_secrets::SecretSource;

use crate::credentials::CredentialInputs;
use crate::error::SetupError;
use crate::provider::ProviderConfig;

/// Moves `profile` to the base URL in the caller's environment, if it has such a variable and that is set. Gives a
/// warning if the variable is ignored.
pub(crate) fn apply(
    profile: &mut Profile,
    config: &ProviderConfig,
    setup: &CredentialInputs<'_>,
) -> Result<Option<String>, SetupError> {
    let lookup = |name: &String| Some((name.clone(), (setup.environment)(name).filter(|value| !value.is_empty())?));
    let Some((variable, value)) = profile.base_url_variables.iter().find_map(lookup) else { return Ok(None) };
    if !is_from_environment(config, profile) {
        return Ok(Some(format!("{variable} is ignored, since the operator file gives the secret another source")));
    }

    let invalid = || SetupError::BaseUrl(variable.clone());
    let text = value.to_str().map(str::trim).filter(|text| text.starts_with("http")).ok_or_else(invalid)?;
    let url = Url::parse(text.as_bytes(), setup.limits).map_err(|_| invalid())?;
    let host = &url.authority.host;
    if host.as_str() == "localhost" || host.ip().is_some_and(|address| address.is_loopback()) {
        return Err(SetupError::LoopbackBaseUrl(variable));
    }
    profile.apply_base_url(&url).ok_or_else(invalid)?;
    profile.environment.push((variable, text.into()));
    Ok(None)
}

/// Whether the provider's secrets are those in the profile's own variables. Only those come with the environment's
/// base URL: a variable that a project sets must not redirect a key that the operator keeps elsewhere.
fn is_from_environment(config: &ProviderConfig, profile: &Profile) -> bool {
    let is_own = |source: &SecretSource| match source {
        SecretSource::Env(name) => profile.credentials.iter().any(|credential| credential.variables.contains(name)),
        SecretSource::File(_) | SecretSource::Command(_) => false,
    };
    config.material.is_empty() && config.credentials.values().all(is_own)
}
