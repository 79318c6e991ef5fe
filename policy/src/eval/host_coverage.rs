//! How a policy comes to cover a host, which decides what the sandbox's name server may do for it.

use weir_l7::Host;

use crate::model::policy::Policy;

/// The narrowest way in which a policy covers a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostCoverage<'a> {
    /// An endpoint or a flag names this very host.
    Exact,
    /// Only patterns match it, of which this is the longest. An endpoint without a host is `**`.
    Pattern(&'a str),
}

impl Policy {
    /// How `host` is covered, on any port and for any program, if it is.
    pub fn host_coverage(&self, host: &Host) -> Option<HostCoverage<'_>> {
        let flags = self.allows.iter().map(|allow| &allow.host).filter(|pattern| pattern.matches(host));
        let patterns = self.index.find(host).map(|site| site.host()).chain(flags);
        let narrowest = patterns.max_by_key(|pattern| (pattern.exact().is_some(), pattern.as_str().len()))?;
        Some(if narrowest.exact().is_some() { HostCoverage::Exact } else { HostCoverage::Pattern(narrowest.as_str()) })
    }
}
