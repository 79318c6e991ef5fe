//! Permission for one connection, and the judging of each request on it.

use std::sync::Arc;

use ipnet::IpNet;
use weir_l7::{PathReadings, Target, TargetError};

use crate::eval::decision::{Decision, DenyReason, RuleSource, Verdict};
use crate::matcher::allow_flag::HOST_PORT_FLAG;
use crate::matcher::endpoint::Endpoint;
use crate::matcher::endpoint_group::{EndpointGroup, precedence};
use crate::matcher::rule::{Effect, Request};

/// How a connection's bytes are treated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionMode {
    /// Relayed untouched: `tls: skip` or `protocol: tcp`.
    Tunnel,
    /// No rules apply. HTTP is parsed so that it can be audited, and anything else is relayed.
    Sniff,
    /// Rules apply, so anything but HTTP is refused.
    Inspect,
}

/// Permission for one caller to reach one destination. It keeps the rules that it needs, and not the policy.
#[derive(Clone, Debug)]
pub struct Grant {
    pub(crate) source: RuleSource,
    pub(crate) transport: ConnectionMode,
    pub(crate) allowed_ips: Arc<[IpNet]>,
    pub(crate) named_exactly: bool,
    /// The file's endpoints for this destination and this caller.
    pub(crate) groups: Arc<[Arc<EndpointGroup>]>,
    /// Set if `--allow` names the destination.
    pub(crate) cli_allow: Option<RuleSource>,
    /// The file's endpoints for other programs, where they forbid something. The flag must not get around them.
    pub(crate) other_binaries: Arc<[Arc<EndpointGroup>]>,
}

impl Grant {
    pub(crate) fn for_host_port() -> Self {
        let source = RuleSource::named(HOST_PORT_FLAG);
        let (allowed_ips, bundles, bystanders) = Default::default();
        let flag = Some(source.clone());
        Self {
            source,
            transport: ConnectionMode::Tunnel,
            allowed_ips,
            named_exactly: true,
            groups: bundles,
            cli_allow: flag,
            other_binaries: bystanders,
        }
    }

    /// Is it `--allow-host-port` that allows it, so that it leads to this machine's loopback?
    pub fn is_host_port(&self) -> bool {
        self.cli_allow.as_ref().is_some_and(|flag| *flag.entry == *HOST_PORT_FLAG)
    }

    /// The matching endpoint whose entry has the smallest key, or `--allow` if there is none.
    pub fn source(&self) -> &RuleSource {
        &self.source
    }

    /// How the connection's bytes are treated.
    pub fn connection_mode(&self) -> ConnectionMode {
        self.transport
    }

    /// The ranges that every address of the destination must be in. Empty if the policy gives none.
    pub fn allowed_ips(&self) -> &[IpNet] {
        &self.allowed_ips
    }

    /// Was the destination named without a wildcard? Then it may have an internal address.
    pub fn is_named_exactly(&self) -> bool {
        self.named_exactly
    }

    /// Does an endpoint of the policy file match, and not only `--allow`?
    pub fn matches_policy_file(&self) -> bool {
        !self.groups.is_empty()
    }

    /// Judges a request by its head, under every reading of its path. This allocates only for a path that has
    /// several, to decode a query that a rule reads, or to plan an inspection.
    pub fn evaluate_request(&self, method: &str, target: &Target, websocket_upgrade: bool) -> Decision {
        if self.transport != ConnectionMode::Inspect {
            return Decision::new(Verdict::Allow, self.source.clone());
        }
        self.inspect_head(method, target, websocket_upgrade)
            .unwrap_or_else(|error| Decision::new(Verdict::Deny(DenyReason::InvalidTarget(error)), self.source.clone()))
    }

    fn inspect_head(&self, method: &str, target: &Target, websocket_upgrade: bool) -> Result<Decision, TargetError> {
        let everyone = || self.groups.iter().chain(&*self.other_binaries);
        if everyone().any(|bundle| bundle.judges_query) {
            target.query_pairs().try_for_each(|pair| pair.map(drop))?;
        }
        let judges_path = self.judges_path();
        let resolved = if judges_path { target.without_dot_segments()? } else { None };
        let target = resolved.as_ref().unwrap_or(target);
        let readings = self.readings(target)?;

        let selected = self.select(readings.raw());
        if self.cli_allow.is_none() {
            let source = selected.map_or(&self.source, |endpoint| &endpoint.source);
            let refuse = |error| Ok(Decision::new(Verdict::Deny(DenyReason::InvalidTarget(error)), source.clone()));
            if judges_path && readings.raw().contains("%2F") && !self.accepts_encoded_slash(readings.raw(), selected) {
                return refuse(TargetError::EncodedSlash);
            }
            if !self.selects_alike(&readings, selected) {
                return refuse(TargetError::AmbiguousEndpoint);
            }
        }

        let request = Request { method, path: readings.raw(), target };
        let (verdict, source) = self.judge(request, &readings, selected.map(Arc::as_ref), websocket_upgrade);
        if matches!(verdict, Verdict::Deny(_)) {
            return Ok(Decision::new(verdict, source));
        }
        let inspection = self.plan(readings, selected, verdict, &source)?;
        Ok(Decision { verdict, source, rewritten_target: resolved, inspection })
    }

    fn judges_path(&self) -> bool {
        self.groups.iter().chain(&*self.other_binaries).any(|bundle| bundle.judges_path)
    }

    /// The readings of a path that rules judge. Any other path is not read at all, so it may be anything.
    pub(crate) fn readings<'a>(&self, target: &'a Target) -> Result<PathReadings<'a>, TargetError> {
        if self.judges_path() { target.readings() } else { Ok(PathReadings::raw_only(target.path())) }
    }

    /// An endpoint that adds rules to a profile's need not say again that the server keeps `%2F` within a segment.
    fn accepts_encoded_slash(&self, path: &str, selected: Option<&Arc<Endpoint>>) -> bool {
        let of_profiles = self.groups.iter().filter_map(|bundle| bundle.select(path)).filter(|it| it.is_from_profile());
        selected.into_iter().chain(of_profiles).any(|endpoint| endpoint.handling.allow_encoded_slash)
    }

    /// Whether every reading is handled by `selected`, which handles the raw one. A reading that takes `%2F` for a
    /// slash may select another endpoint, provided that it has no rules on bodies or messages to get around.
    pub(crate) fn selects_alike(&self, readings: &PathReadings<'_>, selected: Option<&Arc<Endpoint>>) -> bool {
        let segmented = readings.for_allow_rules().count();
        readings.all().enumerate().skip(1).all(|(position, path)| {
            let other = self.select(path);
            other.map(Arc::as_ptr) == selected.map(Arc::as_ptr)
                || (position >= segmented && !other.is_some_and(|it| it.reads_bodies() || it.is_websocket()))
        })
    }

    pub(crate) fn select(&self, path: &str) -> Option<&Arc<Endpoint>> {
        self.groups.iter().filter_map(|bundle| bundle.select(path)).min_by_key(|endpoint| precedence(endpoint))
    }

    fn judge(
        &self,
        request: Request<'_>,
        readings: &PathReadings<'_>,
        selected: Option<&Endpoint>,
        websocket_upgrade: bool,
    ) -> (Verdict, RuleSource) {
        if let Some(endpoint) = selected {
            let refuse = |reason| (Verdict::Deny(reason), endpoint.source.clone());
            if endpoint.is_websocket() && !websocket_upgrade && self.cli_allow.is_none() {
                return refuse(DenyReason::UpgradeRequired);
            }
        }
        let denied = |bundles| readings.all().find_map(|path| find(bundles, Request { path, ..request }, Effect::Deny));
        // A lone endpoint treats a path outside its own as any other miss.
        let inspected = || self.groups.iter().flat_map(|bundle| &bundle.endpoints).filter(|e| e.is_inspected());
        let lone = || self.groups.iter().map(|bundle| bundle.inspected).sum::<usize>() == 1;
        let handler = selected.or_else(|| lone().then(|| inspected().next().map(|endpoint| &**endpoint)).flatten());

        if let Some((endpoint, source)) = denied(&self.groups) {
            return (violation(handler.unwrap_or(endpoint), DenyReason::DenyRule), source);
        }
        // The body will decide, and no rule on heads can allow it in its place.
        if let Some(endpoint) = selected.filter(|endpoint| endpoint.reads_bodies() && self.cli_allow.is_none()) {
            return (Verdict::Allow, endpoint.source.clone());
        }
        let mut allows =
            readings.for_allow_rules().map(|path| find(&self.groups, Request { path, ..request }, Effect::Allow));
        if selected.is_some()
            && let Some(Some((_, source))) = allows.next()
            && allows.all(|rule| rule.is_some())
        {
            return (Verdict::Allow, source);
        }
        if let Some(flag) = &self.cli_allow {
            let deny_rule = |(endpoint, source)| (violation(endpoint, DenyReason::DenyRule), source);
            return denied(&self.other_binaries).map_or_else(|| (Verdict::Allow, flag.clone()), deny_rule);
        }
        let reason = if selected.is_some() { DenyReason::NoRule } else { DenyReason::NoEndpointPath };
        match handler {
            Some(endpoint) => (violation(endpoint, reason), endpoint.source.clone()),
            None => (Verdict::Deny(reason), self.source.clone()),
        }
    }
}

pub(crate) fn violation(endpoint: &Endpoint, reason: DenyReason) -> Verdict {
    if endpoint.handling.enforce { Verdict::Deny(reason) } else { Verdict::Audit(reason) }
}

/// The first matching rule of any bundle.
fn find<'a>(
    bundles: &'a [Arc<EndpointGroup>],
    request: Request<'_>,
    effect: Effect,
) -> Option<(&'a Endpoint, RuleSource)> {
    let found = bundles.iter().filter_map(|bundle| bundle.find(request, effect));
    let (endpoint, line) = found.min_by_key(|&(endpoint, line)| (&endpoint.source, line))?;
    Some((endpoint, endpoint.source.at_line(line)))
}
