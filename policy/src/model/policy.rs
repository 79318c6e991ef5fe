//! A loaded policy, and its decision on a connection.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_l7::{Authority, Host};
use weir_limits::{Settings, policy};

use crate::eval::decision::{Denial, DenyReason, RuleSource};
use crate::eval::grant::{ConnectionMode, Grant};
use crate::load::{self, FilesystemSection, MiddlewareConfig};
use crate::matcher::allow_flag::AllowFlag;
use crate::matcher::binaries::{Binaries, Caller};
use crate::matcher::endpoint::Endpoint;
use crate::matcher::endpoint_group::EndpointGroup;
use crate::matcher::endpoint_index::EndpointIndex;
use crate::matcher::host_pattern::HostPattern;
use crate::syntax::diagnostic::{Diagnostic, Report, limit_message};
use crate::syntax::encoding::decode_text;

/// A policy file, checked and compiled, with whatever `--allow` adds to it.
#[derive(Debug)]
pub struct Policy {
    pub(crate) settings: Settings,
    pub(crate) filesystem: Option<FilesystemSection>,
    pub(crate) run_as: (Option<u32>, Option<u32>),
    pub(crate) middlewares: Vec<MiddlewareConfig>,
    pub(crate) binaries: Vec<Binaries>,
    pub(crate) index: EndpointIndex,
    pub(crate) allows: Vec<AllowFlag>,
    file: Box<str>,
    warnings: Vec<Diagnostic>,
}

impl Policy {
    /// Reads a policy within the operator's limits. `file` is only the name that diagnostics give it.
    pub fn parse(file: &str, bytes: &[u8], operator: &Settings) -> Result<Self, Vec<Diagnostic>> {
        let largest = operator.get(policy::FILE_BYTES);
        if bytes.len() as u64 > largest {
            return Err(vec![Diagnostic::at(
                file,
                "",
                0..0,
                limit_message("the file is too large", policy::FILE_BYTES, largest),
            )]);
        }
        let text = decode_text(file, bytes).map_err(|error| vec![error])?;
        let report = Report::new(file, &text, operator);
        let mut policy = Self::deny_all(operator);
        load::read(&mut policy, &report);
        policy.warnings = report.finish()?;
        policy.file = file.into();
        Ok(policy)
    }

    /// The policy of a run that has no file.
    pub fn deny_all(operator: &Settings) -> Self {
        Self {
            settings: operator.clone(),
            filesystem: None,
            run_as: (None, None),
            middlewares: Vec::new(),
            binaries: Vec::new(),
            index: EndpointIndex::default(),
            allows: Vec::new(),
            file: Box::default(),
            warnings: Vec::new(),
        }
    }

    /// The name that its diagnostics give its file.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// What loaded, but probably does not do what its author meant.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    /// The operator's limits, narrowed by the policy's.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Opens a destination to every program and method. The file's deny rules still win.
    pub fn add_allow_flag(&mut self, add_allow_flag: AllowFlag) {
        self.allows.push(add_allow_flag);
    }

    /// Makes each path in `binaries` that is not a glob match its link target too. `resolve` sees each path once.
    pub fn resolve_binaries(&mut self, resolve: impl Fn(&Path) -> Option<PathBuf>) {
        let mut targets = HashMap::new();
        for Binaries { paths, .. } in &mut self.binaries {
            let target = |path: &PathBuf| targets.entry(path.clone()).or_insert_with(|| resolve(path)).clone();
            let found: Vec<_> = paths.iter().filter_map(target).collect();
            paths.extend(found);
        }
    }

    /// `filesystem_policy`, if the file has one.
    pub fn filesystem(&self) -> Option<&FilesystemSection> {
        self.filesystem.as_ref()
    }

    /// The user and the group of `process`, where they are numbers.
    pub fn run_as(&self) -> (Option<u32>, Option<u32>) {
        self.run_as
    }

    /// `network_middlewares`, by ascending `order`.
    pub fn middlewares(&self) -> &[MiddlewareConfig] {
        &self.middlewares
    }

    /// Every port that is open to some host, in order.
    pub fn ports(&self) -> Vec<u16> {
        self.openings().map(|(_, port)| port).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Every `host:port` that is open to some program, in order. An endpoint without a host is `**`.
    pub fn destinations(&self) -> Vec<String> {
        self.openings().map(|(host, port)| format!("{host}:{port}")).collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn openings(&self) -> impl Iterator<Item = (&HostPattern, u16)> {
        let listed =
            self.index.hosts_by_id.iter().flat_map(|site| site.bundles.iter().map(|&(port, _)| (site.host(), port)));
        listed.chain(self.allows.iter().flat_map(|allow| allow.ports.iter().map(|&port| (&allow.host, port))))
    }

    /// Could any endpoint allow this host, on any port, to any program?
    pub fn lists_host(&self, host: &Host) -> bool {
        self.index.find(host).next().is_some() || self.allows.iter().any(|allow| allow.host.matches(host))
    }

    /// Judges a connection by its destination and its caller.
    pub fn evaluate_connection(&self, to: &Authority, caller: Caller<'_>) -> Result<Grant, Denial> {
        self.connect_beside(to, caller, None)
    }

    /// `opening` is one more `--allow`, with the name of the flag that stands behind it.
    pub(crate) fn connect_beside(
        &self,
        to: &Authority,
        caller: Caller<'_>,
        opening: Option<(&AllowFlag, &str)>,
    ) -> Result<Grant, Denial> {
        let (opened, flag_name) =
            opening.map_or((None, crate::matcher::allow_flag::ALLOW_FLAG), |(allow, flag)| (Some(allow), flag));
        if self.allows.iter().any(|allow| allow.is_host_port_for(to)) {
            return Ok(Grant::for_host_port());
        }
        let sites: Vec<_> = self.index.find(&to.host).collect();
        let (bundles, mut bystanders): (Vec<_>, Vec<_>) = (sites.iter().flat_map(|site| site.on(to.port)).cloned())
            .partition(|bundle| self.binaries[bundle.first().binaries].matches(caller));
        let flags = || self.allows.iter().chain(opened).filter(|allow| allow.host.matches(&to.host));
        let open_flags = || flags().filter(|allow| allow.ports.contains(&to.port));
        let flag = open_flags().next().map(|_| RuleSource::named(flag_name));
        let first = first_endpoint(&bundles);

        let Some(source) = first.map(|endpoint| &endpoint.source).or(flag.as_ref()).cloned() else {
            let named = sites.iter().filter(|site| site.host().as_str() != "**").map(|site| &site.first.source).min();
            let (reason, source) = match (first_endpoint(&bystanders), caller) {
                (Some(other), Caller::Unknown) => (DenyReason::CallerUnknown, Some(&other.source)),
                (Some(other), _) => (DenyReason::BinaryNotListed, Some(&other.source)),
                (None, _) if named.is_some() || flags().next().is_some() => (DenyReason::PortNotListed, named),
                (None, _) => (DenyReason::HostNotListed, None),
            };
            return Err(Denial { reason, source: source.cloned() });
        };
        if let Some(endpoint) = bundles.iter().find_map(|bundle| Some(&bundle.endpoints[bundle.unusable?])) {
            return Err(Denial { reason: DenyReason::InvalidAllowedIps, source: Some(endpoint.source.clone()) });
        }

        // Where the file allows the caller everything by itself, the flag adds nothing that others could forbid.
        let inspected = bundles.iter().any(|bundle| bundle.inspected > 0);
        bystanders.retain(|bundle| flag.is_some() && (inspected || bundles.is_empty()) && bundle.forbids());
        // Endpoints that overlap agree on being a tunnel and on `allowed_ips`, so the first speaks for all.
        let transport = match first {
            Some(endpoint) if endpoint.is_tunnel() => ConnectionMode::Tunnel,
            _ if inspected || !bystanders.is_empty() => ConnectionMode::Inspect,
            _ => ConnectionMode::Sniff,
        };
        // An endpoint without a host is for a range of addresses, and says nothing about a name that the flag opens.
        let speaks_for_host = flag.is_none() || bundles.iter().any(|bundle| bundle.first().host.as_str() != "**");
        let allowed_ips = first.filter(|_| speaks_for_host).map(|first| first.allowed_ips.clone()).unwrap_or_default();
        // A name that an agent chose may come to stand for any address, whatever it stood for when it was approved.
        let is_vouched =
            |bundle: &&Arc<EndpointGroup>| to.host.ip().is_some() || bundle.endpoints.iter().any(|e| !e.proposed);
        let patterns = bundles
            .iter()
            .filter(is_vouched)
            .map(|bundle| &bundle.first().host)
            .chain(open_flags().map(|flag| &flag.host));
        let named_exactly = patterns.into_iter().any(|host| host.exact().is_some());
        let (bundles, bystanders) = (bundles.into(), bystanders.into());
        Ok(Grant {
            source,
            transport,
            allowed_ips,
            named_exactly,
            groups: bundles,
            cli_allow: flag,
            other_binaries: bystanders,
        })
    }
}

fn first_endpoint(bundles: &[Arc<EndpointGroup>]) -> Option<&Endpoint> {
    bundles.iter().map(|bundle| bundle.first()).min_by_key(|endpoint| (endpoint.is_from_profile(), &endpoint.source))
}
