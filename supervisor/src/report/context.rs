//! What a record or an answer is about.

use std::fmt;
use std::net::SocketAddr;

use weir_audit::{Activity, CallerProcess, ChangeId};
use weir_l7::Authority;
use weir_l7::http::Request;
use weir_policy::DenyReason;

use crate::ClientSession;
use crate::caller::CallerIdentity;
use crate::hint::CliCommand;

/// Who asked for what, as far as is known.
#[derive(Clone, Copy)]
pub(crate) struct AuditContext<'a> {
    pub(crate) client: SocketAddr,
    pub(crate) programs: &'a [CallerProcess],
    pub(crate) to: Option<&'a Authority>,
    pub(crate) request: Option<&'a Request>,
    pub(crate) tls: bool,
    pub(crate) status: Option<u16>,
    /// The audit log's name for the check of its body, if it has one.
    pub(crate) inspected_by: Option<&'static str>,
    /// The rule that it broke on an endpoint that only audits.
    pub(crate) violation: Option<DenyReason>,
    /// A person's reason for refusing it, which is for the client and not for the log.
    pub(crate) said: Option<&'a str>,
    /// Whether the client can propose a rule at policy.local.
    pub(crate) may_propose: bool,
    /// Set once it has been sent on, if it may change something there.
    pub(crate) change: Option<ChangeId>,
    /// The command whose flags a hint may name.
    pub(crate) command: CliCommand,
}

impl AuditContext<'_> {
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
            command: CliCommand::default(),
        }
    }

    pub(crate) fn activity(&self) -> Activity<'_> {
        self.recorded().map_or(Activity::Open, Activity::Request)
    }

    pub(crate) fn recorded(&self) -> Option<weir_audit::RequestInfo<'_>> {
        let (method, target) = self.request.map(|request| (request.method.as_str(), &request.target))?;
        Some(weir_audit::RequestInfo { method, tls: self.tls, target, status: self.status })
    }
}

/// Such as `GET api.test:443/user from /usr/bin/curl`, and never the query.
impl fmt::Display for AuditContext<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.request, self.to) {
            (Some(request), Some(to)) => write!(f, "{} {to}{}", request.method.as_str(), request.target.path())?,
            (None, Some(to)) => write!(f, "{to}")?,
            (_, None) => f.write_str("a connection")?,
        }
        self.programs.first().map_or(Ok(()), |program| write!(f, " from {}", program.path.display()))
    }
}

impl ClientSession {
    pub(crate) fn attempt<'a>(&'a self, to: Option<&'a Authority>) -> AuditContext<'a> {
        let may_propose = self.shared.advisor.accepts_proposals();
        AuditContext {
            programs: self.programs(),
            to,
            may_propose,
            command: self.shared.command,
            ..AuditContext::by(self.addrs.client)
        }
    }

    /// The caller's executable, if it is known.
    pub(crate) fn program(&self) -> Option<&std::path::Path> {
        self.programs().first().map(|program| &*program.path)
    }

    pub(crate) fn programs(&self) -> &[CallerProcess] {
        self.identity.get().map_or(&[], CallerIdentity::programs)
    }
}
