//! This module defines the facts about a connection or a request that audit records and error
//! responses are built from.

use std::fmt;
use std::net::SocketAddr;

use weir_audit::{Activity, CallerProcess, ChangeId, RequestInfo};
use weir_l7::Authority;
use weir_l7::http::Request;
use weir_policy::DenyReason;

/// The command that started the supervisor. It determines which flags a hint may suggest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CliCommand {
    /// `weir run` has `--allow` and `--allow-host-port`.
    #[default]
    Run,
    /// `weir sandbox create` has `--allow`.
    Sandbox,
    /// `weir proxy` has neither flag.
    Proxy,
}

/// Describes who asked for what, as far as that is known when a decision is reported.
#[derive(Clone, Copy)]
pub(crate) struct AuditContext<'a> {
    pub(crate) client: SocketAddr,
    /// The calling process followed by its ancestors. The slice is empty if the caller is unknown.
    pub(crate) programs: &'a [CallerProcess],
    pub(crate) authority: Option<&'a Authority>,
    /// The request, or `None` if the decision is about a whole connection.
    pub(crate) request: Option<&'a Request>,
    pub(crate) tls: bool,
    /// The status that the client was sent.
    pub(crate) status: Option<u16>,
    /// The name under which the audit log records the check of the body, such as `l7-mcp`, if the
    /// body was inspected.
    pub(crate) inspected_by: Option<&'static str>,
    /// The rule that the request broke on an endpoint with `enforcement: audit`.
    pub(crate) violation: Option<DenyReason>,
    /// The reason that the user gave for denying the request. It is sent to the client, and is
    /// never logged.
    pub(crate) user_reason: Option<&'a str>,
    /// Whether the client can propose a rule for the user to approve, through the supervisor's API
    /// at policy.local.
    pub(crate) may_propose: bool,
    /// This is set once traffic that may change something upstream has been forwarded.
    pub(crate) change: Option<ChangeId>,
    pub(crate) command: CliCommand,
}

impl AuditContext<'_> {
    /// Creates a context in which only the client's address is known.
    pub(crate) fn new(client: SocketAddr) -> Self {
        Self {
            client,
            programs: &[],
            authority: None,
            request: None,
            tls: false,
            status: None,
            inspected_by: None,
            violation: None,
            user_reason: None,
            may_propose: false,
            change: None,
            command: CliCommand::default(),
        }
    }

    /// Returns the audit activity, which is the request if there is one and otherwise the opening
    /// of the connection.
    pub(super) fn activity(&self) -> Activity<'_> {
        self.request_info()
            .map_or(Activity::Open, Activity::Request)
    }

    /// Returns the parts of the request that the audit log records.
    pub(super) fn request_info(&self) -> Option<RequestInfo<'_>> {
        let request = self.request?;
        Some(RequestInfo {
            method: request.method.as_str(),
            tls: self.tls,
            target: &request.target,
            status: self.status,
        })
    }
}

/// Writes a description such as `GET api.test:443/user from /usr/bin/curl`. It never includes the
/// query string.
impl fmt::Display for AuditContext<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.request, self.authority) {
            (Some(request), Some(authority)) => {
                write!(
                    f,
                    "{} {authority}{}",
                    request.method.as_str(),
                    request.target.path()
                )?;
            }
            (None, Some(authority)) => write!(f, "{authority}")?,
            (_, None) => f.write_str("a connection")?,
        }
        if let Some(program) = self.programs.first() {
            write!(f, " from {}", program.path.display())?;
        }
        Ok(())
    }
}
