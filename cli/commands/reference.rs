//! This module implements `weir completions` and `weir man`, which are generated from the same
//! definitions as `--help`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use clap_complete::Shell;

use crate::error::CliError;
use crate::output::print;

/// The arguments of `weir completions`.
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  mkdir -p ~/.local/share/bash-completion/completions
  weir completions bash > ~/.local/share/bash-completion/completions/weir")]
pub(crate) struct CompletionsArgs {
    /// The shell for which to generate completions
    shell: Shell,
}

impl CompletionsArgs {
    /// Prints the completion script. `definition` is clap's description of `weir` with all of its
    /// subcommands and flags.
    pub(crate) fn run(self, definition: clap::Command) -> ExitCode {
        print(io::stdout(), &completion_script(self.shell, definition));
        ExitCode::SUCCESS
    }
}

/// Generates the script in memory, because the generator panics if a write fails.
pub(super) fn completion_script(shell: Shell, mut definition: clap::Command) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut definition, "weir", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// The arguments of `weir man`.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  weir man ~/.local/share/man/man1")]
pub(crate) struct ManArgs {
    /// The directory in which to write weir.1 and a page for each command
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

impl ManArgs {
    /// Writes the man pages. `definition` is clap's description of `weir` with all of its
    /// subcommands and flags.
    pub(crate) fn run(self, definition: clap::Command) -> Result<ExitCode, CliError> {
        let mut definition = definition.disable_help_subcommand(true);
        // Building gives each subcommand its full name, such as `weir-policy-check`, which names
        // its page.
        definition.build();
        fs::create_dir_all(&self.directory)
            .and_then(|()| write_man_pages(&definition, &self.directory))
            .map_err(CliError::cannot(format_args!(
                "write to {}",
                self.directory.display()
            )))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Writes the page of `command`, and recursively the pages of its visible subcommands.
fn write_man_pages(command: &clap::Command, directory: &Path) -> io::Result<()> {
    for subcommand in command
        .get_subcommands()
        .filter(|subcommand| !subcommand.is_hide_set())
    {
        write_man_pages(subcommand, directory)?;
    }

    let page =
        clap_mangen::Man::new(command.clone()).source(concat!("weir ", env!("CARGO_PKG_VERSION")));
    let mut roff = Vec::new();
    page.render(&mut roff)?;
    // clap_mangen puts a command's `after_help` text, which has the examples, under the heading
    // EXTRA.
    let roff = String::from_utf8_lossy(&roff).replace(".SH EXTRA", ".SH EXAMPLES");
    fs::write(directory.join(page.get_filename()), roff)
}
