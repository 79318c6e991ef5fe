//! This module tells the credential injector what a policy says about secrets: where they are
//! bound, how they are injected, and where no rule would limit their use.
//!
//! The sandbox has only placeholders, which the proxy replaces with secrets in outgoing requests. A
//! secret belongs to a *provider*, whose *profile* describes one service and adds that service's
//! endpoints to the policy.

use weir_l7::Target;

use super::grant::{ConnectionMode, Grant};
use crate::matcher::endpoint::{Endpoint, SigningMode};
use crate::matcher::source::RuleSource;
use crate::model::binding::Binding;
use crate::model::policy::Policy;

/// The credential settings of the endpoint that handles a request.
#[derive(Clone, Copy, Debug, Default)]
pub struct CredentialRules<'a> {
    /// Says whether placeholders in the body are replaced, under `request_body_credential_rewrite`.
    pub rewrite_body: bool,
    /// Says whether placeholders in WebSocket text are replaced, under
    /// `websocket_credential_rewrite`.
    pub rewrite_messages: bool,
    /// Says whether a secret may be sent where no rule applies, under
    /// `allow_uninspected_credentials`.
    pub allow_uninspected: bool,
    /// Says how the request is signed, under `credential_signing`.
    pub signing: Option<SigningRules<'a>>,
}

/// The settings for signing a request with AWS SigV4.
#[derive(Clone, Copy, Debug)]
pub struct SigningRules<'a> {
    /// Says whether the signature covers the body.
    pub mode: SigningMode,
    /// Names the AWS service, from `signing_service`.
    pub service: &'a str,
    /// Names the AWS region, from `signing_region`.
    pub region: Option<&'a str>,
}

/// An endpoint's `credential_binding`, which lets a provider's secrets be sent to that endpoint.
#[derive(Clone, Debug)]
pub struct CredentialBinding {
    /// Names the provider.
    pub provider: String,
    /// Gives the hosts, ports and paths of the endpoint.
    pub binding: Binding,
    /// Says where the endpoint is written.
    pub source: RuleSource,
}

impl<'a> CredentialRules<'a> {
    fn for_endpoint(endpoint: &'a Endpoint) -> Self {
        let settings = &endpoint.handling.credentials;
        Self {
            rewrite_body: settings.body_rewrite,
            rewrite_messages: settings.websocket_rewrite,
            allow_uninspected: endpoint.body_settings.allow_uninspected_credentials,
            signing: settings.signing.map(|mode| SigningRules {
                mode,
                service: settings.signing_service.as_deref().unwrap_or_default(),
                region: settings.signing_region.as_deref(),
            }),
        }
    }

    /// Adds the settings of `fallback` to those that `self` leaves off.
    fn or(self, fallback: Self) -> Self {
        Self {
            rewrite_body: self.rewrite_body || fallback.rewrite_body,
            rewrite_messages: self.rewrite_messages || fallback.rewrite_messages,
            allow_uninspected: self.allow_uninspected || fallback.allow_uninspected,
            signing: self.signing.or(fallback.signing),
        }
    }
}

impl Grant {
    /// Returns the credential settings for an allowed request to `target`.
    pub fn credential_rules(&self, target: &Target) -> CredentialRules<'_> {
        if !self
            .groups
            .iter()
            .any(|group| group.has_credential_settings)
        {
            return CredentialRules::default();
        }

        let canonical = target.canonical();
        let path = canonical
            .as_ref()
            .map_or_else(|_| target.path(), |canonical| canonical.as_str());
        let handler = match self.select(path) {
            Some(inspected) => Some(inspected.as_ref()),
            None => self
                .endpoints()
                .find(|endpoint| !endpoint.is_inspected() && endpoint.selects(path)),
        };
        let Some(handler) = handler else {
            return CredentialRules::default();
        };
        let rules = CredentialRules::for_endpoint(handler);

        // An endpoint that adds rules to a profile's need not repeat how the profile's secrets are
        // used.
        if !handler.is_from_profile()
            && let Some(profile) = self
                .select_from_profiles(path)
                .min_by_key(|endpoint| endpoint.precedence())
        {
            return rules.or(CredentialRules::for_endpoint(profile));
        }
        rules
    }

    /// Returns whether the policy's endpoints allow the connection without rules, and none of them
    /// has `allow_uninspected_credentials`.
    pub fn is_unsafe_for_credentials(&self) -> bool {
        self.mode != ConnectionMode::Inspect
            && self.cli_allow.is_none()
            && self.endpoints().all(Endpoint::is_unsafe_for_credentials)
    }
}

impl Policy {
    /// Returns every `credential_binding` in the policy.
    pub fn credential_bindings(&self) -> Vec<CredentialBinding> {
        let mut bindings = Vec::new();
        for endpoint in self.index.endpoints() {
            if let Some(provider) = endpoint.handling.credentials.provider.as_deref() {
                bindings.push(CredentialBinding {
                    provider: provider.to_owned(),
                    binding: Binding::for_endpoint(&endpoint),
                    source: endpoint.source.clone(),
                });
            }
        }
        bindings
    }

    /// Finds an endpoint that shares a host and a port with `bindings`, has no rules, and lacks
    /// `allow_uninspected_credentials`.
    ///
    /// Two kinds of endpoint are left for [`Grant::is_unsafe_for_credentials`] to check on each
    /// connection: one without a host, since it would overlap everything, and one that gets its
    /// rules from a profile's endpoint for the same host.
    pub fn find_endpoint_unsafe_for_credentials(&self, bindings: &[Binding]) -> Option<RuleSource> {
        let endpoints = self.index.endpoints();
        let profile_hosts: Vec<_> = endpoints
            .iter()
            .filter(|endpoint| endpoint.is_from_profile() && endpoint.is_inspected())
            .map(|endpoint| endpoint.host.as_str())
            .collect();

        let unsafe_endpoints = endpoints.iter().filter(|endpoint| {
            let has_profile_rules =
                || !endpoint.is_tunnel() && profile_hosts.contains(&endpoint.host.as_str());
            endpoint.is_unsafe_for_credentials()
                && !endpoint.host.is_any()
                && bindings
                    .iter()
                    .any(|binding| binding.may_overlap(&endpoint.host, &endpoint.ports))
                && !has_profile_rules()
        });
        unsafe_endpoints
            .map(|endpoint| &endpoint.source)
            .min()
            .cloned()
    }
}
