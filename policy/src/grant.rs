//! Permission for one connection, and the judging of each request on it.

use std::sync::Arc;

use ipnet::IpNet;
use weir_l7::{Target, TargetError};

use crate::allow::HOST_PORT_FLAG;
use crate::bundle::{Bundle, precedence};
use crate::decision::{Decision, Reason, Source, Verdict};
use crate::endpoint::Endpoint;
use crate::rule::{Effect, Request};

/// How a connection's bytes are treated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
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
    pub(crate) source: Source,
    pub(crate) transport: Transport,
    pub(crate) allowed_ips: Arc<[IpNet]>,
    pub(crate) named_exactly: bool,
    /// The file's endpoints for this destination and this caller.
    pub(crate) bundles: Arc<[Arc<Bundle>]>,
    /// Set if `--allow` names the destination.
    pub(crate) flag: Option<Source>,
    /// The file's endpoints for other programs, where they forbid something. The flag must not get around them.
    pub(crate) bystanders: Arc<[Arc<Bundle>]>,
}

impl Grant {
    pub(crate) fn for_host_port() -> Self {
        let source = Source { entry: HOST_PORT_FLAG.into(), line: None };
        let (allowed_ips, bundles, bystanders) = Default::default();
        let flag = Some(source.clone());
        Self { source, transport: Transport::Tunnel, allowed_ips, named_exactly: true, bundles, flag, bystanders }
    }

    /// Is it `--allow-host-port` that allows it, so that it leads to this machine's loopback?
    pub fn is_host_port(&self) -> bool {
        self.flag.as_ref().is_some_and(|flag| *flag.entry == *HOST_PORT_FLAG)
    }

    /// The matching endpoint whose entry has the smallest key, or `--allow` if there is none.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// How the connection's bytes are treated.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// The ranges that every address of the destination must be in. Empty if the policy gives none.
    pub fn allowed_ips(&self) -> &[IpNet] {
        &self.allowed_ips
    }

    /// Was the destination named without a wildcard? Then it may have an internal address.
    pub fn named_exactly(&self) -> bool {
        self.named_exactly
    }

    /// Does an endpoint of the policy file match, and not only `--allow`?
    pub fn from_file(&self) -> bool {
        !self.bundles.is_empty()
    }

    /// Judges a request by its head. This allocates only to rewrite a path, to decode a query that a rule reads, or
    /// to plan an inspection.
    pub fn request(&self, method: &str, target: &Target, websocket_upgrade: bool) -> Decision {
        let decided = |(verdict, source)| Decision { verdict, source, rewritten: None, inspection: None };
        if self.transport != Transport::Inspect {
            return decided((Verdict::Allow, self.source.clone()));
        }
        let malformed = |error| decided((Verdict::Deny(Reason::Target(error)), self.source.clone()));
        let everyone = || self.bundles.iter().chain(&*self.bystanders);
        if everyone().any(|bundle| bundle.judges_query)
            && let Some(error) = target.query_pairs().find_map(Result::err)
        {
            return malformed(error);
        }
        let canonical = match everyone().any(|bundle| bundle.judges_path).then(|| target.canonical()).transpose() {
            Ok(canonical) => canonical,
            Err(error) => return malformed(error),
        };
        let path = canonical.as_ref().map_or_else(|| target.path(), |canonical| canonical.as_str());
        let request = Request { method, path, target };
        let selected = self.select(path);

        // An origin may read `%2F` as a slash, so what forbids is given that reading too.
        let mut decoded = None;
        if canonical.is_some() && path.contains("%2F") {
            if self.flag.is_none() && !selected.is_some_and(|endpoint| endpoint.handling.allow_encoded_slash) {
                let source = selected.map_or(&self.source, |endpoint| &endpoint.source);
                return decided((Verdict::Deny(Reason::Target(TargetError::EncodedSlash)), source.clone()));
            }
            decoded = Some(decode_slashes(path));
        }
        let readings = [Some(request), decoded.as_deref().map(|path| Request { path, ..request })];

        let (verdict, source) = self.judge(request, readings, selected.map(Arc::as_ref), websocket_upgrade);
        let goes_on = !matches!(verdict, Verdict::Deny(_));
        let inspection = goes_on.then(|| self.plan((path, decoded.as_deref()), selected, (verdict, &source))).flatten();
        let rewrite = goes_on && canonical.as_ref().is_some_and(|path| path.is_changed());
        Decision { verdict, source, rewritten: rewrite.then(|| target.with_path(path)), inspection }
    }

    pub(crate) fn select(&self, path: &str) -> Option<&Arc<Endpoint>> {
        self.bundles.iter().filter_map(|bundle| bundle.select(path)).min_by_key(|endpoint| precedence(endpoint))
    }

    fn judge(
        &self,
        request: Request<'_>,
        readings: [Option<Request<'_>>; 2],
        selected: Option<&Endpoint>,
        websocket_upgrade: bool,
    ) -> (Verdict, Source) {
        let readings = || readings.into_iter().flatten();
        if let Some(endpoint) = selected {
            let refuse = |reason| (Verdict::Deny(reason), endpoint.source.clone());
            if endpoint.is_websocket() && !websocket_upgrade && self.flag.is_none() {
                return refuse(Reason::UpgradeRequired);
            }
        }
        let denied = |bundles| readings().find_map(|reading| find(bundles, reading, Effect::Deny));
        // A lone endpoint treats a path outside its own as any other miss.
        let inspected = || self.bundles.iter().flat_map(|bundle| &bundle.endpoints).filter(|e| e.is_inspected());
        let lone = || self.bundles.iter().map(|bundle| bundle.inspected).sum::<usize>() == 1;
        let handler = selected.or_else(|| lone().then(|| inspected().next().map(|endpoint| &**endpoint)).flatten());

        if let Some((endpoint, source)) = denied(&self.bundles) {
            return (violation(handler.unwrap_or(endpoint), Reason::DenyRule), source);
        }
        // The body will decide, and no rule on heads can allow it in its place.
        if let Some(endpoint) = selected.filter(|endpoint| endpoint.reads_bodies() && self.flag.is_none()) {
            return (Verdict::Allow, endpoint.source.clone());
        }
        if let Some((_, source)) = selected.and_then(|_| find(&self.bundles, request, Effect::Allow)) {
            return (Verdict::Allow, source);
        }
        if let Some(flag) = &self.flag {
            let deny_rule = |(endpoint, source)| (violation(endpoint, Reason::DenyRule), source);
            return denied(&self.bystanders).map_or_else(|| (Verdict::Allow, flag.clone()), deny_rule);
        }
        let reason = if selected.is_some() { Reason::NoRule } else { Reason::NoEndpointPath };
        match handler {
            Some(endpoint) => (violation(endpoint, reason), endpoint.source.clone()),
            None => (Verdict::Deny(reason), self.source.clone()),
        }
    }
}

pub(crate) fn violation(endpoint: &Endpoint, reason: Reason) -> Verdict {
    if endpoint.handling.enforce { Verdict::Deny(reason) } else { Verdict::Audit(reason) }
}

/// The first matching rule of any bundle.
fn find<'a>(bundles: &'a [Arc<Bundle>], request: Request<'_>, effect: Effect) -> Option<(&'a Endpoint, Source)> {
    let found = bundles.iter().filter_map(|bundle| bundle.find(request, effect));
    let (endpoint, line) = found.min_by_key(|&(endpoint, line)| (&endpoint.source, line))?;
    Some((endpoint, Source { entry: endpoint.source.entry.clone(), line: Some(line) }))
}

pub(crate) fn decode_slashes(path: &str) -> String {
    let mut decoded = path.replace("%2F", "/");
    let mut previous = ' ';
    decoded.retain(|c| std::mem::replace(&mut previous, c) != '/' || c != '/');
    decoded
}
