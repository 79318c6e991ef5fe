//! Making a decision seen: in the audit log, the counters and the summary at exit.

use std::fmt;
use std::net::SocketAddr;

use weir_audit::{Activity, Denial, Outcome, Program, Record, Rule};
use weir_l7::Authority;
use weir_l7::http::Request;
use weir_net::TlsError;
use weir_policy::{Reason, Source};

use crate::identity::Identity;
use crate::refusal::{Cause, Refusal};
use crate::{Session, Shared, answer};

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
        }
    }

    fn activity(&self) -> Activity<'_> {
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
        Attempt { programs: self.programs(), to, may_propose, ..Attempt::by(self.ends.client) }
    }

    /// The caller's executable, if it is known.
    pub(crate) fn program(&self) -> Option<&std::path::Path> {
        self.programs().first().map(|program| &*program.path)
    }

    pub(crate) fn programs(&self) -> &[Program] {
        self.identity.get().map_or(&[], Identity::programs)
    }
}

impl Shared {
    pub(crate) fn allowed(&self, attempt: &Attempt<'_>, source: &Source, violation: Option<Reason>) {
        let engine = if attempt.request.is_some() { attempt.inspected_by.unwrap_or("l7") } else { "opa" };
        self.record(&Record {
            activity: attempt.activity(),
            outcome: if violation.is_some() { Outcome::Violation } else { Outcome::Allowed },
            source: attempt.client,
            destination: attempt.to,
            programs: attempt.programs,
            rule: rule(Some(source), engine),
            cause: violation.as_ref().map(|reason| reason as _),
            limit: None,
        });
    }

    pub(crate) fn refused(&self, attempt: &Attempt<'_>, refusal: &Refusal) {
        self.stopped(attempt, attempt.activity(), refusal);
    }

    /// For a connection that was allowed, and has a record of that already.
    pub(crate) fn cut(&self, attempt: &Attempt<'_>, refusal: &Refusal) {
        self.stopped(attempt, Activity::Reset, refusal);
    }

    fn stopped(&self, attempt: &Attempt<'_>, activity: Activity<'_>, refusal: &Refusal) {
        let (cause, class) = (refusal.cause, refusal.cause.class());
        let logged = refusal.stop.as_ref().map_or(&cause as &dyn fmt::Display, |stop| stop);
        // However it ended, a violation stays on record.
        let both = attempt.violation.map(|violation| format!("{violation}; then {logged}"));
        self.record(&Record {
            activity,
            outcome: if both.is_some() && class.outcome == Outcome::Failed {
                Outcome::Violation
            } else {
                class.outcome
            },
            source: attempt.client,
            destination: attempt.to,
            programs: attempt.programs,
            rule: rule(
                refusal.source.as_ref(),
                attempt.inspected_by.filter(|_| class.engine == "l7").unwrap_or(class.engine),
            ),
            cause: Some(both.as_ref().map_or(logged, |both| both)),
            limit: cause.exceeded().map(|exceeded| exceeded.limit()),
        });
        // Peers come and go, and their clients say so. Listed is what weir did, or what only weir could see.
        let verb = match (class.outcome, cause) {
            (_, Cause::Departed(_)) => return,
            (_, Cause::Policy(Reason::HostNotListed | Reason::NoRule))
                if attempt.to.is_some_and(|to| self.summary.fold(to.host.as_str())) =>
            {
                return;
            }
            (_, Cause::Client(_)) if class.status == 408 => "ended",
            (Outcome::Denied | Outcome::Suspicious, _) => "denied",
            (_, Cause::Address(_) | Cause::Dial(_) | Cause::ToolList(_) | Cause::Handshake(TlsError::Rejected)) => {
                "could not carry"
            }
            (_, Cause::Credentials(_) | Cause::Model(_)) => "could not carry",
            _ if cause.exceeded().is_some() => "ended",
            _ => return,
        };
        let remedy = answer::remedy(attempt, refusal);
        self.summary.add(&Denial { attempt: format!("{verb} {attempt}"), reason: refusal.explained(), remedy });
    }

    pub(crate) fn record(&self, record: &Record<'_>) {
        self.counters.count(record);
        self.advisor.watch(record);
        if let Some(log) = &self.log {
            log.record(record);
        }
    }
}

fn rule<'a>(source: Option<&'a Source>, engine: &'static str) -> Rule<'a> {
    Rule { entry: source.map(|source| &*source.entry), line: source.and_then(|source| source.line), engine }
}
