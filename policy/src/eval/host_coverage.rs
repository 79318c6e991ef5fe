//! This module says whether a policy names a host exactly or through a pattern. The sandbox's DNS
//! server uses that to decide which queries it may forward.

use weir_l7::Host;

use crate::model::policy::Policy;

/// The most specific way in which a policy covers a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostCoverage<'a> {
    /// An endpoint or a flag names exactly this host.
    Exact,
    /// Only patterns match the host, and this is the longest of them. An endpoint without a host
    /// has the pattern `**`.
    Pattern(&'a str),
}

impl Policy {
    /// Returns how the policy covers `host`, on any port and for any program, or `None` if it does
    /// not.
    pub fn host_coverage(&self, host: &Host) -> Option<HostCoverage<'_>> {
        let from_flags = self
            .allow_flags
            .iter()
            .map(|flag| &flag.host)
            .filter(|pattern| pattern.matches(host));
        let patterns = self
            .index
            .find(host)
            .map(|endpoints| endpoints.pattern())
            .chain(from_flags);
        let most_specific =
            patterns.max_by_key(|pattern| (pattern.exact().is_some(), pattern.as_str().len()))?;
        Some(match most_specific.exact() {
            Some(_) => HostCoverage::Exact,
            None => HostCoverage::Pattern(most_specific.as_str()),
        })
    }
}
