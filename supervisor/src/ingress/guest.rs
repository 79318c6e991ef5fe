//! Connections that were accepted elsewhere, in a VM, and come with their destination and their caller.
//!
//! The guest finds the caller with a [`CallerResolver`]. Its kernel may be lying, so the host takes that as a claim.

use std::net::SocketAddr;
use std::sync::Arc;

use weir_audit::CallerProcess;
use weir_limits::Limits;
use weir_limits::process::ANCESTORS;
use weir_net::{AsyncTransport, BufferedStream};

use crate::caller::{CallerIdentifier, CallerIdentity};
use crate::listen::{self, ListenerKind};
use crate::{CallerSource, SocketAddrs, Supervisor};

/// What a guest says of one connection.
pub struct GuestConnection {
    /// What the program wanted.
    pub listener: ListenerKind,
    /// The program's end, in the guest.
    pub client: SocketAddr,
    /// Who it is.
    pub caller: ReportedCaller,
}

/// The program behind a connection.
pub struct ReportedCaller {
    /// The caller, then its ancestors. Empty when it is unknown.
    pub programs: Vec<CallerProcess>,
    /// One of them is no longer the file that was first seen at its path.
    pub changed: bool,
}

/// Finds callers for a supervisor that cannot see them itself.
#[derive(Clone)]
pub struct CallerResolver(Arc<CallerIdentifier>);

impl CallerResolver {
    /// Among `callers`.
    pub fn new(callers: CallerSource, limits: &Limits) -> Self {
        Self(Arc::new(CallerIdentifier::new(callers, limits)))
    }

    /// Who has the `client` end of this connection.
    pub async fn resolve(&self, client: SocketAddr, server: SocketAddr) -> ReportedCaller {
        let identity = self.0.identify(SocketAddrs { client, server }).await;
        ReportedCaller { changed: matches!(identity, CallerIdentity::Changed(_)), programs: identity.programs().into() }
    }
}

impl Supervisor {
    /// Serves the streams that `accept` gives, as it does connections of its own.
    pub async fn serve_guest<S: AsyncTransport>(&self, mut accept: impl AsyncFnMut() -> (S, GuestConnection)) -> ! {
        loop {
            let (stream, GuestConnection { listener: door, client, caller }) = accept().await;
            let identity = self.0.identifier.as_ref().map(|_| caller.validate(&self.0.limits));
            let (wire, ends) = (BufferedStream::new(stream, &self.0.buffers), SocketAddrs { client, server: client });
            listen::spawn(&self.0, wire, (ends, identity), door);
            // Lets the new task take its place or be shed.
            tokio::task::yield_now().await;
        }
    }

    /// The table of fake addresses, as lines of text. A guest's saved memory may hold any of those addresses.
    pub fn fake_ip_snapshot(&self) -> Vec<String> {
        self.0.fake_ips.snapshot()
    }

    /// Gives each name the address that it had. Only for a supervisor that has answered no query yet.
    pub fn restore_fake_ips(&self, lines: &[String]) {
        // The names after a damaged line lose their addresses, and connections to those are refused.
        let _ = self.0.fake_ips.restore(lines.iter().map(String::as_str));
    }
}

impl ReportedCaller {
    /// What no witness would say leaves the caller unknown.
    fn validate(mut self, limits: &Limits) -> CallerIdentity {
        if limits.check(ANCESTORS, self.programs.len().saturating_sub(1)).is_err() {
            self.programs.truncate(limits.size(ANCESTORS) + 1);
        }
        let is_sound = |CallerProcess { path, sha256, .. }: &CallerProcess| {
            path.is_absolute() && sha256.len() == 64 && sha256.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        match self.programs {
            programs if programs.is_empty() || !programs.iter().all(is_sound) => CallerIdentity::Unknown,
            programs if self.changed => CallerIdentity::Changed(programs),
            programs => CallerIdentity::Observed(programs),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn a_reported_caller_is_truncated_or_treated_as_unknown() {
        let validate = |count, path: &str, sha256: String| {
            let program = CallerProcess { pid: 7, path: Path::new(path).into(), sha256: sha256.into() };
            ReportedCaller { programs: vec![program; count], changed: false }
                .validate(&Limits::default())
                .programs()
                .len()
        };
        assert_eq!([0, 1, 65, 66].map(|count| validate(count, "/bin/sh", "a".repeat(64))), [0, 1, 65, 65]);
        assert_eq!([validate(1, "sh", "a".repeat(64)), validate(1, "/bin/sh", "\n".repeat(64))], [0, 0]);
    }
}
