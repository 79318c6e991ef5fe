//! This module serves connections that were accepted inside a VM, and that arrive with their
//! destination and caller.
//!
//! The guest identifies each caller with a [`CallerResolver`]. The guest's kernel may be
//! compromised, so the host validates what it reports.

use std::net::SocketAddr;
use std::sync::Arc;

use weir_audit::CallerProcess;
use weir_limits::Limits;
use weir_limits::process::ANCESTORS;
use weir_net::{AsyncTransport, BufferedStream};

use super::listener::{AcceptedConnection, Acceptor, ListenerKind};
use crate::caller::{CallerIdentifier, CallerIdentity, CallerSource, SocketAddrs};

const SHA256_HEX_DIGITS: usize = 64;

/// The guest's description of one connection.
pub struct GuestConnection {
    /// The listener in the guest on which the connection arrived.
    pub listener: ListenerKind,
    /// The client's address in the guest.
    pub client: SocketAddr,
    /// The process that opened the connection.
    pub caller: ReportedCaller,
}

/// The process behind a connection, as the guest reports it.
pub struct ReportedCaller {
    /// The calling process followed by its ancestors. The list is empty if the caller is unknown.
    pub programs: Vec<CallerProcess>,
    /// Whether one of their executables is no longer the file that was first seen at its path.
    pub changed: bool,
}

/// Identifies callers inside a guest, for a supervisor on the host that cannot see them.
#[derive(Clone)]
pub struct CallerResolver(Arc<CallerIdentifier>);

impl CallerResolver {
    /// Creates a resolver that searches the sockets and processes of `source`.
    pub fn new(source: CallerSource, limits: &Limits) -> Self {
        Self(Arc::new(CallerIdentifier::new(source, limits)))
    }

    /// Identifies the process that owns the `client` end of a connection to `server`.
    pub async fn resolve(&self, client: SocketAddr, server: SocketAddr) -> ReportedCaller {
        let identity = self.0.identify(SocketAddrs { client, server }).await;
        ReportedCaller {
            programs: identity.programs().into(),
            changed: matches!(identity, CallerIdentity::Changed(_)),
        }
    }
}

impl ReportedCaller {
    /// Truncates an overlong list of ancestors, and treats a malformed report as an unknown caller.
    fn validate(self, limits: &Limits) -> CallerIdentity {
        let Self {
            mut programs,
            changed,
        } = self;
        let ancestors = programs.len().saturating_sub(1);
        if limits.check(ANCESTORS, ancestors).is_err() {
            programs.truncate(limits.size(ANCESTORS) + 1);
        }

        if programs.is_empty() || !programs.iter().all(is_well_formed) {
            CallerIdentity::Unknown
        } else if changed {
            CallerIdentity::Changed(programs)
        } else {
            CallerIdentity::Observed(programs)
        }
    }
}

fn is_well_formed(program: &CallerProcess) -> bool {
    let CallerProcess { path, sha256, .. } = program;
    path.is_absolute()
        && sha256.len() == SHA256_HEX_DIGITS
        && sha256.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Serves the streams that `accept` returns in the same way as the supervisor's own connections.
pub(crate) async fn serve<S: AsyncTransport>(
    acceptor: &Arc<Acceptor>,
    mut accept: impl AsyncFnMut() -> (S, GuestConnection),
) -> ! {
    let resources = &acceptor.sessions.resources;
    let identifies_callers = acceptor.sessions.identifier.is_some();
    let mut backlog = acceptor.admission.tracker.watch_backlog();
    loop {
        let (
            stream,
            GuestConnection {
                listener,
                client,
                caller,
            },
        ) = backlog.accept(accept()).await;
        let connection = AcceptedConnection {
            stream: BufferedStream::new(stream, &resources.buffers),
            listener,
            // The server's address is needed only to identify the caller, which the guest has
            // already done.
            addrs: SocketAddrs {
                client,
                server: client,
            },
            identity: if identifies_callers {
                Some(caller.validate(&resources.limits))
            } else {
                None
            },
        };
        acceptor.spawn(connection).await;
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// Returns how many programs remain of a report that lists the same program `count` times.
    fn validated_count(count: usize, path: &str, sha256: &str) -> usize {
        let program = CallerProcess {
            pid: 7,
            path: Path::new(path).into(),
            sha256: sha256.into(),
        };
        let report = ReportedCaller {
            programs: vec![program; count],
            changed: false,
        };
        report.validate(&Limits::default()).programs().len()
    }

    #[test]
    fn a_reported_caller_is_truncated_or_treated_as_unknown() {
        // By default a report may list the caller and 64 ancestors.
        let sha256 = "a".repeat(64);
        assert_eq!(
            [0, 1, 65, 66].map(|count| validated_count(count, "/bin/sh", &sha256)),
            [0, 1, 65, 65]
        );
        assert_eq!(validated_count(1, "sh", &sha256), 0);
        assert_eq!(validated_count(1, "/bin/sh", &"\n".repeat(64)), 0);
    }
}
