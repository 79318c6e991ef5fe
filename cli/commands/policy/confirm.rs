//! `weir policy confirm`: a person looks at a change that a sandbox could have made, and accepts it.

use std::io::{self, BufRead, IsTerminal};
use std::path::PathBuf;

use weir_daemon::trusted;
use weir_text::Escaped;

use crate::error::CliError;
use crate::output::print;

#[derive(clap::Args)]
#[command(after_help = "\
An editor that saves by renaming leaves the new file writable for a moment to a sandbox that shares its folder.
Such a change applies only once it has been confirmed. Exits with 1 if it is not.

Example:
  weir policy confirm policy.yaml")]
pub(crate) struct Args {
    /// Print the difference, and accept it without asking
    #[arg(long, short)]
    yes: bool,
    /// A policy, an operator file, or a file that the operator file names
    #[arg(value_name = "FILE")]
    file: PathBuf,
}

impl Args {
    pub(crate) fn run(self) -> Result<bool, CliError> {
        self.confirm().map_err(CliError::cannot(format!("confirm {}", self.file.display())))
    }

    fn confirm(&self) -> io::Result<bool> {
        let (name, (_, current)) = (self.file.display(), trusted::read_unverified(&self.file)?);
        let Some(approved) = trusted::approved_text_if_untrusted(&self.file)? else {
            print(io::stdout(), &format!("{name}: nothing to confirm\n"));
            return Ok(true);
        };
        print(io::stdout(), &unified_diff(&approved, &current));
        if !self.yes && !ask_to_accept()? {
            return Ok(false);
        }
        // What was shown is what is accepted, whatever the file holds by now.
        trusted::confirm(&self.file, &current)?;
        print(io::stdout(), &format!("{name}: confirmed\n"));
        Ok(true)
    }
}

fn ask_to_accept() -> io::Result<bool> {
    if !io::stdin().is_terminal() {
        return Err(io::Error::other("there is no terminal to ask on; --yes accepts the change above"));
    }
    print(io::stdout(), "Accept this change? [y/N] ");
    let answer = io::stdin().lock().lines().next().transpose()?.unwrap_or_default();
    Ok(matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes"))
}

fn unified_diff(approved: &[u8], current: &[u8]) -> String {
    let [approved, current] = [approved, current].map(|bytes| match weir_policy::decode_text("", bytes) {
        Ok(text) => text.to_string(),
        Err(_) => String::from_utf8_lossy(bytes).into_owned(),
    });
    let lines = similar::TextDiff::from_lines(&approved, &current).unified_diff().to_string();
    lines.split_terminator('\n').map(|line| format!("{}\n", Escaped(line))).collect()
}
