//! Making a decision seen: in the audit log, the counters and the summary at exit.

use std::convert::Infallible;
use std::fmt;

use weir_audit::{Activity, AuditLog, ChangeId, Outcome, Record, RuleInfo, SummaryEntry};
use weir_l7::http::Request;
use weir_limits::process::AUDIT_IN_PROGRESS;
use weir_middleware::{ChainError, ChainErrorKind, StageFinding};
use weir_policy::{ConnectionMode, DenyReason, RuleSource};

use crate::Shared;
use crate::attempt::AuditContext;
use crate::connection::is_web_port;
use crate::hint::hint;
use crate::refusal::{ErrorKind, MIDDLEWARE, ProxyError};
use crate::route::Route;

impl Shared {
    pub(crate) fn allowed(&self, attempt: &AuditContext<'_>, source: &RuleSource, violation: Option<DenyReason>) {
        self.record_change(&allowance(attempt, source, &violation), attempt.change);
    }

    /// Records an allowed connection. Nothing shows what a tunnel carries, so it counts as a change.
    pub(crate) fn opened(&self, attempt: &AuditContext<'_>, route: &Route) {
        let change = self.log.as_ref().filter(|_| route.transport == ConnectionMode::Tunnel).map(AuditLog::new_change);
        self.allowed(&AuditContext { change, ..*attempt }, route.grant.source(), None);
    }

    /// Records that a connection which was expected to carry requests is being relayed unread.
    pub(crate) fn tunnelled(&self, attempt: &AuditContext<'_>, route: &Route) {
        if let Some(log) = self.log.as_ref().filter(|_| route.transport != ConnectionMode::Tunnel) {
            log.record_in_progress(&allowance(attempt, route.grant.source(), &None), log.new_change());
        }
    }

    /// Names a request that is about to be sent, unless it only reads.
    pub(crate) fn change_by(&self, request: &Request) -> Option<ChangeId> {
        let reads = matches!(request.method.as_str(), "GET" | "HEAD" | "OPTIONS" | "TRACE");
        self.log.as_ref().filter(|_| !reads).map(AuditLog::new_change)
    }

    /// Runs beside a request, and records a change that takes long, since weir may be killed before it ends.
    pub(crate) async fn record_if_slow(
        &self,
        attempt: &AuditContext<'_>,
        allowed_by: Option<&(RuleSource, Option<DenyReason>)>,
    ) -> Infallible {
        if let (Some(log), Some(change), Some((source, violation))) = (&self.log, attempt.change, allowed_by) {
            tokio::time::sleep(self.limits.time(AUDIT_IN_PROGRESS)).await;
            log.record_in_progress(&allowance(attempt, source, violation), change);
        }
        std::future::pending().await
    }

    pub(crate) fn refused(&self, attempt: &AuditContext<'_>, refusal: &ProxyError) {
        self.stopped(attempt, attempt.activity(), refusal);
    }

    /// For a connection that was allowed, and has a record of that already.
    pub(crate) fn cut(&self, attempt: &AuditContext<'_>, refusal: &ProxyError) {
        self.stopped(attempt, Activity::Reset, refusal);
    }

    fn stopped(&self, attempt: &AuditContext<'_>, activity: Activity<'_>, refusal: &ProxyError) {
        let (cause, class) = (refusal.cause, refusal.cause.class());
        let logged = refusal.stop.as_ref().map_or(&cause as &dyn fmt::Display, |stop| stop);
        // However it ended, a violation stays on record.
        let both = attempt.violation.map(|violation| format!("{violation}; then {logged}"));
        let record = Record {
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
        };
        self.record_change(&record, attempt.change);
        // Peers come and go, and their clients say so. Listed is what weir did, or what only weir could see.
        let verb = match (class.outcome, cause) {
            (_, ErrorKind::Departed(_)) => return,
            _ if self.fold_if_expected(attempt, cause) => return,
            (_, ErrorKind::Client(_)) if class.status == 408 => "ended",
            (Outcome::Denied | Outcome::Suspicious, _) => "denied",
            (_, ErrorKind::Address(_) | ErrorKind::Dial(_) | ErrorKind::ToolList(_)) => "could not carry",
            (_, ErrorKind::Credentials(_) | ErrorKind::Model(_)) => "could not carry",
            _ if cause.needs_a_tunnel() => "could not carry",
            _ if cause.exceeded().is_some() => "ended",
            _ => return,
        };
        self.summary.add(&denial(verb, attempt, refusal));
    }

    /// Folds the denial of a connection after all, if the request that then came on it is one that is expected.
    pub(crate) fn reconsider(&self, attempt: &AuditContext<'_>, refusal: &ProxyError) {
        if self.fold_if_expected(attempt, refusal.cause) {
            self.summary.retract(&denial("denied", &AuditContext { request: None, ..*attempt }, refusal));
        }
    }

    /// An agent's own traffic goes to the web's ports, and never pushes. Anything else is the user's work.
    fn fold_if_expected(&self, attempt: &AuditContext<'_>, cause: ErrorKind) -> bool {
        let target = attempt.request.map(|request| &request.target);
        matches!(cause, ErrorKind::Policy(DenyReason::HostNotListed | DenyReason::NoRule))
            && !target.is_some_and(|target| target.as_str().contains("git-receive-pack"))
            && attempt.to.is_some_and(|to| {
                is_web_port(to.port)
                    && self.summary.count_if_expected(to.host.as_str(), target.map_or("", |target| target.path()))
            })
    }

    /// Records findings, and leaves `notes` empty. What failed open is listed at exit too, as no client will show it.
    pub(crate) fn noted(&self, attempt: &AuditContext<'_>, notes: &mut Vec<StageFinding>) {
        for StageFinding { entry, line, finding, error: fault } in notes.drain(..) {
            let failure = fault.map(|fault| ChainError::from(ChainErrorKind::Failed(fault)));
            self.record(&Record {
                activity: Activity::Finding(&finding, attempt.recorded()),
                outcome: Outcome::Allowed,
                source: attempt.client,
                destination: attempt.to,
                programs: attempt.programs,
                rule: RuleInfo { entry: Some(&entry), line: Some(line), engine: MIDDLEWARE },
                cause: failure.as_ref().map(|failure| failure as _),
                limit: fault.and_then(|fault| Some(fault.exceeded()?.limit())),
            });
            if let Some(fault) = fault {
                let reason = format!("the middleware {entry:?} failed open: {fault}");
                self.summary.add(&SummaryEntry { attempt: format!("could not inspect {attempt}"), reason, hint: None });
            }
        }
    }

    pub(crate) fn record(&self, record: &Record<'_>) {
        self.record_change(record, None);
    }

    fn record_change(&self, record: &Record<'_>, change: Option<ChangeId>) {
        self.counters.count(record);
        self.advisor.record(record);
        if let Some(log) = &self.log {
            log.record(record, change);
        }
    }
}

fn denial(verb: &str, attempt: &AuditContext<'_>, refusal: &ProxyError) -> SummaryEntry {
    SummaryEntry { attempt: format!("{verb} {attempt}"), reason: refusal.explained(), hint: hint(attempt, refusal) }
}

fn allowance<'a>(
    attempt: &'a AuditContext<'_>,
    source: &'a RuleSource,
    violation: &'a Option<DenyReason>,
) -> Record<'a> {
    let engine = if attempt.request.is_some() { attempt.inspected_by.unwrap_or("l7") } else { "opa" };
    Record {
        activity: attempt.activity(),
        outcome: if violation.is_some() { Outcome::Violation } else { Outcome::Allowed },
        source: attempt.client,
        destination: attempt.to,
        programs: attempt.programs,
        rule: rule(Some(source), engine),
        cause: violation.as_ref().map(|reason| reason as _),
        limit: None,
    }
}

fn rule<'a>(source: Option<&'a RuleSource>, engine: &'static str) -> RuleInfo<'a> {
    RuleInfo { entry: source.map(|source| &*source.entry), line: source.and_then(|source| source.line), engine }
}
