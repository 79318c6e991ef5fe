//! The supervisor's side of middleware: making what a chain says seen.

use std::sync::Arc;

use weir_audit::{Activity, Denial, Outcome, Record, Rule};
use weir_limits::middleware::{PAYLOAD_BYTES, STAGE_TIMEOUT};
use weir_middleware::{Halt, Note, Stop};

use crate::Shared;
use crate::refusal::{Cause, Refusal};
use crate::report::Attempt;

pub(crate) const ENGINE: &str = "middleware";

impl Shared {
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
                rule: Rule { entry: Some(&entry), line: Some(line), engine: ENGINE },
                cause: failure.as_ref().map(|failure| failure as _),
                limit: fault.and_then(|fault| Some(fault.exceeded()?.limit())),
            });
            if let Some(fault) = fault {
                let reason = format!("the middleware {entry:?} failed open: {fault}");
                self.summary.add(&Denial { attempt: format!("could not inspect {attempt}"), reason, remedy: None });
            }
        }
    }
}

impl From<Stop> for Refusal {
    fn from(stop: Stop) -> Self {
        Self { cause: Cause::Middleware(stop.halt), source: None, stop: Some(Arc::new(stop)) }
    }
}

impl Refusal {
    /// The cause for people, with the stage that gave it.
    pub(crate) fn explained(&self) -> String {
        match self.stop.as_deref() {
            Some(Stop { entry: Some(entry), code: Some(code), .. }) => format!("{} ({entry}: {code})", self.cause),
            Some(Stop { entry: Some(entry), .. }) => format!("{} ({entry})", self.cause),
            _ => self.cause.to_string(),
        }
    }
}

/// Where a stage's own figure was hit, the row of the table is not what to raise.
pub(crate) fn remedy(halt: Halt) -> Option<&'static str> {
    match halt.exceeded().map(|exceeded| exceeded.limit()) {
        Some(limit) if limit == STAGE_TIMEOUT => Some("raise the service's `timeout` in the operator file"),
        Some(limit) if limit == PAYLOAD_BYTES => {
            Some("use a middleware that takes more, or add the host to the `exclude` of this one")
        }
        _ => (halt == Halt::Tunnel).then_some("add the host to the middleware's `exclude`"),
    }
}
