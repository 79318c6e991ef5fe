//! This module carries the daemon's messages for the user to the program that embeds it, which
//! decides how to show them.

use std::fmt::Display;
use std::sync::Arc;

use crate::error::DaemonError;

/// Something that the user should be told. No text ends with a newline.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    /// A status message or a warning. The CLI prints it after the program's name.
    Note(String),
    /// A warning or an error that starts with `FILE:LINE:`. The CLI prints it unchanged.
    Diagnostic(String),
    /// A write to the audit log failed. The CLI exits with a failure status, even if the sandboxed
    /// command succeeded.
    AuditWriteFailed,
}

/// A cloneable handle to the function that receives every [`Report`]. It may be called from any
/// thread.
#[derive(Clone)]
pub struct Reporter(Arc<dyn Fn(Report) + Send + Sync>);

impl Reporter {
    /// Creates a reporter that passes each report to `handler`.
    pub fn new(handler: impl Fn(Report) + Send + Sync + 'static) -> Self {
        Self(Arc::new(handler))
    }

    /// Sends a report to the handler.
    pub fn send(&self, report: Report) {
        (self.0)(report);
    }

    /// Sends a [`Report::Note`].
    pub fn note(&self, text: impl Display) {
        self.send(Report::Note(text.to_string()));
    }

    /// Sends a [`Report::Diagnostic`].
    pub fn diagnostic(&self, text: impl Display) {
        self.send(Report::Diagnostic(text.to_string()));
    }

    /// Sends each warning as a [`Report::Diagnostic`].
    pub(crate) fn diagnostics(&self, warnings: &[impl Display]) {
        for warning in warnings {
            self.diagnostic(warning);
        }
    }

    /// Reports an error that does not stop the daemon, such as one from a reload.
    pub(crate) fn error(&self, error: &DaemonError) {
        if error.has_location() {
            self.diagnostic(error);
        } else {
            self.note(error);
        }
    }
}
