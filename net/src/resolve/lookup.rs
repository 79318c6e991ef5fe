//! This module defines the interface to a source of DNS answers, which tests replace with a mock.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use weir_l7::Host;
use weir_l7::dns::{DnsReply, RecordType};

use crate::dial::BoxedFuture;
use crate::error::DestinationError;

/// A source of DNS answers. The caller of each method enforces the timeout.
pub trait DnsLookup: Send + Sync + 'static {
    /// Returns the addresses of `host`, or `None` if it does not resolve.
    fn lookup<'a>(&'a self, host: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>>;

    /// Returns the SRV or TXT records of a name.
    fn records<'a>(
        &'a self,
        _name: &'a Host,
        _record_type: RecordType,
    ) -> BoxedFuture<'a, DnsReply> {
        Box::pin(async { DnsReply::EMPTY })
    }

    /// Brings the source's configuration up to date, and returns a version that changes whenever
    /// that does.
    fn refresh(&self) -> BoxedFuture<'_, Result<u64, DestinationError>> {
        Box::pin(async { Ok(0) })
    }

    /// Returns the domains that are appended to a short name, as of the last refresh.
    fn search_domains(&self) -> Arc<[Host]> {
        Arc::default()
    }
}

/// The addresses that a name resolved to.
#[derive(Clone, Debug)]
pub struct ResolvedAddresses {
    /// The addresses, in the order in which to try them.
    pub addresses: Vec<IpAddr>,
    /// The time for which they may be cached.
    pub ttl: Duration,
}
