//! Connections that were accepted elsewhere, in a VM, and come with their destination and their caller.
//!
//! The guest finds the caller with a [`Witness`]. Its kernel may be lying, so the host takes that as a claim.

use std::net::SocketAddr;
use std::sync::Arc;

use weir_audit::Program;
use weir_limits::Limits;
use weir_limits::process::ANCESTORS;
use weir_net::{Io, Wire};

use crate::identity::{Identifier, Identity};
use crate::listen::{self, Door};
use crate::{Callers, Ends, Supervisor};

/// What a guest says of one connection.
pub struct Carried {
    /// What the program wanted.
    pub door: Door,
    /// The program's end, in the guest.
    pub client: SocketAddr,
    /// Who it is.
    pub caller: Testimony,
}

/// The program behind a connection.
pub struct Testimony {
    /// The caller, then its ancestors. Empty when it is unknown.
    pub programs: Vec<Program>,
    /// One of them is no longer the file that was first seen at its path.
    pub changed: bool,
}

/// Finds callers for a supervisor that cannot see them itself.
#[derive(Clone)]
pub struct Witness(Arc<Identifier>);

impl Witness {
    /// Among `callers`.
    pub fn new(callers: Callers, limits: &Limits) -> Self {
        Self(Arc::new(Identifier::new(callers, limits)))
    }

    /// Who has the `client` end of this connection.
    pub async fn testify(&self, client: SocketAddr, server: SocketAddr) -> Testimony {
        let identity = self.0.identify(Ends { client, server }).await;
        Testimony { changed: matches!(identity, Identity::Changed(_)), programs: identity.programs().into() }
    }
}

impl Supervisor {
    /// Serves the streams that `accept` gives, as it does connections of its own.
    pub async fn serve_carried<S: Io>(&self, mut accept: impl AsyncFnMut() -> (S, Carried)) -> ! {
        loop {
            let (stream, Carried { door, client, caller }) = accept().await;
            let identity = self.0.identifier.as_ref().map(|_| caller.believed(&self.0.limits));
            let (wire, ends) = (Wire::new(stream, &self.0.buffers), Ends { client, server: client });
            listen::spawn(&self.0, wire, (ends, identity), door);
            // Lets the new task take its place or be shed.
            tokio::task::yield_now().await;
        }
    }

    /// The table of fake addresses, as lines of text. A guest's saved memory may hold any of those addresses.
    pub fn stand_ins(&self) -> Vec<String> {
        self.0.stand_ins.snapshot()
    }

    /// Gives each name the address that it had. Only for a supervisor that has answered no query yet.
    pub fn restore_stand_ins(&self, lines: &[String]) {
        // The names after a damaged line lose their addresses, and connections to those are refused.
        let _ = self.0.stand_ins.restore(lines.iter().map(String::as_str));
    }
}

impl Testimony {
    /// What no witness would say leaves the caller unknown.
    fn believed(mut self, limits: &Limits) -> Identity {
        if limits.check(ANCESTORS, self.programs.len().saturating_sub(1)).is_err() {
            self.programs.truncate(limits.size(ANCESTORS) + 1);
        }
        let is_sound = |Program { path, sha256, .. }: &Program| {
            path.is_absolute() && sha256.len() == 64 && sha256.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        match self.programs {
            programs if programs.is_empty() || !programs.iter().all(is_sound) => Identity::Unknown,
            programs if self.changed => Identity::Changed(programs),
            programs => Identity::Observed(programs),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn a_guest_is_believed_only_within_what_a_witness_could_say() {
        let believed = |count, path: &str, sha256: String| {
            let program = Program { pid: 7, path: Path::new(path).into(), sha256: sha256.into() };
            Testimony { programs: vec![program; count], changed: false }.believed(&Limits::default()).programs().len()
        };
        assert_eq!([0, 1, 65, 66].map(|count| believed(count, "/bin/sh", "a".repeat(64))), [0, 1, 65, 65]);
        assert_eq!([believed(1, "sh", "a".repeat(64)), believed(1, "/bin/sh", "\n".repeat(64))], [0, 0]);
    }
}
