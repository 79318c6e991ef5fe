//! What a record or an answer is about.

use std::fmt;
use std::net::SocketAddr;

use weir_audit::{Activity, Change, Program};
use weir_l7::Authority;
use weir_l7::http::Request;
use weir_policy::Reason;

use crate::Session;
use crate::hint::Command;
use crate::identity::Identity;

/// Who asked for what, as far as is known.
#[derive(Clone, Copy)]
pub(crate) struct Attempt<'a> {
    pub(crate) client: SocketAddr,
    pub(crate) programs: &'a [Program],
    pub(crate) to: Option<&'a Authority>,
    pub(crate) request: Option<&'a Request>,
    pub(crate) tls: bool,
    pub(crate) status: Option<u16>,
    /// The audit log's name for the check of its body, if it has one.
    pub(crate) inspected_by: Option<&'static str>,
    /// The rule that it broke on an endpoint that only audits.
    pub(crate) violation: Option<Reason>,
    /// A person's reason for refusing it, which is for the client and not for the log.
    pub(crate) said: Option<&'a str>,
    /// Whether the client can propose a rule at policy.local.
    pub(crate) may_propose: bool,
    /// Set once it has been sent on, if it may change something there.
    pub(crate) change: Option<Change>,
    /// The command whose flags a hint may name.
    pub(crate) command: Command,
}

impl Attempt<'_> {
    pub(crate) fn by(client: SocketAddr) -> Self {
        Self {
            client,
            programs: &[],
            to: None,
            request: None,
            tls: false,
            status: None,
            inspected_by: None,
            violation: None,
            said: None,
            may_propose: false,
            change: None,
            command: Command::default(),
        }
    }

    pub(crate) fn activity(&self) -> Activity<'_> {
        self.recorded().map_or(Activity::Open, Activity::Request)
    }

    pub(crate) fn recorded(&self) -> Option<weir_audit::Request<'_>> {
        let (method, target) = self.request.map(|request| (request.method.as_str(), &request.target))?;
        Some(weir_audit::Request { method, tls: self.tls, target, status: self.status })
    }
}

/// Such as `GET api.test:443/user from /usr/bin/curl`, and never the query.
impl fmt::Display for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.request, self.to) {
            (Some(request), Some(to)) => write!(f, "{} {to}{}", request.method.as_str(), request.target.path())?,
            (None, Some(to)) => write!(f, "{to}")?,
            (_, None) => f.write_str("a connection")?,
        }
        self.programs.first().map_or(Ok(()), |program| write!(f, " from {}", program.path.display()))
    }
}

impl Session {
    pub(crate) fn attempt<'a>(&'a self, to: Option<&'a Authority>) -> Attempt<'a> {
        let may_propose = self.shared.advisor.takes_proposals();
        Attempt {
            programs: self.programs(),
            to,
            may_propose,
            command: self.shared.command,
            ..Attempt::by(self.ends.client)
        }
    }

    /// The caller's executable, if it is known.
    pub(crate) fn program(&self) -> Option<&std::path::Path> {
        self.programs().first().map(|program| &*program.path)
    }

    pub(crate) fn programs(&self) -> &[Program] {
        self.identity.get().map_or(&[], Identity::programs)
    }
}
