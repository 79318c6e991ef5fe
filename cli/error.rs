//! This module defines the error with which a command fails. Typed errors from the libraries become
//! text here.

use std::fmt::Display;
use std::io;

use weir_daemon::DaemonError;

use crate::output::{note, print};

/// The reason why a command failed, as a message for the user.
pub(crate) struct CliError {
    message: String,
    /// Whether the message starts with `FILE:LINE:`, and so is printed without the program's name.
    has_location: bool,
}

impl CliError {
    /// Creates an error from a message, or from another error whose message needs no added context.
    pub(crate) fn new(message: impl Display) -> Self {
        Self {
            message: message.to_string(),
            has_location: false,
        }
    }

    /// Returns a function for `map_err` that wraps an error as "cannot `action`: error".
    pub(crate) fn cannot<E: Display>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |error| Self::new(format_args!("cannot {action}: {error}"))
    }

    /// Returns the message, without the program's name.
    pub(crate) fn message(&self) -> &str {
        &self.message
    }

    /// Prints the error to standard error.
    pub(crate) fn report(&self) {
        if self.has_location {
            print(io::stderr(), &format!("{}\n", self.message));
        } else {
            note(&self.message);
        }
    }
}

impl From<DaemonError> for CliError {
    fn from(error: DaemonError) -> Self {
        Self {
            message: error.to_string(),
            has_location: error.has_location(),
        }
    }
}

impl From<weir_delegate::Error> for CliError {
    fn from(error: weir_delegate::Error) -> Self {
        // The message may quote a model or a tool server.
        Self::new(weir_text::printable(&error.to_string()))
    }
}

impl From<weir_gateway::CallError> for CliError {
    fn from(error: weir_gateway::CallError) -> Self {
        Self::new(error)
    }
}
