//! This module implements `weir policy confirm`, with which a person reviews and accepts a change
//! to a trusted file.
//!
//! weir ignores a change that a sandbox could have made until it is confirmed. See
//! [`weir_daemon::trusted`].

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use weir_daemon::trusted;
use weir_text::Escaped;

use crate::error::CliError;
use crate::output::print;

/// The arguments of `weir policy confirm`.
#[derive(clap::Args)]
#[command(after_help = "\
When an editor saves by renaming, a sandbox that shares the directory can briefly write to
the new file. Such a change applies only after it has been confirmed.
Exits with 1 if the change is not confirmed.

Example:
  weir policy confirm policy.yaml")]
pub(crate) struct Args {
    /// Print the diff, and accept it without asking
    #[arg(long, short)]
    yes: bool,
    /// A policy, an operator file, or a file that the operator file names
    #[arg(value_name = "FILE")]
    file: PathBuf,
}

impl Args {
    /// Shows the change and asks for confirmation. Returns false if the person declines.
    pub(crate) fn run(self) -> Result<bool, CliError> {
        self.confirm()
            .map_err(CliError::cannot(format!("confirm {}", self.file.display())))
    }

    fn confirm(&self) -> io::Result<bool> {
        let name = self.file.display();
        let (_, current) = trusted::read_unverified(&self.file)?;
        let Some(approved) = trusted::approved_text_if_untrusted(&self.file)? else {
            print(io::stdout(), &format!("{name}: nothing to confirm\n"));
            return Ok(true);
        };

        print(io::stdout(), &unified_diff(&approved, &current));
        if !self.yes && !ask_to_accept()? {
            return Ok(false);
        }
        // The text that was shown is the one that is accepted, even if the file has changed again
        // since.
        trusted::confirm(&self.file, &current)?;
        print(io::stdout(), &format!("{name}: confirmed\n"));
        Ok(true)
    }
}

fn ask_to_accept() -> io::Result<bool> {
    if !io::stdin().is_terminal() {
        return Err(io::Error::other(
            "there is no terminal to ask on; --yes accepts the change above",
        ));
    }
    print(io::stdout(), "Accept this change? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(
        answer.trim().to_ascii_lowercase().as_str(),
        "y" | "yes"
    ))
}

/// Returns a unified diff with control characters escaped, since a sandbox may have written the
/// current text.
fn unified_diff(approved: &[u8], current: &[u8]) -> String {
    // The file name appears only in the decoding error, which is discarded.
    let file_name = "";
    let [approved, current] =
        [approved, current].map(|bytes| match weir_policy::decode_text(file_name, bytes) {
            Ok(text) => text.to_string(),
            Err(_) => String::from_utf8_lossy(bytes).into_owned(),
        });
    let diff = similar::TextDiff::from_lines(&approved, &current)
        .unified_diff()
        .to_string();
    diff.split_terminator('\n')
        .map(|line| format!("{}\n", Escaped(line)))
        .collect()
}
