//! Decides which secrets one request may use, and records the secrets that its response must be
//! searched for.
//!
//! A secret may be used only where one of its provider's bindings matches. A binding is a host, a
//! port and optionally a path.

use std::sync::{Arc, Mutex};

use weir_l7::{Authority, PathReadings, Target};
use weir_limits::lock;
use weir_policy::Binding;

use super::location::PlaceholderLocation;
use crate::credentials::Credentials;
use crate::error::CredentialError;
use crate::provider::{
    Credential, CredentialValue, GrantAudience, GrantCredential, Provider, aws_keys,
};
use crate::redact::pattern::RedactionPattern;
use crate::token::TokenCache;

/// One request's access to the credentials. Clones share the redaction patterns.
#[derive(Clone)]
pub(super) struct SecretAccess {
    pub(super) credentials: Arc<Credentials>,
    pub(super) destination: Authority,
    /// Every way in which a server might interpret the request's path. It is `None` if no binding
    /// depends on the path, or if the path is invalid.
    path: Option<PathReadings<'static>>,
    /// Whether the upstream connection has TLS or stays on a private network.
    is_protected: bool,
    /// The secrets that the upstream server might echo. The most recently injected comes first, so
    /// that its replacement is used where two patterns match the same text.
    patterns: Arc<Mutex<Vec<RedactionPattern>>>,
}

/// A credential whose OAuth token is added to the request without a placeholder, with the audience
/// that matches the request.
#[derive(Clone, Copy)]
pub(super) struct MatchedGrant<'a> {
    pub(super) grant: &'a GrantCredential,
    pub(super) audience: &'a GrantAudience,
}

impl SecretAccess {
    /// Starts with a redaction pattern for every secret that is bound to `destination`, since a
    /// server may return a secret that it was sent by an earlier request.
    pub(super) fn new(
        credentials: &Arc<Credentials>,
        tokens: &TokenCache,
        destination: &Authority,
        target: &Target,
        is_protected: bool,
    ) -> Self {
        let mut patterns = Vec::new();
        let mut needs_path = false;
        for provider in &credentials.providers {
            if provider.bindings_for(destination).next().is_some() {
                needs_path |= depends_on_path(provider, destination);
                add_known_secrets(provider, tokens, &mut patterns);
            }
        }
        Self {
            credentials: Arc::clone(credentials),
            destination: destination.clone(),
            path: if needs_path {
                path_readings(target)
            } else {
                None
            },
            is_protected,
            patterns: Arc::new(Mutex::new(patterns)),
        }
    }

    /// Returns whether bindings are matched against the request's path, and not only its host and
    /// port.
    pub(super) fn checks_path(&self) -> bool {
        self.path.is_some()
    }

    /// Returns the credential for `variable`, if this request may have it injected at `location`.
    pub(super) fn credential(
        &self,
        variable: &str,
        location: PlaceholderLocation<'_>,
    ) -> Result<&Credential, CredentialError> {
        for provider in &self.credentials.providers {
            let Some(credential) = provider.credential(variable) else {
                continue;
            };
            self.authorize(provider)?;
            if aws_keys::is_aws_key(credential) {
                return Err(CredentialError::SigningKeyOnly);
            }
            if !location.is_allowed_by(&credential.auth_style) {
                return Err(CredentialError::Misplaced);
            }
            return Ok(credential);
        }
        Err(CredentialError::UnknownPlaceholder)
    }

    /// Checks that this request may use the secrets of `provider`.
    pub(super) fn authorize(&self, provider: &Provider) -> Result<(), CredentialError> {
        if !self.matches_provider(provider) {
            return Err(CredentialError::NotBound);
        }
        self.require_protected()
    }

    /// Checks that nobody between weir and the upstream server could read a secret.
    pub(super) fn require_protected(&self) -> Result<(), CredentialError> {
        if self.is_protected {
            Ok(())
        } else {
            Err(CredentialError::Cleartext)
        }
    }

    /// Returns the token grants that apply to this request. Where several would set the same
    /// header, only the most specific is returned, or the last of those that are equally specific.
    pub(super) fn matching_grants(&self) -> Vec<MatchedGrant<'_>> {
        let providers = self
            .credentials
            .providers
            .iter()
            .filter(|provider| self.matches_provider(provider));
        let mut best: Vec<MatchedGrant<'_>> = Vec::new();
        for grant in providers.flat_map(|provider| &provider.grants) {
            for audience in grant
                .audiences
                .iter()
                .filter(|audience| self.matches(&audience.binding))
            {
                let candidate = MatchedGrant { grant, audience };
                let header = grant.header_name();
                match best
                    .iter_mut()
                    .find(|other| other.grant.header_name().eq_ignore_ascii_case(header))
                {
                    Some(other)
                        if other.audience.binding.specificity()
                            > audience.binding.specificity() => {}
                    Some(other) => *other = candidate,
                    None => best.push(candidate),
                }
            }
        }
        best.sort_by_cached_key(|matched| matched.grant.header_name().to_ascii_lowercase());
        best
    }

    /// Records a secret that has been injected, so that it is redacted from the response.
    ///
    /// A long WebSocket session may use many tokens for one placeholder. Only the latest and the
    /// one before are kept.
    pub(super) fn record_injected(&self, injected: RedactionPattern) {
        let mut patterns = lock(&self.patterns);
        let mut older_tokens = 0;
        patterns.retain(|pattern| {
            if pattern.secret == injected.secret {
                return false;
            }
            if pattern.replacement != injected.replacement {
                return true;
            }
            older_tokens += 1;
            older_tokens == 1
        });
        patterns.insert(0, injected);
    }

    /// Returns the secrets to redact from the response, as of now.
    pub(super) fn redaction_patterns(&self) -> Vec<RedactionPattern> {
        lock(&self.patterns).clone()
    }

    fn matches_provider(&self, provider: &Provider) -> bool {
        provider
            .bindings
            .iter()
            .any(|binding| self.matches(binding))
    }

    fn matches(&self, binding: &Binding) -> bool {
        binding.matches_authority(&self.destination)
            && (!binding.has_path()
                || self
                    .path
                    .as_ref()
                    .is_some_and(|path| binding.covers_path(path)))
    }
}

/// Returns whether the path of a request to `destination` affects which of the provider's secrets
/// it may use.
fn depends_on_path(provider: &Provider, destination: &Authority) -> bool {
    let mut audiences = provider.grants.iter().flat_map(|grant| &grant.audiences);
    provider.bindings_for(destination).all(Binding::has_path)
        || audiences.any(|audience| {
            audience.binding.has_path() && audience.binding.matches_authority(destination)
        })
}

/// Returns the paths that a server may take `target` for. An invalid path has none, so no binding
/// with a path matches it.
fn path_readings(target: &Target) -> Option<PathReadings<'static>> {
    let resolved = target.without_dot_segments().ok()?;
    let readings = resolved.as_ref().unwrap_or(target).readings().ok()?;
    Some(readings.into_owned())
}

/// Adds a pattern for each of the provider's static secrets, and for the latest of each of its
/// tokens.
fn add_known_secrets(
    provider: &Provider,
    tokens: &TokenCache,
    patterns: &mut Vec<RedactionPattern>,
) {
    for credential in &provider.credentials {
        let secret = match &credential.value {
            CredentialValue::Static(secret) => Some(secret.clone()),
            CredentialValue::Token(request) => tokens.latest(request),
            CredentialValue::Unreadable => None,
        };
        if let Some(secret) = secret {
            patterns.push(RedactionPattern::for_variable(
                secret,
                &credential.variables[0],
            ));
        }
    }
    for grant in &provider.grants {
        for audience in &grant.audiences {
            if let Some(token) = tokens.latest(&audience.token_request) {
                patterns.push(RedactionPattern::for_variable(
                    token,
                    &grant.variable_name(),
                ));
            }
        }
    }
}
