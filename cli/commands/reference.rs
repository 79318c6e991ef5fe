//! `weir completions` and `weir man`: what `--help` knows, for a shell and for `man`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use clap::CommandFactory;
use clap_complete::Shell;

use super::Command;
use crate::error::CliError;
use crate::output::print;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  mkdir -p ~/.local/share/bash-completion/completions\n  weir completions bash > ~/.local/share/bash-completion/completions/weir"
)]
pub(crate) struct CompletionsArgs {
    /// Which shell
    shell: Shell,
}

impl CompletionsArgs {
    pub(crate) fn run(self) -> ExitCode {
        // The generator panics when a write fails.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Command::command(), "weir", &mut script);
        print(io::stdout(), &String::from_utf8_lossy(&script));
        ExitCode::SUCCESS
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  weir man ~/.local/share/man/man1")]
pub(crate) struct ManArgs {
    /// Where to put weir.1, and a page for each command
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

impl ManArgs {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let mut command = Command::command().disable_help_subcommand(true);
        command.build();
        fs::create_dir_all(&self.directory)
            .and_then(|()| write_man_pages(command, &self.directory))
            .map_err(CliError::cannot(format_args!("write to {}", self.directory.display())))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Writes the command's page, and those of the commands under it.
fn write_man_pages(command: clap::Command, directory: &Path) -> io::Result<()> {
    let mut children = command.get_subcommands().filter(|child| !child.is_hide_set());
    children.try_for_each(|child| write_man_pages(child.clone(), directory))?;
    let (page, mut text) =
        (clap_mangen::Man::new(command.clone()).source(concat!("weir ", env!("CARGO_PKG_VERSION"))), Vec::new());
    page.render(&mut text)?;
    fs::write(directory.join(page.get_filename()), String::from_utf8_lossy(&text).replace(".SH EXTRA", ".SH EXAMPLES"))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    /// The arguments of each call of weir in an indented line, without the shell's syntax around it.
    fn examples(help: &str) -> Vec<Vec<String>> {
        let help = help.replace("\\\n", "").replace("$(", " ").replace(')', " ");
        let lines = help.lines().filter(|line| line.starts_with("  ") && !line.starts_with("  \""));
        let call = |line| {
            let words = shlex::split(line).unwrap().into_iter().skip_while(|word| word != "weir");
            words.take_while(|word| !["|", "<", ">", "&"].contains(&word.as_str())).collect::<Vec<_>>()
        };
        lines.map(call).filter(|words| !words.is_empty()).collect()
    }

    #[test]
    fn every_command_has_an_example_of_itself_and_every_example_parses() {
        let (mut pending, mut problems, mut seen) = (vec![(vec!["weir".to_string()], Command::command())], vec![], 0);
        while let Some((path, command)) = pending.pop() {
            seen += 1;
            let examples = examples(&command.get_after_help().map(ToString::to_string).unwrap_or_default());
            if !examples.iter().any(|words| words.starts_with(&path)) {
                problems.push(format!("{} has no example", path.join(" ")));
            }
            for words in examples {
                problems.extend(Command::try_parse_from(&words).err().map(|error| format!("{words:?}: {error}")));
            }
            for child in command.get_subcommands().filter(|child| !child.is_hide_set()) {
                pending.push(([&path[..], &[child.get_name().into()]].concat(), child.clone()));
            }
        }
        assert!(problems.is_empty(), "{}", problems.join("\n"));
        assert!(seen > 50, "only {seen} commands were found");
    }
}
