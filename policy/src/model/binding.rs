//! A binding is the set of hosts, ports and paths to which a credential may be sent.

use std::cmp::Reverse;

use weir_l7::{Authority, PathReadings};

use crate::matcher::endpoint::{Endpoint, PathScope};
use crate::matcher::host_pattern::HostPattern;

/// The hosts, ports and paths to which a secret may be sent.
#[derive(Clone, Debug)]
pub struct Binding {
    pub(crate) host: HostPattern,
    pub(crate) ports: Vec<u16>,
    /// Restricts the paths. `None` covers every path.
    pub(crate) scope: Option<Box<PathScope>>,
}

impl Binding {
    /// Creates the binding that covers the same requests as `endpoint`.
    pub(crate) fn for_endpoint(endpoint: &Endpoint) -> Self {
        Self {
            host: endpoint.host.clone(),
            ports: endpoint.ports.clone(),
            scope: endpoint.scope.clone(),
        }
    }

    /// Returns whether the binding covers this host and port, on at least one path.
    pub fn matches_authority(&self, destination: &Authority) -> bool {
        self.ports.contains(&destination.port) && self.host.matches(&destination.host)
    }

    /// Returns the host, or the pattern of hosts.
    pub fn host_pattern(&self) -> &str {
        self.host.as_str()
    }

    /// Returns whether the binding covers only some paths.
    pub fn has_path(&self) -> bool {
        self.scope.is_some()
    }

    /// Returns whether the binding covers every reading of a path, that is, every way in which a
    /// server may interpret it.
    pub fn covers_path(&self, path: &PathReadings<'_>) -> bool {
        self.scope
            .as_ref()
            .is_none_or(|scope| path.all().all(|reading| scope.selector.matches(reading)))
    }

    /// Returns a key that is greater for the more specific of two bindings that match a request.
    pub fn specificity(&self) -> impl Ord + Copy + use<> {
        let host = self.host.as_str();
        let path = self.scope.as_ref().map_or("", |scope| &scope.text);
        let literal_bytes = host
            .bytes()
            .chain(path.bytes())
            .filter(|&byte| byte != b'*')
            .count();
        (
            self.has_path(),
            literal_bytes,
            Reverse(host.matches('*').count()),
        )
    }

    /// Returns false only if the binding shares no host and port with these.
    pub(crate) fn may_overlap(&self, host: &HostPattern, ports: &[u16]) -> bool {
        self.ports.iter().any(|port| ports.contains(port)) && self.host.may_overlap(host)
    }
}
