//! A provider's profile: its credentials, and the endpoints that they are bound to.

use std::collections::BTreeSet;
use std::sync::Arc;

use weir_l7::{Authority, PathReadings, Url};
use weir_limits::Settings;

use crate::load;
use crate::load::work_budget::Steps;
use crate::matcher::endpoint::{Endpoint, PathScope};
use crate::matcher::endpoint_index::EndpointIndex;
use crate::matcher::glob::{Dialect, Glob, SPECIAL};
use crate::matcher::host_pattern::HostPattern;
use crate::model::policy::Policy;
use crate::syntax::diagnostic::{Diagnostic, Report};

/// The start of the key of a provider's entry.
pub const PROVIDER_ENTRY_PREFIX: &str = "_provider_";

/// A profile file, checked.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Lower-case words joined by `-`.
    pub id: String,
    /// The secrets that it knows of.
    pub credentials: Vec<CredentialSpec>,
    /// Where its secrets may go. Empty if it leaves that to the policy.
    pub bindings: Vec<Binding>,
    /// Variables that the sandbox is given as they are.
    pub environment: Vec<(String, String)>,
    /// `base_url_vars`: the variables in which a user may name another server for the service.
    pub base_url_variables: Vec<String>,
    /// What it sets up for a coding agent.
    pub agent: Option<AgentSpec>,
    /// What loaded, but probably does not do what its author meant.
    pub warnings: Vec<Diagnostic>,
    /// The name and the text, from which the endpoints are compiled for each policy that opens them.
    pub(crate) file: (String, String),
    /// Set once a base URL has taken the place of its endpoints.
    pub(crate) base_url: Option<Binding>,
}

/// A profile's `agent`.
#[derive(Clone, Debug)]
pub struct AgentSpec {
    /// The name that it is started by.
    pub command: String,
    /// Each path starts with `~/` or `/etc/`, and comes with its text.
    pub files: Vec<(String, String)>,
    /// What the user is told the first time.
    pub notice: Option<String>,
    /// What it calls, and works without: each a host, with or without the start of a path.
    pub expected_denials: Vec<String>,
}

/// One of a profile's `credentials`.
#[derive(Clone, Debug)]
pub struct CredentialSpec {
    /// Its name within the profile.
    pub name: String,
    /// The variables that hold its placeholder.
    pub variables: Vec<String>,
    /// Whether a provider must have it.
    pub required: bool,
    /// Whether it is looked for in the caller's environment.
    pub discoverable: bool,
    /// Where in a request it belongs.
    pub auth_style: AuthStyle,
    /// How it is renewed.
    pub refresh: Option<RefreshSpec>,
    /// How it is obtained for each request, with no placeholder.
    pub token_grant: Option<TokenGrant>,
}

/// `auth_style`, with the field that goes with it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AuthStyle {
    /// The profile does not say.
    Anywhere,
    /// In Basic authentication.
    Basic,
    /// After `Bearer` in this header.
    Bearer(String),
    /// As the value of this header.
    Header(String),
    /// As the value of this query parameter.
    Query(String),
    /// In the path, after this text.
    Path(String),
}

/// `refresh`, for a strategy that is not `static`.
#[derive(Clone, Debug)]
pub struct RefreshSpec {
    /// In lower case, with `_`.
    pub strategy: &'static str,
    /// `token_url`.
    pub token_url: Option<String>,
    /// `scopes`.
    pub scopes: Vec<String>,
    /// `refresh_before_seconds`.
    pub refresh_before_seconds: u64,
    /// `max_lifetime_seconds`, or zero.
    pub max_lifetime_seconds: u64,
    /// The names in `material` that are required.
    pub required_material: Vec<String>,
}

/// `token_grant`.
#[derive(Clone, Debug)]
pub struct TokenGrant {
    /// `token_endpoint`.
    pub token_endpoint: String,
    /// `jwt_svid_audience`.
    pub svid_audience: Option<String>,
    /// `client_assertion_type`.
    pub assertion_type: Option<String>,
    /// `cache_ttl_seconds`, or zero.
    pub cache_ttl_seconds: u64,
    /// One for each endpoint and for each override on it. Overrides come last.
    pub audiences: Vec<TokenAudience>,
}

/// What a token is asked for, on requests to some place.
#[derive(Clone, Debug)]
pub struct TokenAudience {
    /// The requests.
    pub binding: Binding,
    /// `audience`.
    pub name: Option<String>,
    /// `scopes`.
    pub scopes: Vec<String>,
}

/// Hosts, ports and paths that a secret may be sent to.
#[derive(Clone, Debug)]
pub struct Binding {
    pub(crate) host: HostPattern,
    pub(crate) ports: Vec<u16>,
    /// The text, and what it selects. `None` covers every path.
    pub(crate) path: Option<(Box<str>, Glob)>,
}

impl Profile {
    /// Reads a profile. `file` is only the name that diagnostics give it.
    pub fn parse(file: &str, text: &str, settings: &Settings) -> Result<Self, Vec<Diagnostic>> {
        let report = Report::for_profile(file, text, settings);
        let profile = load::profile::read(&report, settings);
        let warnings = report.finish()?;
        profile.map(|profile| Self { warnings, file: (file.into(), text.into()), ..profile }).ok_or_else(Vec::new)
    }

    /// Puts a base URL in the place of the endpoints, unless it is one of them. The rules of the first endpoint then
    /// apply at and below that URL, and nothing else is opened or bound. Gives `None` if the URL has a query, or a path
    /// that would be read as a pattern.
    pub fn apply_base_url(&mut self, url: &Url) -> Option<()> {
        let root = url.target.path().trim_end_matches('/');
        if url.target.query().is_some() || root.contains(SPECIAL) {
            return None;
        }
        if self.bindings.iter().any(|binding| binding.matches_authority(&url.authority)) {
            return Some(());
        }
        if let Some(agent) = &mut self.agent {
            let hosts = self.bindings.iter().filter_map(|binding| binding.host.exact());
            agent.expected_denials.extend(hosts.map(ToString::to_string));
        }
        // One gateway may serve many customers, and tell them apart by the path.
        let path = if root.is_empty() { None } else { Some((format!("{root}/**").into(), Glob::subtree(root))) };
        let binding = Binding { host: url.authority.host.clone().into(), ports: vec![url.authority.port], path };
        (self.bindings, self.base_url) = (vec![binding.clone()], Some(binding));
        Some(())
    }
}

impl Binding {
    pub(crate) fn of(endpoint: &Endpoint) -> Self {
        let path = endpoint.scope.as_ref().map(|scope| (scope.text.clone(), scope.selector.clone()));
        Self { host: endpoint.host.clone(), ports: endpoint.ports.clone(), path }
    }

    /// Gives an endpoint this host, these ports and this path.
    pub(crate) fn relocate(&self, endpoint: Endpoint) -> Endpoint {
        let scope = self.path.clone().map(|(text, selector)| {
            let glob = |dialect| Glob::new(&text, dialect).unwrap_or_else(|_| selector.clone());
            let (narrow, wide) = (glob(Dialect::Narrow(b'/')), glob(Dialect::Wide(b'/')));
            Box::new(PathScope { text, selector, narrow, wide })
        });
        Endpoint { host: self.host.clone(), ports: self.ports.clone(), scope, ..endpoint }
    }

    /// Whether it takes in this host and port, on some path.
    pub fn matches_authority(&self, to: &Authority) -> bool {
        self.ports.contains(&to.port) && self.host.matches(&to.host)
    }

    /// The host, or the pattern of hosts.
    pub fn host_pattern(&self) -> &str {
        self.host.as_str()
    }

    /// Whether only some paths are covered.
    pub fn has_path(&self) -> bool {
        self.path.is_some()
    }

    /// Whether it covers a path, however the server reads it.
    pub fn covers_path(&self, path: &PathReadings<'_>) -> bool {
        self.path.as_ref().is_none_or(|(_, selector)| path.all().all(|reading| selector.matches(reading)))
    }

    /// Of two that match a request, the one with the greater rank is the more specific.
    pub fn specificity(&self) -> impl Ord + Copy + use<> {
        let (host, path) = (self.host.as_str(), self.path.as_ref().map_or("", |(text, _)| text));
        let literal = host.bytes().chain(path.bytes()).filter(|byte| *byte != b'*').count();
        (self.has_path(), literal, std::cmp::Reverse(host.matches('*').count()))
    }

    pub(crate) fn meets(&self, host: &HostPattern, ports: &[u16]) -> bool {
        self.ports.iter().any(|port| ports.contains(port)) && self.host.may_overlap(host)
    }
}

impl Endpoint {
    /// Whether a provider's profile added it, and not the policy's file.
    pub(crate) fn is_from_profile(&self) -> bool {
        self.source.entry.starts_with(PROVIDER_ENTRY_PREFIX)
    }
}

impl Policy {
    /// Adds a profile's endpoints and binaries as the entry of the provider `name`.
    pub fn add_provider(&mut self, name: &str, profile: &Profile) -> Result<(), Vec<Diagnostic>> {
        let plain = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let key = format!("{PROVIDER_ENTRY_PREFIX}{}", plain.trim_matches('_'));
        let mut endpoints = self.endpoints();
        let taken: BTreeSet<_> = endpoints.iter().map(|endpoint| endpoint.source.entry.clone()).collect();
        let mut keys = std::iter::once(key.clone()).chain((2..).map(|number| format!("{key}_{number}")));
        let key = keys.find(|key| !taken.contains(key.as_str())).unwrap_or_default();

        let report = Report::for_profile(&profile.file.0, &profile.file.1, &self.settings);
        let mut added = load::profile::entry(&report, &key.into(), self);
        if let Some(base_url) = &profile.base_url {
            added = added.into_iter().take(1).map(|first| base_url.relocate(first)).collect();
        }
        endpoints.extend(added.into_iter().map(Arc::new));
        endpoints.sort_by(|a, b| a.source.cmp(&b.source));
        let index = EndpointIndex::build(&endpoints, &report, &mut Steps::new(&report, &self.settings));
        report.finish()?;
        self.index = index.unwrap_or_default();
        Ok(())
    }

    /// Each endpoint once.
    pub(crate) fn endpoints(&self) -> Vec<Arc<Endpoint>> {
        let bundles = self.index.hosts_by_id.iter().flat_map(|site| &site.bundles);
        let on_first_port = bundles.flat_map(|(port, bundle)| {
            bundle.endpoints.iter().filter(move |endpoint| endpoint.ports.first() == Some(port))
        });
        on_first_port.cloned().collect()
    }
}
