//! This module accumulates the traffic that `--learn` saw for one host and port, and turns it into
//! endpoints.

use std::collections::{BTreeMap, BTreeSet};

use weir_limits::policy::MCP_BODY_BYTES;

use super::path_patterns::{PathPatterns, generalize_path};
use crate::draft::{EndpointDraft, RuleDraft};
use crate::missing_rule::{BodyProtocol, BodySummary, RequestSummary, Requester};
use crate::yaml_value::YamlValue;

/// The traffic seen for one host and port.
///
/// The endpoints of all programs for a destination must agree on `allow_encoded_slash` and on the
/// protocol of each path, so those are tracked here and not for each program.
#[derive(Default)]
pub(super) struct DestinationTraffic {
    saw_encoded_slash: bool,
    /// Describes each path that has received calls or operations.
    rpc_paths: BTreeMap<String, RpcPath>,
    pub(super) by_requester: BTreeMap<Requester, RequesterTraffic>,
}

/// A path that has received JSON-RPC, MCP or GraphQL requests.
struct RpcPath {
    /// Gives the protocol, or is `None` if the path also received other requests. Only a REST rule
    /// can allow such a mix.
    protocol: Option<BodyProtocol>,
    max_body_bytes: usize,
}

/// The traffic that one program sent to one destination.
#[derive(Default)]
pub(super) struct RequesterTraffic {
    /// Is set if the program made a connection that did not carry HTTP.
    pub(super) used_tunnel: bool,
    paths_by_method: BTreeMap<String, PathPatterns>,
    calls_by_path: BTreeMap<String, PathCalls>,
}

/// The calls that one program sent to one path.
#[derive(Default)]
struct PathCalls {
    http_methods: BTreeSet<String>,
    /// Holds a rule for each distinct call. It is empty if the path saw only
    /// [`BodySummary::McpTransport`] requests.
    rules: BTreeSet<RuleDraft>,
}

impl RequesterTraffic {
    /// Counts the stored patterns, paths and names, which is what `advisor.learnt_rules` limits.
    pub(super) fn size(&self) -> usize {
        let patterns: usize = self
            .paths_by_method
            .values()
            .map(|paths| paths.patterns().len())
            .sum();
        let rules = self.calls_by_path.values().flat_map(|calls| &calls.rules);
        patterns + self.calls_by_path.len() + rules.map(RuleDraft::name_count).sum::<usize>()
    }

    /// Returns the most that recording `request` would add to [`Self::size`]. `pattern` is its
    /// generalized path.
    pub(super) fn max_growth(&self, request: &RequestSummary, pattern: &str) -> usize {
        let known_calls = self.calls_by_path.get(pattern);
        let new_paths = usize::from(known_calls.is_none());
        match &request.body {
            BodySummary::Opaque => {
                let known_paths = self.paths_by_method.get(&request.method);
                let is_new =
                    |pattern: &str| !known_paths.is_some_and(|paths| paths.covers(pattern));
                // Each further way in which a server may interpret the path needs a pattern too.
                let new_readings = request
                    .other_readings
                    .iter()
                    .filter(|path| is_new(&generalize_path(path)));
                usize::from(is_new(pattern)) + new_readings.count()
            }
            BodySummary::McpTransport => new_paths,
            BodySummary::Calls { rules, .. } => {
                let is_new = |rule: &&RuleDraft| {
                    !known_calls.is_some_and(|calls| calls.rules.contains(rule))
                };
                new_paths
                    + rules
                        .iter()
                        .filter(is_new)
                        .map(RuleDraft::name_count)
                        .sum::<usize>()
            }
        }
    }

    /// Records `request` under `pattern`, its generalized path.
    pub(super) fn record(&mut self, request: &RequestSummary, pattern: &str) {
        if matches!(request.body, BodySummary::Opaque) {
            let paths = self
                .paths_by_method
                .entry(request.method.clone())
                .or_default();
            for reading in &request.other_readings {
                paths.insert(&generalize_path(reading));
            }
            paths.insert(pattern);
            return;
        }

        let calls = self.calls_by_path.entry(pattern.into()).or_default();
        calls.http_methods.insert(request.method.clone());
        if let BodySummary::Calls { rules, .. } = &request.body {
            calls.rules.extend(rules.iter().cloned());
        }
    }
}

impl DestinationTraffic {
    /// Updates the settings that all programs share. `pattern` is the generalized path of
    /// `request`.
    pub(super) fn record_shared_settings(&mut self, request: &RequestSummary, pattern: String) {
        self.saw_encoded_slash |= request.path.contains("%2F");
        match request.body {
            BodySummary::McpTransport => {}
            BodySummary::Opaque => {
                if let Some(rpc_path) = self.rpc_paths.get_mut(&pattern) {
                    rpc_path.protocol = None;
                }
            }
            BodySummary::Calls {
                protocol,
                body_bytes,
                ..
            } => {
                let initial = if self.has_rest_pattern(&pattern) {
                    None
                } else {
                    Some(protocol)
                };
                let rpc_path = self.rpc_paths.entry(pattern).or_insert(RpcPath {
                    protocol: initial,
                    max_body_bytes: 0,
                });
                // JSON-RPC and MCP can share a path, but neither can share one with GraphQL.
                let is_graphql = |protocol| protocol == BodyProtocol::GraphQl;
                rpc_path.protocol = match rpc_path.protocol {
                    Some(known) if is_graphql(known) == is_graphql(protocol) => {
                        Some(known.max(protocol))
                    }
                    _ => None,
                };
                rpc_path.max_body_bytes = rpc_path.max_body_bytes.max(body_bytes);
            }
        }
    }

    /// Returns whether any program has sent an ordinary request with exactly this path pattern.
    fn has_rest_pattern(&self, pattern: &str) -> bool {
        let mut all_paths = self
            .by_requester
            .values()
            .flat_map(|traffic| traffic.paths_by_method.values());
        all_paths.any(|paths| paths.patterns().iter().any(|known| known == pattern))
    }

    /// Returns the paths that received calls as well as other requests, and so cannot be given body
    /// rules.
    pub(super) fn mixed_paths(&self) -> impl Iterator<Item = &String> {
        self.rpc_paths
            .iter()
            .filter(|(_, rpc_path)| rpc_path.protocol.is_none())
            .map(|(path, _)| path)
    }

    /// Returns the endpoints that allow one program's `traffic`. `base` has only the host and the
    /// port.
    pub(super) fn endpoints(
        &self,
        traffic: &RequesterTraffic,
        base: &EndpointDraft,
    ) -> Vec<EndpointDraft> {
        // No rule can match traffic that is not HTTP, so the endpoint gets none and allows
        // everything.
        if traffic.used_tunnel {
            return vec![base.clone()];
        }
        let inspected = |protocol: &str, path: &str, rules| EndpointDraft {
            path: path.into(),
            protocol: protocol.into(),
            enforcement: "enforce".into(),
            allow_encoded_slash: self.saw_encoded_slash,
            rules,
            ..base.clone()
        };

        let mut rest_paths = traffic.paths_by_method.clone();
        let mut endpoints = Vec::new();
        for (path, calls) in &traffic.calls_by_path {
            match self.rpc_paths.get(path) {
                // An endpoint needs at least one rule, unless it is for MCP, whose handshake is
                // allowed without any.
                Some(&RpcPath {
                    protocol: Some(protocol),
                    max_body_bytes,
                }) if protocol == BodyProtocol::Mcp || !calls.rules.is_empty() => {
                    let mut endpoint =
                        inspected(protocol.name(), path, calls.rules.iter().cloned().collect());
                    endpoint
                        .extra_settings
                        .extend(body_limit_setting(protocol, max_body_bytes));
                    endpoints.push(endpoint);
                }
                // MCP's HTTP+SSE transport has a separate path for its event stream. That path must
                // be an MCP endpoint too, because weir sends its denials on the stream.
                None if calls.http_methods.contains("GET")
                    && self.has_post_only_mcp_path(traffic) =>
                {
                    endpoints.push(inspected("mcp", path, self.all_mcp_rules(traffic)));
                }
                // Any other path falls back to REST rules on its HTTP methods.
                _ => {
                    for method in &calls.http_methods {
                        rest_paths.entry(method.clone()).or_default().insert(path);
                    }
                }
            }
        }

        let mut rest_rules = Vec::new();
        for (method, paths) in &rest_paths {
            rest_rules.extend(
                paths
                    .patterns()
                    .iter()
                    .map(|pattern| RuleDraft::request(method, pattern)),
            );
        }
        if !rest_rules.is_empty() {
            endpoints.insert(0, inspected("rest", "", rest_rules));
        }
        endpoints
    }

    /// Returns the program's calls to each path that is known to be MCP.
    fn mcp_calls<'a>(
        &'a self,
        traffic: &'a RequesterTraffic,
    ) -> impl Iterator<Item = &'a PathCalls> {
        let is_mcp = |path: &str| {
            self.rpc_paths
                .get(path)
                .is_some_and(|rpc| rpc.protocol == Some(BodyProtocol::Mcp))
        };
        traffic
            .calls_by_path
            .iter()
            .filter(move |(path, _)| is_mcp(path))
            .map(|(_, calls)| calls)
    }

    fn has_post_only_mcp_path(&self, traffic: &RequesterTraffic) -> bool {
        self.mcp_calls(traffic)
            .any(|calls| !calls.http_methods.contains("GET"))
    }

    fn all_mcp_rules(&self, traffic: &RequesterTraffic) -> Vec<RuleDraft> {
        let distinct: BTreeSet<_> = self
            .mcp_calls(traffic)
            .flat_map(|calls| &calls.rules)
            .collect();
        distinct.into_iter().cloned().collect()
    }
}

/// Returns the endpoint setting that admits a body of `body_bytes`, or `None` if the default limit
/// already does.
fn body_limit_setting(protocol: BodyProtocol, body_bytes: usize) -> Option<(String, YamlValue)> {
    if body_bytes as u64 <= MCP_BODY_BYTES.row().default {
        return None;
    }
    let size = YamlValue::Literal(body_bytes.next_power_of_two().to_string());
    Some(match protocol {
        BodyProtocol::GraphQl => ("graphql_max_body_bytes".into(), size),
        BodyProtocol::Mcp => ("mcp".into(), YamlValue::pair("max_body_bytes", size)),
        BodyProtocol::JsonRpc => ("json_rpc".into(), YamlValue::pair("max_body_bytes", size)),
    })
}
