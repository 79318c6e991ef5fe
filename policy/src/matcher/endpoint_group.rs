//! The endpoints that share a host pattern, a port and a list of binaries, with their rules indexed by path.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use crate::matcher::endpoint::Endpoint;
use crate::matcher::path_index::PathIndex;
use crate::matcher::rule::{Effect, Request, Rules};

#[derive(Debug)]
pub(crate) struct EndpointGroup {
    /// Never empty, and in the order of their sources.
    pub(crate) endpoints: Vec<Arc<Endpoint>>,
    /// How many of them are inspected. Only those have rules.
    pub(crate) inspected: usize,
    pub(crate) judges_path: bool,
    pub(crate) judges_query: bool,
    /// Whether any has a setting about credentials in requests.
    pub(crate) handles_secrets: bool,
    /// The first that can have no connection at all.
    pub(crate) unusable: Option<usize>,
    /// Those with `git.push` or deny rules on bodies or messages, which bind even where something else allows.
    pub(crate) guards: Vec<usize>,
    scopes: PathIndex<usize>,
    allows: PathIndex<(usize, usize)>,
    denies: PathIndex<(usize, usize)>,
}

impl EndpointGroup {
    pub(crate) fn new(endpoints: Vec<Arc<Endpoint>>) -> Self {
        let inspected = || endpoints.iter().enumerate().filter(|(_, endpoint)| endpoint.is_inspected());
        let rules =
            || inspected().flat_map(|(_, endpoint)| endpoint.allow.requests.iter().chain(&endpoint.deny.requests));
        let index = |list: fn(&Endpoint) -> &Rules| {
            PathIndex::new(inspected().flat_map(|(at, endpoint)| {
                list(endpoint).requests.iter().enumerate().map(move |(n, rule)| (rule.path.as_ref(), (at, n)))
            }))
        };
        // Endpoints with the same path handle requests alike, or the policy would not have loaded.
        let mut paths = HashSet::new();
        let scopes = inspected().filter(|(_, endpoint)| paths.insert(endpoint.path()));
        let is_guard = |endpoint: &Endpoint| endpoint.git_push.is_some() || endpoint.forbids_messages();
        Self {
            inspected: inspected().count(),
            judges_path: rules().any(|rule| rule.path.is_some())
                || inspected().any(|(_, endpoint)| endpoint.scope.is_some() || endpoint.git_push.is_some()),
            judges_query: rules().any(|rule| !rule.query.is_empty()),
            unusable: endpoints.iter().position(|endpoint| endpoint.has_invalid_ips),
            handles_secrets: endpoints.iter().any(|endpoint| endpoint.handles_secrets()),
            guards: inspected().filter(|(_, endpoint)| is_guard(endpoint)).map(|(at, _)| at).collect(),
            scopes: PathIndex::new(scopes.map(|(at, endpoint)| (endpoint.scope.as_ref().map(|s| &s.selector), at))),
            allows: index(|endpoint| &endpoint.allow),
            denies: index(|endpoint| &endpoint.deny),
            endpoints,
        }
    }

    pub(crate) fn first(&self) -> &Endpoint {
        &self.endpoints[0]
    }

    /// Can it forbid what something else allows?
    pub(crate) fn forbids(&self) -> bool {
        !self.denies.is_empty() || !self.guards.is_empty()
    }

    /// The most specific inspected endpoint whose `path` selects this one.
    pub(crate) fn select(&self, path: &str) -> Option<&Arc<Endpoint>> {
        let candidates = self.scopes.candidates(path).map(|at| &self.endpoints[at]);
        candidates.filter(|endpoint| endpoint.selects(path)).min_by_key(|endpoint| precedence(endpoint))
    }

    /// The first rule that matches: its endpoint and its line.
    pub(crate) fn find(&self, request: Request<'_>, effect: Effect) -> Option<(&Endpoint, u32)> {
        let index = if effect == Effect::Allow { &self.allows } else { &self.denies };
        let mut first: Option<((usize, usize), u32)> = None;
        for (at, n) in index.candidates(request.path) {
            if first.is_some_and(|(earlier, _)| earlier < (at, n)) {
                continue;
            }
            let endpoint = &self.endpoints[at];
            let (rule, in_scope) = match effect {
                Effect::Allow => (&endpoint.allow.requests[n], endpoint.may_allow(request.path)),
                Effect::Deny => (&endpoint.deny.requests[n], endpoint.may_deny(request.path)),
            };
            if in_scope && rule.matches(request, effect) {
                first = Some(((at, n), rule.line));
            }
        }
        first.map(|((at, _), line)| (&*self.endpoints[at], line))
    }
}

/// Sorts the endpoint that handles a request first.
pub(crate) fn precedence(endpoint: &Endpoint) -> impl Ord {
    (Reverse(endpoint.specificity()), endpoint.is_from_profile(), &endpoint.source)
}
