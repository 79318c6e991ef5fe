//! This module defines the values that go into and come out of the table of fake IPs.

use std::net::Ipv4Addr;
use std::sync::Arc;

use weir_l7::Host;

/// The wildcard that allows a name, or `None` for a name that the policy lists exactly.
pub(crate) type WildcardPattern = Option<Arc<str>>;

/// The fake IP of an allowed name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AssignedIp {
    /// The address.
    pub(crate) address: Ipv4Addr,
    /// The address is not in the journal yet, so the table must be saved before a client is given
    /// it.
    pub(crate) is_unsaved: bool,
}

/// What an address that a client connected to stands for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum FakeIpLookup {
    /// The address belongs to this name, and has never belonged to another.
    Name(Host),
    /// The address belongs to this denied name, but may have belonged to another before. The name
    /// may be used only to explain the denial.
    Ambiguous(Host),
    /// The address is a fake IP that no name has now.
    Stale,
    /// The address is not a fake IP, so the client means that very address.
    Literal,
}
