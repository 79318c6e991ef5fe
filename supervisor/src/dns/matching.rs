//! This module matches a name that a client asks about against the policy, taking search domains
//! into account.
//!
//! With the search domain `corp.example`, a client that wants `api` may ask for `api` or for
//! `api.corp.example`, and the policy may list either.

use weir_advisor::POLICY_LOCAL_HOST;
use weir_credentials::INFERENCE_HOST;
use weir_l7::Host;
use weir_policy::{HostCoverage, Policy};

/// The result of matching a name against the policy.
pub(super) enum NameMatch<'a> {
    /// The policy allows this name, which is either the one that was asked for, or that one with a
    /// search domain.
    Allowed(Host, HostCoverage<'a>),
    /// The client's resolver appended a search domain, and will reach an allowed name if it goes on
    /// searching.
    KeepSearching,
    /// The policy allows the name in none of its forms.
    Denied,
}

/// Returns whether `name` is one of the hosts that the supervisor serves itself, which need no
/// rule.
pub(super) fn is_builtin_host(name: &str) -> bool {
    name == INFERENCE_HOST || name == POLICY_LOCAL_HOST
}

/// Matches `name` against `policy`: first as it is, then with a search domain added, and then with
/// one removed.
pub(super) fn match_name<'a>(
    name: &Host,
    policy: &'a Policy,
    search_domains: &[Host],
) -> NameMatch<'a> {
    if is_builtin_host(name.as_str()) {
        return NameMatch::Allowed(name.clone(), HostCoverage::Exact);
    }
    if let Some(coverage) = policy.host_coverage(name) {
        return NameMatch::Allowed(name.clone(), coverage);
    }
    if let Some(expanded) = match_with_search_domain(name.as_str(), policy, search_domains) {
        return expanded;
    }

    for domain in search_domains {
        let Some(short) = without_domain(name, domain) else {
            continue;
        };
        if is_builtin_host(short)
            || Host::parse(short).is_ok_and(|short| policy.lists_host(&short))
            || match_with_search_domain(short, policy, search_domains).is_some()
        {
            return NameMatch::KeepSearching;
        }
    }
    NameMatch::Denied
}

/// Returns the first allowed name that is made of `short` and a search domain.
fn match_with_search_domain<'a>(
    short: &str,
    policy: &'a Policy,
    search_domains: &[Host],
) -> Option<NameMatch<'a>> {
    for domain in search_domains {
        let Ok(name) = Host::parse(&format!("{short}.{domain}")) else {
            continue;
        };
        let Some(coverage) = policy.host_coverage(&name) else {
            continue;
        };
        // A wildcard expands only a single label. Otherwise `**.corp.example` would claim every
        // name in the world.
        if coverage == HostCoverage::Exact || !short.contains('.') {
            return Some(NameMatch::Allowed(name, coverage));
        }
    }
    None
}

fn without_domain<'a>(name: &'a Host, domain: &Host) -> Option<&'a str> {
    name.as_str()
        .strip_suffix(domain.as_str())?
        .strip_suffix('.')
}
