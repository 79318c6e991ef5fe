//! Making a decision seen: in the audit log, the counters and the summary at exit.

use std::convert::Infallible;
use std::fmt;

use weir_audit::{Activity, Change, Denial, Log, Outcome, Record, Rule};
use weir_l7::http::Request;
use weir_limits::process::AUDIT_IN_PROGRESS;
use weir_middleware::{Halt, Note, Stop};
use weir_policy::{Reason, Source, Transport};

use crate::Shared;
use crate::attempt::Attempt;
use crate::connection::is_web_port;
use crate::hint::hint;
use crate::refusal::{Cause, MIDDLEWARE, Refusal};
use crate::route::Route;

impl Shared {
    pub(crate) fn allowed(&self, attempt: &Attempt<'_>, source: &Source, violation: Option<Reason>) {
        self.record_change(&allowance(attempt, source, &violation), attempt.change);
    }

    /// Records an allowed connection. Nothing shows what a tunnel carries, so it counts as a change.
    pub(crate) fn opened(&self, attempt: &Attempt<'_>, route: &Route) {
        let change = self.log.as_ref().filter(|_| route.transport == Transport::Tunnel).map(Log::new_change);
        self.allowed(&Attempt { change, ..*attempt }, route.grant.source(), None);
    }

    /// Records that a connection which was expected to carry requests is being relayed unread.
    pub(crate) fn tunnelled(&self, attempt: &Attempt<'_>, route: &Route) {
        if let Some(log) = self.log.as_ref().filter(|_| route.transport != Transport::Tunnel) {
            log.record_under_way(&allowance(attempt, route.grant.source(), &None), log.new_change());
        }
    }

    /// Names a request that is about to be sent, unless it only reads.
    pub(crate) fn change_by(&self, request: &Request) -> Option<Change> {
        let reads = matches!(request.method.as_str(), "GET" | "HEAD" | "OPTIONS" | "TRACE");
        self.log.as_ref().filter(|_| !reads).map(Log::new_change)
    }

    /// Runs beside a request, and records a change that takes long, since weir may be killed before it ends.
    pub(crate) async fn record_if_slow(
        &self,
        attempt: &Attempt<'_>,
        allowed_by: Option<&(Source, Option<Reason>)>,
    ) -> Infallible {
        if let (Some(log), Some(change), Some((source, violation))) = (&self.log, attempt.change, allowed_by) {
            tokio::time::sleep(self.limits.time(AUDIT_IN_PROGRESS)).await;
            log.record_under_way(&allowance(attempt, source, violation), change);
        }
        std::future::pending().await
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
            (_, Cause::Departed(_)) => return,
            _ if self.fold_if_expected(attempt, cause) => return,
            (_, Cause::Client(_)) if class.status == 408 => "ended",
            (Outcome::Denied | Outcome::Suspicious, _) => "denied",
            (_, Cause::Address(_) | Cause::Dial(_) | Cause::ToolList(_)) => "could not carry",
            (_, Cause::Credentials(_) | Cause::Model(_)) => "could not carry",
            _ if cause.needs_a_tunnel() => "could not carry",
            _ if cause.exceeded().is_some() => "ended",
            _ => return,
        };
        self.summary.add(&denial(verb, attempt, refusal));
    }

    /// Folds the denial of a connection after all, if the request that then came on it is one that is expected.
    pub(crate) fn reconsider(&self, attempt: &Attempt<'_>, refusal: &Refusal) {
        if self.fold_if_expected(attempt, refusal.cause) {
            self.summary.retract(&denial("denied", &Attempt { request: None, ..*attempt }, refusal));
        }
    }

    /// An agent's own traffic goes to the web's ports, and never pushes. Anything else is the user's work.
    fn fold_if_expected(&self, attempt: &Attempt<'_>, cause: Cause) -> bool {
        let target = attempt.request.map(|request| &request.target);
        matches!(cause, Cause::Policy(Reason::HostNotListed | Reason::NoRule))
            && !target.is_some_and(|target| target.as_str().contains("git-receive-pack"))
            && attempt.to.is_some_and(|to| {
                is_web_port(to.port) && self.summary.fold(to.host.as_str(), target.map_or("", |target| target.path()))
            })
    }

    /// Records findings, and leaves `notes` empty. What failed open is listed at exit too, as no client will show it.
    pub(crate) fn noted(&self, attempt: &Attempt<'_>, notes: &mut Vec<Note>) {
        for Note { entry, line, finding, fault } in notes.drain(..) {
            let failure = fault.map(|fault| Stop::from(Halt::Failed(fault)));
            self.record(&Record {
                activity: Activity::Finding(&finding, attempt.recorded()),
                outcome: Outcome::Allowed,
                source: attempt.client,
                destination: attempt.to,
                programs: attempt.programs,
                rule: Rule { entry: Some(&entry), line: Some(line), engine: MIDDLEWARE },
                cause: failure.as_ref().map(|failure| failure as _),
                limit: fault.and_then(|fault| Some(fault.exceeded()?.limit())),
            });
            if let Some(fault) = fault {
                let reason = format!("the middleware {entry:?} failed open: {fault}");
                self.summary.add(&Denial { attempt: format!("could not inspect {attempt}"), reason, remedy: None });
            }
        }
    }

    pub(crate) fn record(&self, record: &Record<'_>) {
        self.record_change(record, None);
    }

    fn record_change(&self, record: &Record<'_>, change: Option<Change>) {
        self.counters.count(record);
        self.advisor.watch(record);
        if let Some(log) = &self.log {
            log.record(record, change);
        }
    }
}

fn denial(verb: &str, attempt: &Attempt<'_>, refusal: &Refusal) -> Denial {
    Denial { attempt: format!("{verb} {attempt}"), reason: refusal.explained(), remedy: hint(attempt, refusal) }
}

fn allowance<'a>(attempt: &'a Attempt<'_>, source: &'a Source, violation: &'a Option<Reason>) -> Record<'a> {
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

fn rule<'a>(source: Option<&'a Source>, engine: &'static str) -> Rule<'a> {
    Rule { entry: source.map(|source| &*source.entry), line: source.and_then(|source| source.line), engine }
}
