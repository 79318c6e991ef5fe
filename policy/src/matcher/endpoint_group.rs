//! An endpoint group holds the endpoints that have the same host pattern, port and `binaries` list,
//! with their rules indexed by path.
//!
//! A connection matches either all of a group or none of it, so its [`Grant`](crate::Grant) refers
//! to whole groups and never copies rules.

use std::collections::HashSet;
use std::sync::Arc;

use super::endpoint::Endpoint;
use super::path_index::PathIndex;
use super::rule::{Effect, RequestFacts, Rules};
use super::source::RuleSource;

/// The endpoints that share a host pattern, a port and a `binaries` list.
#[derive(Debug)]
pub(crate) struct EndpointGroup {
    /// Holds at least one endpoint, sorted by entry key and line.
    pub(crate) endpoints: Vec<Arc<Endpoint>>,
    /// Counts the inspected endpoints, which are the only ones whose rules apply.
    pub(crate) inspected_count: usize,
    /// Is set if any decision depends on the request's path.
    pub(crate) matches_on_path: bool,
    /// Is set if any rule has a `query`.
    pub(crate) matches_on_query: bool,
    /// Is set if any endpoint has a setting that changes how credentials are injected.
    pub(crate) has_credential_settings: bool,
    /// Gives the index of the first endpoint whose `allowed_ips` is invalid.
    first_with_invalid_ips: Option<usize>,
    /// Lists the indexes of the inspected endpoints for which [`Endpoint::can_deny_content`] holds.
    content_deniers: Vec<usize>,
    /// Maps the `path` of each endpoint to the endpoint's index.
    scopes: PathIndex<usize>,
    allow_rules: PathIndex<RuleId>,
    deny_rules: PathIndex<RuleId>,
}

/// Locates a request rule within a group, by two indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct RuleId {
    endpoint: usize,
    rule: usize,
}

/// A rule that has matched, given by its endpoint and its line.
#[derive(Clone, Copy)]
pub(crate) struct RuleMatch<'a> {
    pub(crate) endpoint: &'a Endpoint,
    pub(crate) line: u32,
}

impl RuleMatch<'_> {
    /// Returns the source that a decision reports for this rule.
    pub(crate) fn source(self) -> RuleSource {
        self.endpoint.source.at_line(self.line)
    }
}

impl EndpointGroup {
    /// Indexes `endpoints`, which must not be empty and must be sorted by source.
    pub(crate) fn new(endpoints: Vec<Arc<Endpoint>>) -> Self {
        let inspected = || {
            endpoints
                .iter()
                .enumerate()
                .filter(|(_, endpoint)| endpoint.is_inspected())
        };
        let request_rules = || {
            inspected().flat_map(|(_, endpoint)| {
                endpoint
                    .allow
                    .requests
                    .iter()
                    .chain(&endpoint.deny.requests)
            })
        };
        let index_rules = |rules_of: fn(&Endpoint) -> &Rules| {
            PathIndex::new(inspected().flat_map(|(endpoint_index, endpoint)| {
                let rules = rules_of(endpoint).requests.iter().enumerate();
                rules.map(move |(index, rule)| {
                    (
                        rule.path.as_ref(),
                        RuleId {
                            endpoint: endpoint_index,
                            rule: index,
                        },
                    )
                })
            }))
        };

        // Endpoints with the same path handle requests alike, or the policy would not have loaded.
        // Only the first is indexed.
        let mut seen_paths = HashSet::new();
        let scopes = inspected()
            .filter(|(_, endpoint)| seen_paths.insert(endpoint.path()))
            .map(|(index, endpoint)| (endpoint.scope.as_ref().map(|scope| &scope.selector), index));
        let content_deniers = inspected()
            .filter(|(_, endpoint)| endpoint.can_deny_content())
            .map(|(index, _)| index);
        let matches_on_path = request_rules().any(|rule| rule.path.is_some())
            || inspected().any(|(_, endpoint)| endpoint.scope.is_some() || endpoint.git.is_some());

        Self {
            inspected_count: inspected().count(),
            matches_on_path,
            matches_on_query: request_rules().any(|rule| !rule.query.is_empty()),
            has_credential_settings: endpoints
                .iter()
                .any(|endpoint| endpoint.has_credential_settings()),
            first_with_invalid_ips: endpoints
                .iter()
                .position(|endpoint| endpoint.has_invalid_ips),
            content_deniers: content_deniers.collect(),
            scopes: PathIndex::new(scopes),
            allow_rules: index_rules(|endpoint| &endpoint.allow),
            deny_rules: index_rules(|endpoint| &endpoint.deny),
            endpoints,
        }
    }

    /// Returns the first endpoint, which represents the group in everything that its endpoints
    /// share.
    pub(crate) fn first(&self) -> &Endpoint {
        &self.endpoints[0]
    }

    /// Returns the first endpoint whose `allowed_ips` is invalid.
    pub(crate) fn endpoint_with_invalid_ips(&self) -> Option<&Endpoint> {
        Some(&self.endpoints[self.first_with_invalid_ips?])
    }

    /// Returns the endpoints that can deny a body, a WebSocket message or a push, even if something
    /// else allows the request.
    pub(crate) fn content_deniers(&self) -> impl Iterator<Item = &Arc<Endpoint>> {
        self.content_deniers
            .iter()
            .map(|&index| &self.endpoints[index])
    }

    /// Returns whether the group can deny traffic that something else allows.
    pub(crate) fn can_deny(&self) -> bool {
        !self.deny_rules.is_empty() || !self.content_deniers.is_empty()
    }

    /// Returns the most specific inspected endpoint whose `path` matches.
    pub(crate) fn select(&self, path: &str) -> Option<&Arc<Endpoint>> {
        let candidates = self
            .scopes
            .candidates(path)
            .map(|index| &self.endpoints[index]);
        candidates
            .filter(|endpoint| endpoint.selects(path))
            .min_by_key(|endpoint| endpoint.precedence())
    }

    /// Returns the first allow rule, or the first deny rule, that matches `request`.
    pub(crate) fn find_rule(
        &self,
        request: RequestFacts<'_>,
        effect: Effect,
    ) -> Option<RuleMatch<'_>> {
        let index = match effect {
            Effect::Allow => &self.allow_rules,
            Effect::Deny => &self.deny_rules,
        };
        let mut first: Option<(RuleId, RuleMatch<'_>)> = None;
        for id in index.candidates(request.path) {
            // Candidates come in no particular order, and one that is written after the best match
            // so far cannot win.
            if first.is_some_and(|(first_id, _)| first_id < id) {
                continue;
            }
            let endpoint = &self.endpoints[id.endpoint];
            let (rule, is_in_scope) = match effect {
                Effect::Allow => (
                    &endpoint.allow.requests[id.rule],
                    endpoint.may_allow(request.path),
                ),
                Effect::Deny => (
                    &endpoint.deny.requests[id.rule],
                    endpoint.may_deny(request.path),
                ),
            };
            if is_in_scope && rule.matches(request, effect) {
                first = Some((
                    id,
                    RuleMatch {
                        endpoint,
                        line: rule.line,
                    },
                ));
            }
        }
        first.map(|(_, found)| found)
    }
}
