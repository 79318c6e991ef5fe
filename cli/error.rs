//! Why a command could not do its job, ready to print.

use std::fmt::Display;

use weir_policy::Diagnostic;

pub(crate) struct CliError(String);

impl CliError {
    pub(crate) fn new(cause: impl Display) -> Self {
        Self(format!("weir: {cause}\n"))
    }

    /// Whole lines, each of which says where its cause is.
    pub(crate) fn lines(lines: impl Iterator<Item = String>) -> Self {
        Self(lines.map(|line| line + "\n").collect())
    }

    /// For `map_err`: says what was being done when the error came.
    pub(crate) fn cannot<E: Display>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |error| Self::new(format_args!("cannot {action}: {error}"))
    }

    /// For a program, or a record.
    pub(crate) fn message(&self) -> String {
        self.0.trim_start_matches("weir: ").trim_end().into()
    }

    pub(crate) fn report(&self) {
        crate::print(std::io::stderr(), &self.0);
    }
}

impl From<Diagnostic> for CliError {
    fn from(diagnostic: Diagnostic) -> Self {
        vec![diagnostic].into()
    }
}

impl From<Vec<Diagnostic>> for CliError {
    fn from(diagnostics: Vec<Diagnostic>) -> Self {
        Self(diagnostics.iter().map(|diagnostic| format!("{diagnostic}\n")).collect())
    }
}

impl From<weir_delegate::Error> for CliError {
    fn from(error: weir_delegate::Error) -> Self {
        Self::new(weir_text::printable(&error.to_string()))
    }
}

impl From<weir_gateway::CallError> for CliError {
    fn from(error: weir_gateway::CallError) -> Self {
        Self::new(error)
    }
}
