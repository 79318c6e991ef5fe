//! What a policy says about credentials.

use weir_l7::Target;

use crate::eval::decision::RuleSource;
use crate::eval::grant::{ConnectionMode, Grant};
use crate::matcher::endpoint::{Endpoint, SigningMode};
use crate::matcher::endpoint_group::precedence;
use crate::model::policy::Policy;
use crate::model::profile::Binding;

/// The credential settings of the endpoint that handles a request.
#[derive(Clone, Copy, Debug, Default)]
pub struct CredentialRules<'a> {
    /// `request_body_credential_rewrite`.
    pub rewrite_body: bool,
    /// `websocket_credential_rewrite`.
    pub rewrite_messages: bool,
    /// `allow_uninspected_credentials`.
    pub allow_uninspected: bool,
    /// `credential_signing`.
    pub signing: Option<SigningRules<'a>>,
}

/// How requests are signed.
#[derive(Clone, Copy, Debug)]
pub struct SigningRules<'a> {
    /// What is done with the body.
    pub mode: SigningMode,
    /// `signing_service`.
    pub service: &'a str,
    /// `signing_region`.
    pub region: Option<&'a str>,
}

impl<'a> CredentialRules<'a> {
    fn of(endpoint: &'a Endpoint) -> Self {
        let settings = &endpoint.handling.credentials;
        Self {
            rewrite_body: settings.body_rewrite,
            rewrite_messages: settings.websocket_rewrite,
            allow_uninspected: endpoint.bodies.allow_uninspected_credentials,
            signing: settings.signing.map(|mode| SigningRules {
                mode,
                service: settings.signing_service.as_deref().unwrap_or_default(),
                region: settings.signing_region.as_deref(),
            }),
        }
    }
}

impl Grant {
    /// Permission for a name that the supervisor serves itself, where no rule of the policy applies.
    pub fn local(name: &str) -> Self {
        let source = RuleSource::named(name);
        Self {
            source: source.clone(),
            transport: ConnectionMode::Inspect,
            allowed_ips: [].into(),
            named_exactly: true,
            groups: [].into(),
            cli_allow: Some(source),
            other_binaries: [].into(),
        }
    }

    /// The settings for an allowed request to `target`.
    pub fn credential_rules(&self, target: &Target) -> CredentialRules<'_> {
        if !self.groups.iter().any(|bundle| bundle.handles_secrets) {
            return CredentialRules::default();
        }
        let canonical = target.canonical();
        let path = canonical.as_ref().map_or_else(|_| target.path(), |canonical| canonical.as_str());
        let unparsed = || self.listed().find(|endpoint| !endpoint.is_inspected() && endpoint.selects(path));
        let Some(endpoint) = self.select(path).map(|endpoint| &**endpoint).or_else(unparsed) else {
            return CredentialRules::default();
        };
        let own = CredentialRules::of(endpoint);
        if endpoint.is_from_profile() {
            return own;
        }
        // An endpoint that adds rules to a profile's need not say again how the profile's secrets are used.
        let overlapped = self.groups.iter().filter_map(|bundle| bundle.select(path)).filter(|it| it.is_from_profile());
        let Some(profile) = overlapped.min_by_key(|it| precedence(it)).map(|it| CredentialRules::of(it)) else {
            return own;
        };
        CredentialRules {
            rewrite_body: own.rewrite_body || profile.rewrite_body,
            rewrite_messages: own.rewrite_messages || profile.rewrite_messages,
            allow_uninspected: own.allow_uninspected || profile.allow_uninspected,
            signing: own.signing.or(profile.signing),
        }
    }

    /// Whether endpoints of the policy let the connection through with no rules, and none says that this is meant
    /// even where a secret is bound.
    pub fn is_unsafe_for_credentials(&self) -> bool {
        self.transport != ConnectionMode::Inspect && self.cli_allow.is_none() && self.listed().all(is_unguarded)
    }

    /// Whether the endpoint has `protocol: tcp`.
    pub fn is_tcp(&self) -> bool {
        self.listed().any(Endpoint::is_tcp)
    }

    fn listed(&self) -> impl Iterator<Item = &Endpoint> {
        self.groups.iter().flat_map(|bundle| &bundle.endpoints).map(|endpoint| &**endpoint)
    }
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

impl Policy {
    /// Each `credential_binding`: the provider that it names, what it binds, and where it is written.
    pub fn credential_bindings(&self) -> Vec<CredentialBinding> {
        let bound = |endpoint: &Endpoint| {
            let provider = endpoint.handling.credentials.provider.as_deref()?;
            Some(CredentialBinding {
                provider: provider.to_owned(),
                binding: Binding::of(endpoint),
                source: endpoint.source.clone(),
            })
        };
        self.endpoints().iter().filter_map(|endpoint| bound(endpoint)).collect()
    }

    /// An endpoint that shares a host and port with `bindings`, has no rules, and does not say that this is meant.
    /// Two kinds are left to [`Grant::is_unguarded`]: one without a host, since it would meet everything, and one that
    /// takes its rules from an open profile's endpoint for the same host.
    pub fn find_endpoint_unsafe_for_credentials(&self, bindings: &[Binding]) -> Option<RuleSource> {
        let meets = |endpoint: &Endpoint| bindings.iter().any(|binding| binding.meets(&endpoint.host, &endpoint.ports));
        let endpoints = self.endpoints();
        let profiles: Vec<_> = endpoints.iter().filter(|e| e.is_from_profile() && e.is_inspected()).collect();
        let is_ruled =
            |e: &Endpoint| !e.is_tunnel() && profiles.iter().any(|other| other.host.as_str() == e.host.as_str());
        let found = endpoints.iter().filter(|e| is_unguarded(e) && e.host.as_str() != "**" && meets(e) && !is_ruled(e));
        found.map(|endpoint| &endpoint.source).min().cloned()
    }
}

fn is_unguarded(endpoint: &Endpoint) -> bool {
    !endpoint.is_inspected() && !endpoint.bodies.allow_uninspected_credentials
}

/// Replaces each word that looks like a key with as many asterisks, for a message that quotes a file.
///
/// Such a word has a run of 16 or more letters and digits, with some of each.
pub fn mask_keys(text: &str) -> String {
    let is_random = |run: &str| {
        run.len() >= 16 && run.contains(|c: char| c.is_ascii_digit()) && run.contains(|c: char| c.is_ascii_alphabetic())
    };
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || "_-+".contains(c);
    let mut masked = String::with_capacity(text.len());
    for piece in text.split_inclusive(|c| !is_in_word(c)) {
        let word = piece.trim_end_matches(|c| !is_in_word(c));
        if word.split(['_', '-', '+']).any(is_random) {
            masked.extend(std::iter::repeat_n('*', word.len()));
        } else {
            masked.push_str(word);
        }
        masked.push_str(&piece[word.len()..]);
    }
    masked
}
