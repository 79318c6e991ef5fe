//! A program that the operator file tells weir to run on the host.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::process::Command;

/// A program in one of these belongs to the system, and no sandbox can write it.
const SYSTEM_DIRECTORIES: [&str; 4] = ["/bin", "/nix", "/sbin", "/usr"];

/// A command line of the operator file. It runs in that file's directory, outside every sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostCommand {
    words: Vec<String>,
    directory: PathBuf,
}

impl HostCommand {
    /// The first word is the program, and `directory` is the operator file's.
    pub fn new(words: &[String], directory: &Path) -> Self {
        Self { words: words.to_vec(), directory: directory.into() }
    }

    /// Prepares a process whose output is piped, and which is killed when its handle is dropped.
    pub fn to_command(&self) -> io::Result<Command> {
        let (program, arguments) = self.words.split_first().ok_or_else(|| io::Error::other("the command is empty"))?;
        let directory = std::path::absolute(self.directory.join("."))?;
        let mut command = Command::new(if program.contains('/') { directory.join(program) } else { program.into() });
        command.args(arguments).current_dir(directory).stdout(Stdio::piped()).kill_on_drop(true);
        Ok(command)
    }

    /// The files that the command line names. A sandbox that could change one would have a way onto the host.
    ///
    /// These are the program, each argument that is a file, and each file inside an argument such as `--config=FILE`
    /// or the script of `sh -c`. What the program goes on to load by itself cannot be known.
    pub fn referenced_files(&self) -> Vec<PathBuf> {
        let is_separator = |c: char| c.is_whitespace() || "=;|&<>()`'\"".contains(c);
        let names = self.words.iter().flat_map(|word| word.split(is_separator).chain([word.as_str()]));
        let mut files: Vec<_> = names.map(|name| self.directory.join(name)).filter(|path| path.is_file()).collect();
        files.extend(self.program_on_path());
        files.sort();
        files.dedup();
        files
    }

    /// The program that `PATH` leads to, such as one in a project's `.venv/bin`, unless it is the system's.
    fn program_on_path(&self) -> Option<PathBuf> {
        let program = self.words.first().filter(|program| !program.contains('/'))?;
        let is_executable =
            |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
        let path = std::env::var_os("PATH")?;
        let found =
            std::env::split_paths(&path).map(|entry| self.directory.join(entry).join(program)).find(is_executable)?;
        if SYSTEM_DIRECTORIES.iter().any(|system| found.starts_with(system)) { None } else { Some(found) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_in_a_command_line_is_found() {
        let directory = tempfile::tempdir().unwrap();
        let names = ["a b.sh", "get.sh", "settings.json"].map(|name| directory.path().join(name));
        names.iter().for_each(|name| std::fs::write(name, "").unwrap());
        let words = ["./a b.sh", "-c", "x=$(./get.sh|head)", "--config=settings.json", "absent"].map(String::from);
        assert_eq!(HostCommand::new(&words, directory.path()).referenced_files(), names);
    }
}
