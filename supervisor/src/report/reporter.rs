//! This module records each decision in the audit log, in the counters and in the summary that is
//! printed at exit.

use std::convert::Infallible;
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use weir_advisor::Advisor;
use weir_audit::{
    Activity, AuditLog, ChangeId, DenialSummary, Outcome, Record, RuleInfo, SummaryEntry,
};
use weir_limits::Limits;
use weir_limits::process::AUDIT_IN_PROGRESS;
use weir_middleware::{ChainError, ChainErrorKind, StageFinding};
use weir_policy::{DenyReason, RuleSource};

use super::context::{AuditContext, CliCommand};
use super::counters::DecisionCounters;
use super::hint::hint_for;
use crate::error::{ErrorClass, ErrorKind, MIDDLEWARE_ENGINE, ProxyError};
use crate::ports::is_web_port;

/// Receives every decision that the supervisor makes, and writes it wherever decisions are shown.
pub(crate) struct Reporter {
    limits: Limits,
    pub(crate) log: Option<AuditLog>,
    pub(crate) summary: DenialSummary,
    pub(super) counters: DecisionCounters,
    /// The advisor, which is behind `--learn`, `--ask` and policy.local, is sent every record for
    /// its view of recent traffic.
    advisor: Arc<Advisor>,
    command: CliCommand,
}

impl Reporter {
    pub(crate) fn new(
        limits: &Limits,
        log: Option<AuditLog>,
        advisor: Arc<Advisor>,
        command: CliCommand,
    ) -> Self {
        let summary = DenialSummary::new(limits);
        Self {
            limits: limits.clone(),
            log,
            summary,
            counters: DecisionCounters::default(),
            advisor,
            command,
        }
    }

    /// Creates the context for a decision about `client`, with the settings that affect its error
    /// response filled in.
    pub(crate) fn context<'a>(&self, client: SocketAddr) -> AuditContext<'a> {
        AuditContext {
            may_propose: self.advisor.accepts_proposals(),
            command: self.command,
            ..AuditContext::new(client)
        }
    }

    /// Allocates the id that marks records as being about a change, which is traffic that may
    /// modify an upstream.
    ///
    /// Returns `None` if there is no audit log.
    pub(crate) fn new_change(&self) -> Option<ChangeId> {
        self.log.as_ref().map(AuditLog::new_change)
    }

    /// Records a connection or a request that `rule` allowed.
    pub(crate) fn record_allowed(&self, context: &AuditContext<'_>, rule: &RuleSource) {
        self.write(&allowed_record(context, rule), context.change);
    }

    /// Records that a connection which was expected to carry requests is being relayed without
    /// inspection.
    pub(crate) fn record_uninspected_relay(&self, context: &AuditContext<'_>, rule: &RuleSource) {
        if let Some(log) = &self.log {
            log.record_in_progress(&allowed_record(context, rule), log.new_change());
        }
    }

    /// Writes an "in progress" record for a change that takes long, because weir may be killed
    /// before the change ends.
    ///
    /// The future never completes. Run it concurrently with the request, and drop it when the
    /// request ends.
    pub(crate) async fn record_if_slow(
        &self,
        context: &AuditContext<'_>,
        rule: Option<&RuleSource>,
    ) -> Infallible {
        if let (Some(log), Some(change), Some(rule)) = (&self.log, context.change, rule) {
            tokio::time::sleep(self.limits.time(AUDIT_IN_PROGRESS)).await;
            log.record_in_progress(&allowed_record(context, rule), change);
        }
        std::future::pending().await
    }

    /// Records a connection or a request that was denied or that failed.
    pub(crate) fn record_error(&self, context: &AuditContext<'_>, error: &ProxyError) {
        self.record_stopped(context, context.activity(), error);
    }

    /// Records the abnormal end of a connection that already has a record of being allowed.
    pub(crate) fn record_reset(&self, context: &AuditContext<'_>, error: &ProxyError) {
        self.record_stopped(context, Activity::Reset, error);
    }

    fn record_stopped(
        &self,
        context: &AuditContext<'_>,
        activity: Activity<'_>,
        error: &ProxyError,
    ) {
        tracing::debug!(client = %context.client, error = %error.kind, "traffic stopped");
        let class = error.class();
        let cause: &dyn Display = match &error.middleware {
            Some(chain_error) => chain_error,
            None => &error.kind,
        };

        // A violation stays on record, however the request then ended.
        let cause_with_violation = context
            .violation
            .map(|violation| format!("{violation}; then {cause}"));
        let outcome = match class.outcome {
            Outcome::Failed if context.violation.is_some() => Outcome::Violation,
            outcome => outcome,
        };
        let engine = match context.inspected_by {
            Some(body_engine) if class.engine == "l7" => body_engine,
            _ => class.engine,
        };
        let record = Record {
            activity,
            outcome,
            source: context.client,
            destination: context.authority,
            programs: context.programs,
            rule: rule_info(error.rule.as_ref(), engine),
            cause: Some(cause_with_violation.as_ref().map_or(cause, |text| text)),
            limit: error.kind.exceeded().map(|exceeded| exceeded.limit()),
        };
        self.write(&record, context.change);

        if !self.count_if_expected(context, error.kind)
            && let Some(verb) = summary_verb(error.kind, &class)
        {
            self.summary.add(&summary_entry(verb, context, error));
        }
    }

    /// Removes a denied connection from the summary if the request that then arrived on it is
    /// expected agent traffic.
    pub(crate) fn retract_if_expected(&self, context: &AuditContext<'_>, error: &ProxyError) {
        if self.count_if_expected(context, error.kind) {
            let connection = AuditContext {
                request: None,
                ..*context
            };
            self.summary
                .retract(&summary_entry("denied", &connection, error));
        }
    }

    /// Counts a denial without listing it, and returns true, if it is traffic that a known AI agent
    /// sends by itself, such as telemetry.
    ///
    /// An agent's own traffic goes to the web ports and is never a git push. Anything else is the
    /// user's work.
    fn count_if_expected(&self, context: &AuditContext<'_>, kind: ErrorKind) -> bool {
        if !matches!(
            kind,
            ErrorKind::Policy(DenyReason::HostNotListed | DenyReason::NoRule)
        ) {
            return false;
        }
        let Some(authority) = context.authority else {
            return false;
        };
        let target = context.request.map(|request| &request.target);
        let is_push = target.is_some_and(|target| target.as_str().contains("git-receive-pack"));
        let path = target.map_or("", |target| target.path());
        !is_push
            && is_web_port(authority.port)
            && self
                .summary
                .count_if_expected(authority.host.as_str(), path)
    }

    /// Records middleware findings, and leaves `findings` empty.
    ///
    /// A stage that failed open is also listed in the summary, because no client will report it.
    pub(crate) fn record_findings(
        &self,
        context: &AuditContext<'_>,
        findings: &mut Vec<StageFinding>,
    ) {
        for StageFinding {
            entry,
            line,
            finding,
            error,
        } in findings.drain(..)
        {
            let failure = error.map(|error| ChainError::from(ChainErrorKind::Failed(error)));
            let exceeded = error.and_then(|error| error.exceeded());
            self.record(&Record {
                activity: Activity::Finding(&finding, context.request_info()),
                outcome: Outcome::Allowed,
                source: context.client,
                destination: context.authority,
                programs: context.programs,
                rule: RuleInfo {
                    entry: Some(&entry),
                    line: Some(line),
                    engine: MIDDLEWARE_ENGINE,
                },
                cause: failure.as_ref().map(|failure| failure as &dyn Display),
                limit: exceeded.map(|exceeded| exceeded.limit()),
            });
            if let Some(error) = error {
                self.summary.add(&SummaryEntry {
                    attempt: format!("could not inspect {context}"),
                    reason: format!("the middleware {entry:?} failed open: {error}"),
                    hint: None,
                });
            }
        }
    }

    /// Records a reload. `failure` says why it was not applied in full.
    pub(crate) fn record_reload(&self, generation_number: u64, failure: Option<&str>) {
        self.counters
            .last_reload_failed
            .store(failure.is_some(), Relaxed);
        if let Some(log) = &self.log {
            log.record_reload(generation_number, failure);
        }
    }

    /// Writes a record that the caller has built.
    pub(crate) fn record(&self, record: &Record<'_>) {
        self.write(record, None);
    }

    fn write(&self, record: &Record<'_>, change: Option<ChangeId>) {
        self.counters.count(record);
        self.advisor.record(record);
        if let Some(log) = &self.log {
            log.record(record, change);
        }
    }
}

/// Returns the verb with which an error is listed in the summary, or `None` if it is not listed.
///
/// The summary lists what weir did and what only weir could see. Clients report ordinary peer
/// failures themselves.
fn summary_verb(kind: ErrorKind, class: &ErrorClass) -> Option<&'static str> {
    match kind {
        ErrorKind::HalfCloseTimeout(_) => None,
        ErrorKind::Client(_) if kind.timeout().is_some() => Some("ended"),
        _ if matches!(class.outcome, Outcome::Denied | Outcome::Suspicious) => Some("denied"),
        ErrorKind::Address(_)
        | ErrorKind::Dial(_)
        | ErrorKind::ToolList(_)
        | ErrorKind::Credentials(_)
        | ErrorKind::Model(_) => Some("could not carry"),
        _ if kind.needs_tunnel() => Some("could not carry"),
        _ if kind.exceeded().is_some() => Some("ended"),
        _ => None,
    }
}

fn summary_entry(verb: &str, context: &AuditContext<'_>, error: &ProxyError) -> SummaryEntry {
    SummaryEntry {
        attempt: format!("{verb} {context}"),
        reason: error.description(),
        hint: hint_for(context, error),
    }
}

fn allowed_record<'a>(context: &'a AuditContext<'_>, rule: &'a RuleSource) -> Record<'a> {
    // `l7` and `opa` are the audit format's names for the rules on requests and the rules on
    // connections.
    let engine = if context.request.is_some() {
        context.inspected_by.unwrap_or("l7")
    } else {
        "opa"
    };
    Record {
        activity: context.activity(),
        outcome: if context.violation.is_some() {
            Outcome::Violation
        } else {
            Outcome::Allowed
        },
        source: context.client,
        destination: context.authority,
        programs: context.programs,
        rule: rule_info(Some(rule), engine),
        cause: context
            .violation
            .as_ref()
            .map(|reason| reason as &dyn Display),
        limit: None,
    }
}

fn rule_info<'a>(rule: Option<&'a RuleSource>, engine: &'static str) -> RuleInfo<'a> {
    RuleInfo {
        entry: rule.map(|rule| &*rule.entry),
        line: rule.and_then(|rule| rule.line),
        engine,
    }
}
