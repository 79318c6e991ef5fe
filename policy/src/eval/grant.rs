//! A grant is the permission for one connection. Only a policy can create one, so the proxy cannot
//! forget to ask.
//!
//! This module defines the grant and its lookups. The sibling modules add the methods that evaluate
//! requests, bodies, messages and pushes.

use std::sync::Arc;

use ipnet::IpNet;
use weir_l7::{PathReadings, Target, TargetError};

use crate::matcher::endpoint::Endpoint;
use crate::matcher::endpoint_group::EndpointGroup;
use crate::matcher::source::{HOST_PORT_FLAG, RuleSource};

/// Says how the proxy treats the bytes of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionMode {
    /// The bytes are relayed untouched, under `tls: skip` or `protocol: tcp`.
    Tunnel,
    /// No rules apply. HTTP is parsed so that it can be audited, and anything else is relayed.
    Sniff,
    /// Rules apply, so anything other than HTTP is denied.
    Inspect,
}

/// The permission for one caller to reach one destination. It keeps the rules that it needs alive,
/// but not the whole policy.
#[derive(Clone, Debug)]
pub struct Grant {
    pub(super) source: RuleSource,
    pub(super) mode: ConnectionMode,
    pub(super) allowed_ips: Arc<[IpNet]>,
    pub(super) is_named_exactly: bool,
    /// Holds the policy's endpoints for this destination and this caller.
    pub(super) groups: Arc<[Arc<EndpointGroup>]>,
    /// Is set if a command-line flag such as `--allow` opens the destination.
    pub(super) cli_allow: Option<RuleSource>,
    /// Holds this destination's endpoints for other programs, if they can deny something. `--allow`
    /// must not bypass their deny rules.
    pub(super) other_binaries: Arc<[Arc<EndpointGroup>]>,
}

impl Grant {
    /// Creates the grant for a name that the supervisor serves itself, to which no rule of the
    /// policy applies.
    pub fn local(name: &str) -> Self {
        Self::without_rules(name, ConnectionMode::Inspect)
    }

    /// Creates a grant that allows everything, and gives `name` as the source of its decisions.
    pub(super) fn without_rules(name: &str, mode: ConnectionMode) -> Self {
        let source = RuleSource::named(name);
        Self {
            cli_allow: Some(source.clone()),
            source,
            mode,
            allowed_ips: Arc::default(),
            is_named_exactly: true,
            groups: Arc::default(),
            other_binaries: Arc::default(),
        }
    }

    /// Returns whether `--allow-host-port` allowed the connection, which then leads to this
    /// machine's loopback.
    pub fn is_host_port(&self) -> bool {
        self.cli_allow
            .as_ref()
            .is_some_and(|flag| *flag.entry == *HOST_PORT_FLAG)
    }

    /// Returns the matching endpoint whose entry has the smallest key, or the flag if no endpoint
    /// matches.
    pub fn source(&self) -> &RuleSource {
        &self.source
    }

    /// Returns how the proxy treats the connection's bytes.
    pub fn connection_mode(&self) -> ConnectionMode {
        self.mode
    }

    /// Returns the ranges that every address of the destination must be in. It is empty if the
    /// policy gives none.
    pub fn allowed_ips(&self) -> &[IpNet] {
        &self.allowed_ips
    }

    /// Returns whether the destination was named without a wildcard, in which case it may resolve
    /// to an internal address.
    pub fn is_named_exactly(&self) -> bool {
        self.is_named_exactly
    }

    /// Returns whether an endpoint of the policy matches, and not only `--allow`.
    pub fn matches_policy_file(&self) -> bool {
        !self.groups.is_empty()
    }

    /// Returns whether a matching endpoint has `protocol: tcp`.
    pub fn is_tcp(&self) -> bool {
        self.endpoints().any(Endpoint::is_tcp)
    }

    /// Returns the endpoints that match the destination and the caller.
    pub(super) fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.groups
            .iter()
            .flat_map(|group| &group.endpoints)
            .map(Arc::as_ref)
    }

    /// Returns the caller's groups, followed by those of other programs.
    pub(super) fn all_groups(&self) -> impl Iterator<Item = &Arc<EndpointGroup>> {
        self.groups.iter().chain(&*self.other_binaries)
    }

    /// Returns the endpoint that handles a request for `path`, which is the caller's most specific
    /// inspected one.
    pub(super) fn select(&self, path: &str) -> Option<&Arc<Endpoint>> {
        self.groups
            .iter()
            .filter_map(|group| group.select(path))
            .min_by_key(|endpoint| endpoint.precedence())
    }

    /// Returns the endpoints that could handle a request for `path`, and that come from the profile
    /// of a credential provider instead of the policy file.
    pub(super) fn select_from_profiles(&self, path: &str) -> impl Iterator<Item = &Arc<Endpoint>> {
        self.groups
            .iter()
            .filter_map(move |group| group.select(path))
            .filter(|endpoint| endpoint.is_from_profile())
    }

    /// Returns whether any decision on this connection depends on a request's path.
    pub(super) fn matches_on_path(&self) -> bool {
        self.all_groups().any(|group| group.matches_on_path)
    }

    /// Returns the ways in which a server may interpret the target's path. If no rule depends on
    /// the path, it is not parsed and may be anything.
    pub(super) fn path_readings<'a>(
        &self,
        target: &'a Target,
    ) -> Result<PathReadings<'a>, TargetError> {
        if self.matches_on_path() {
            target.readings()
        } else {
            Ok(PathReadings::raw_only(target.path()))
        }
    }
}
