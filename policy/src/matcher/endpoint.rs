//! A compiled endpoint.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use ipnet::IpNet;
use weir_l7::PathReadings;
use weir_l7::graphql::Operation;

use crate::eval::decision::RuleSource;
use crate::eval::push::Refs;
use crate::matcher::glob::Glob;
use crate::matcher::host_pattern::HostPattern;
use crate::matcher::rule::{RequestRule, Rules, WEBSOCKET_TEXT};

#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(crate) source: RuleSource,
    pub(crate) span: Range<usize>,
    /// Which of the policy's lists of binaries is its entry's.
    pub(crate) binaries: usize,
    pub(crate) host: HostPattern,
    pub(crate) ports: Vec<u16>,
    /// `None` covers every path.
    pub(crate) scope: Option<Box<PathScope>>,
    pub(crate) skip_tls: bool,
    /// Sorted, without repeats.
    pub(crate) allowed_ips: Arc<[IpNet]>,
    pub(crate) has_invalid_ips: bool,
    /// An agent wrote it, so its host gets no internal address for being named exactly.
    pub(crate) proposed: bool,
    /// Does it say how requests are handled? If so, an endpoint that is just as specific must agree with it.
    pub(crate) claims_requests: bool,
    pub(crate) handling: Handling,
    pub(crate) allow: Rules,
    pub(crate) deny: Rules,
    /// The refs that `git push` may update, whatever other endpoints allow.
    pub(crate) git_push: Option<Refs>,
    pub(crate) bodies: BodySettings,
}

/// The `path` of an endpoint, which is read in three ways.
#[derive(Debug)]
pub(crate) struct PathScope {
    pub(crate) text: Box<str>,
    /// Where the endpoint can be the one that handles a request.
    pub(crate) selector: Glob,
    /// Where its allow rules count.
    pub(crate) narrow: Glob,
    /// Where its deny rules count, beside where it is selected.
    pub(crate) wide: Glob,
}

/// What the most specific endpoint decides for a request.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Handling {
    pub(crate) protocol: Option<Protocol>,
    pub(crate) enforce: bool,
    pub(crate) allow_encoded_slash: bool,
    pub(crate) body_bytes: Option<u64>,
    pub(crate) strict_tool_names: bool,
    pub(crate) websocket_operations: bool,
    pub(crate) credentials: CredentialHandling,
}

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

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CredentialHandling {
    pub(crate) websocket_rewrite: bool,
    pub(crate) body_rewrite: bool,
    pub(crate) signing: Option<SigningMode>,
    pub(crate) signing_service: Option<Box<str>>,
    pub(crate) signing_region: Option<Box<str>>,
    pub(crate) provider: Option<Box<str>>,
}

/// What SigV4 does with the body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SigningMode {
    /// `sigv4`: it is hashed unless the client left it unsigned.
    FollowClient,
    /// `sigv4:body`.
    Body,
    /// `sigv4:no_body`.
    NoBody,
}

/// Settings for bodies that two endpoints need not agree on.
#[derive(Debug)]
pub(crate) struct BodySettings {
    pub(crate) allow_registered_queries: bool,
    pub(crate) registered_queries: HashMap<Box<str>, Operation>,
    pub(crate) allow_all_mcp_methods: bool,
    /// Empty permits every revision.
    pub(crate) mcp_versions: Box<[Box<str>]>,
    pub(crate) allow_uninspected_credentials: bool,
}

impl Endpoint {
    pub(crate) fn is_tcp(&self) -> bool {
        self.handling.protocol == Some(Protocol::Tcp)
    }

    pub(crate) fn is_tunnel(&self) -> bool {
        self.skip_tls || self.is_tcp()
    }

    pub(crate) fn is_inspected(&self) -> bool {
        self.handling.protocol.is_some() && !self.is_tunnel()
    }

    /// Is it of a protocol whose requests are judged by their bodies?
    pub(crate) fn reads_bodies(&self) -> bool {
        self.handling.body_bytes.is_some()
    }

    pub(crate) fn path(&self) -> &str {
        self.scope.as_ref().map_or("", |scope| &scope.text)
    }

    /// The characters of its `path` that are not `*`.
    pub(crate) fn specificity(&self) -> usize {
        self.path().chars().filter(|&c| c != '*').count()
    }

    pub(crate) fn selects(&self, path: &str) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.selector.matches(path))
    }

    pub(crate) fn may_allow(&self, path: &str) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.selector.matches(path) && scope.narrow.matches(path))
    }

    pub(crate) fn may_deny(&self, path: &str) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.selector.matches(path) || scope.wide.matches(path))
    }

    /// Whether its allow rules count under every reading of a path.
    pub(crate) fn may_allow_all(&self, readings: &PathReadings<'_>) -> bool {
        readings.for_allow_rules().all(|path| self.may_allow(path))
    }

    /// Whether its deny rules count under any reading of a path.
    pub(crate) fn may_deny_any(&self, readings: &PathReadings<'_>) -> bool {
        readings.all().any(|path| self.may_deny(path))
    }

    /// Can a deny rule match something that comes after a request's head?
    pub(crate) fn forbids_messages(&self) -> bool {
        let on_text = |rule: &RequestRule| rule.method.as_deref().is_none_or(|method| method == WEBSOCKET_TEXT);
        self.deny.judge_bodies()
            || (self.handling.protocol == Some(Protocol::WebSocket) && self.deny.requests.iter().any(on_text))
    }

    pub(crate) fn handles_secrets(&self) -> bool {
        let CredentialHandling { signing, body_rewrite, websocket_rewrite, .. } = &self.handling.credentials;
        signing.is_some() || *body_rewrite || *websocket_rewrite || self.bodies.allow_uninspected_credentials
    }
}
