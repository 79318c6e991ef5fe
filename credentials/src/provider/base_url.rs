//! Redirects a profile (the description of a service's endpoints and credentials) to the base URL
//! in the user's environment, such as `OPENAI_BASE_URL`. The API key from the same environment may
//! then be sent to that server.

use std::ffi::OsStr;

use weir_l7::Url;
use weir_limits::Limits;
use weir_policy::Profile;
use weir_secrets::SecretSource;

use crate::config::{CredentialInputs, ProviderConfig};
use crate::error::SetupError;

/// Redirects `profile` to the first of its base URL variables that is set. Returns a warning if
/// that variable is ignored.
pub(super) fn apply(
    profile: &mut Profile,
    config: &ProviderConfig,
    inputs: &CredentialInputs<'_>,
) -> Result<Option<String>, SetupError> {
    let first_set = profile.base_url_variables.iter().find_map(|name| {
        let value = (inputs.environment)(name)?;
        if value.is_empty() {
            None
        } else {
            Some((name.clone(), value))
        }
    });
    let Some((variable, value)) = first_set else {
        return Ok(None);
    };
    if !secrets_come_from_environment(config, profile) {
        return Ok(Some(format!(
            "{variable} is ignored, since the operator file gives the secret another source"
        )));
    }

    let Some((text, url)) = parse_http_url(&value, inputs.limits) else {
        return Err(SetupError::InvalidBaseUrl { variable });
    };
    let host = &url.authority.host;
    if host.as_str() == "localhost" || host.ip().is_some_and(|address| address.is_loopback()) {
        return Err(SetupError::LoopbackBaseUrl { variable });
    }
    // This fails for a URL that cannot become an endpoint, such as one with a wildcard in its path.
    if profile.apply_base_url(&url).is_none() {
        return Err(SetupError::InvalidBaseUrl { variable });
    }
    profile.environment.push((variable, text.into()));
    Ok(None)
}

/// Returns the trimmed text of `value`, and the URL that it parses to.
fn parse_http_url<'a>(value: &'a OsStr, limits: &Limits) -> Option<(&'a str, Url)> {
    let text = value.to_str()?.trim();
    // The URL parser also accepts ws:// and wss://, which the prefix rules out.
    if !text.starts_with("http") {
        return None;
    }
    Some((text, Url::parse(text.as_bytes(), limits).ok()?))
}

/// Returns whether all of the provider's secrets come from the profile's own variables.
///
/// Only then does the environment's base URL apply. A variable that a project sets must not be able
/// to redirect a key that the operator keeps elsewhere.
fn secrets_come_from_environment(config: &ProviderConfig, profile: &Profile) -> bool {
    let is_profile_variable = |source: &SecretSource| match source {
        SecretSource::Env(name) => profile
            .credentials
            .iter()
            .any(|credential| credential.variables.contains(name)),
        SecretSource::File(_) | SecretSource::Command(_) => false,
    };
    config.material.is_empty() && config.credentials.values().all(is_profile_variable)
}
