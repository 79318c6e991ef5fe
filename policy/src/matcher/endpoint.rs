//! A policy's `network_policies` is a map of *entries*, each with a list of programs and a list of
//! *endpoints*. An endpoint is a destination with its rules and settings. This module defines its
//! compiled form.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use ipnet::IpNet;
use weir_l7::PathReadings;
use weir_l7::graphql::Operation;

use super::glob::Glob;
use super::host_pattern::HostPattern;
use super::rule::{GitRule, RequestRule, Rules, WEBSOCKET_TEXT};
use super::source::{PROVIDER_ENTRY_PREFIX, RuleSource};

/// A compiled endpoint.
#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(crate) source: RuleSource,
    /// Locates the endpoint in its file, for errors that are found after the YAML tree has been
    /// dropped.
    pub(crate) span: Range<usize>,
    /// Gives the index of its entry's `binaries` list in the policy.
    pub(crate) binaries_id: usize,
    pub(crate) host: HostPattern,
    pub(crate) ports: Vec<u16>,
    /// Holds the endpoint's `path`, or `None` if the endpoint covers every path.
    pub(crate) scope: Option<Box<PathScope>>,
    pub(crate) skip_tls: bool,
    /// Holds the ranges in sorted order, without duplicates.
    pub(crate) allowed_ips: Arc<[IpNet]>,
    /// Is set if an item of `allowed_ips` is malformed or always blocked. Every connection is then
    /// denied.
    pub(crate) has_invalid_ips: bool,
    /// Is set if the AI agent in the sandbox proposed the endpoint. Its host may then not resolve
    /// to an internal address, even though it is named exactly.
    pub(crate) proposed: bool,
    /// Is set if the endpoint says anything about how requests are handled. Overlapping endpoints
    /// that are equally specific must then have the same `handling`.
    pub(crate) sets_handling: bool,
    pub(crate) handling: Handling,
    pub(crate) allow: Rules,
    pub(crate) deny: Rules,
    /// Restricts the refs that `git push` may change, whatever other endpoints allow.
    pub(crate) git: Option<GitRule>,
    pub(crate) body_settings: BodySettings,
}

/// The `path` of an endpoint, compiled once for each of its three uses.
#[derive(Clone, Debug)]
pub(crate) struct PathScope {
    pub(crate) text: Box<str>,
    /// Matches the paths for which the endpoint can be selected to handle a request.
    pub(crate) selector: Glob,
    /// Limits the endpoint's allow rules, which apply only where this and `selector` both match.
    pub(crate) narrow: Glob,
    /// Extends the endpoint's deny rules, which apply where either this or `selector` matches.
    pub(crate) wide: Glob,
}

/// The settings that a request takes from the one endpoint that is selected for it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Handling {
    pub(crate) protocol: Option<Protocol>,
    /// Is false under `enforcement: audit`.
    pub(crate) enforce: bool,
    pub(crate) allow_encoded_slash: bool,
    /// Gives the size limit for a body, if the protocol has rules on bodies.
    pub(crate) max_body_bytes: Option<u64>,
    pub(crate) strict_tool_names: bool,
    /// Is set for a WebSocket endpoint that has GraphQL operation rules.
    pub(crate) has_websocket_operations: bool,
    pub(crate) credentials: CredentialHandling,
}

/// The value of an endpoint's `protocol` key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Protocol {
    Tcp,
    Rest,
    WebSocket,
    GraphQl,
    JsonRpc,
    Mcp,
    Sql,
}

/// The settings of an endpoint that say how credentials are injected into its requests.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CredentialHandling {
    pub(crate) websocket_rewrite: bool,
    pub(crate) body_rewrite: bool,
    pub(crate) signing: Option<SigningMode>,
    pub(crate) signing_service: Option<Box<str>>,
    pub(crate) signing_region: Option<Box<str>>,
    /// Names the provider in `credential_binding`.
    pub(crate) provider: Option<Box<str>>,
}

/// Says whether an AWS SigV4 signature covers the request's body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SigningMode {
    /// Under `sigv4`, the body is hashed unless the client marked it as unsigned.
    FollowClient,
    /// Under `sigv4:body`, the body is always hashed.
    Body,
    /// Under `sigv4:no_body`, the body is never hashed.
    NoBody,
}

/// The settings about bodies on which overlapping endpoints need not agree.
#[derive(Debug)]
pub(crate) struct BodySettings {
    pub(crate) allow_registered_queries: bool,
    /// Maps the id of each known persisted GraphQL query to its operation.
    pub(crate) registered_queries: HashMap<Box<str>, Operation>,
    pub(crate) allow_all_mcp_methods: bool,
    /// Lists the permitted MCP revisions. An empty list permits all of them.
    pub(crate) mcp_versions: Box<[Box<str>]>,
    pub(crate) allow_uninspected_credentials: bool,
}

impl Endpoint {
    /// Returns whether the endpoint has `protocol: tcp`.
    pub(crate) fn is_tcp(&self) -> bool {
        self.handling.protocol == Some(Protocol::Tcp)
    }

    /// Returns whether the endpoint has `protocol: websocket`.
    pub(crate) fn is_websocket(&self) -> bool {
        self.handling.protocol == Some(Protocol::WebSocket)
    }

    /// Returns whether connections are relayed without being parsed.
    pub(crate) fn is_tunnel(&self) -> bool {
        self.skip_tls || self.is_tcp()
    }

    /// Returns whether rules apply to the endpoint's requests.
    pub(crate) fn is_inspected(&self) -> bool {
        self.handling.protocol.is_some() && !self.is_tunnel()
    }

    /// Returns whether the endpoint's protocol decides on a request by its body.
    pub(crate) fn inspects_bodies(&self) -> bool {
        self.handling.max_body_bytes.is_some()
    }

    /// Returns whether the endpoint comes from the profile of a credential provider, such as
    /// GitHub's, and not from the policy file.
    pub(crate) fn is_from_profile(&self) -> bool {
        self.source.entry.starts_with(PROVIDER_ENTRY_PREFIX)
    }

    /// Returns the text of the endpoint's `path`, which is empty if it covers every path.
    pub(crate) fn path(&self) -> &str {
        self.scope.as_ref().map_or("", |scope| &scope.text)
    }

    /// Counts the characters of the endpoint's `path` other than `*`.
    pub(crate) fn specificity(&self) -> usize {
        self.path().chars().filter(|&c| c != '*').count()
    }

    /// Returns a key that sorts first the endpoint that should handle a request: the most specific,
    /// then the policy's before a profile's, then by entry and line.
    pub(crate) fn precedence(&self) -> impl Ord {
        (
            Reverse(self.specificity()),
            self.is_from_profile(),
            &self.source,
        )
    }

    /// Returns whether the endpoint can be selected to handle a request for `path`.
    pub(crate) fn selects(&self, path: &str) -> bool {
        self.scope
            .as_ref()
            .is_none_or(|scope| scope.selector.matches(path))
    }

    /// Returns whether the endpoint's allow rules apply at `path`.
    pub(crate) fn may_allow(&self, path: &str) -> bool {
        self.scope
            .as_ref()
            .is_none_or(|scope| scope.selector.matches(path) && scope.narrow.matches(path))
    }

    /// Returns whether the endpoint's deny rules apply at `path`.
    pub(crate) fn may_deny(&self, path: &str) -> bool {
        self.scope
            .as_ref()
            .is_none_or(|scope| scope.selector.matches(path) || scope.wide.matches(path))
    }

    /// Returns whether the endpoint's allow rules apply under every reading of a path, that is,
    /// however a server may interpret it.
    pub(crate) fn may_allow_all(&self, readings: &PathReadings<'_>) -> bool {
        readings.for_allow_rules().all(|path| self.may_allow(path))
    }

    /// Returns whether the endpoint's deny rules apply under any reading of a path.
    pub(crate) fn may_deny_any(&self, readings: &PathReadings<'_>) -> bool {
        readings.all().any(|path| self.may_deny(path))
    }

    /// Returns whether the endpoint can deny something that follows a request's head: a body, a
    /// WebSocket message or a push.
    pub(crate) fn can_deny_content(&self) -> bool {
        let matches_text = |rule: &RequestRule| {
            rule.method
                .as_deref()
                .is_none_or(|method| method == WEBSOCKET_TEXT)
        };
        self.git.is_some()
            || self.deny.has_body_rules()
            || (self.is_websocket() && self.deny.requests.iter().any(matches_text))
    }

    /// Returns whether the endpoint has a setting that changes how credentials are injected.
    pub(crate) fn has_credential_settings(&self) -> bool {
        let credentials = &self.handling.credentials;
        credentials.signing.is_some()
            || credentials.body_rewrite
            || credentials.websocket_rewrite
            || self.body_settings.allow_uninspected_credentials
    }

    /// Returns whether no rule would limit the use of a credential here, and the author has not
    /// accepted that with `allow_uninspected_credentials`.
    pub(crate) fn is_unsafe_for_credentials(&self) -> bool {
        !self.is_inspected() && !self.body_settings.allow_uninspected_credentials
    }
}
