//! [`HostCommand`]: a program that the operator file (weir's TOML configuration) tells weir to run
//! on the host, such as one that prints a secret.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::process::Command;

/// A program in one of these directories belongs to the system, and no sandbox can write to it.
const SYSTEM_DIRECTORIES: [&str; 4] = ["/bin", "/nix", "/sbin", "/usr"];

/// The characters other than whitespace that can delimit a file name in an option or a shell
/// script.
const FILE_NAME_DELIMITERS: &str = "=;|&<>()`'\"";

/// A command line from the operator file. It runs in that file's directory, outside every sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostCommand {
    words: Vec<String>,
    directory: PathBuf,
}

impl HostCommand {
    /// Creates a command whose first word is the program. `directory` is the operator file's
    /// directory.
    pub fn new(words: &[String], directory: &Path) -> Self {
        Self {
            words: words.to_vec(),
            directory: directory.into(),
        }
    }

    /// Prepares a process whose standard output is piped, and which is killed when its handle is
    /// dropped.
    pub fn to_command(&self) -> io::Result<Command> {
        let (program, arguments) = self
            .words
            .split_first()
            .ok_or_else(|| io::Error::other("the command is empty"))?;
        // The directory may be the empty path, which `absolute` rejects.
        let directory = std::path::absolute(self.directory.join("."))?;
        let program = if program.contains('/') {
            directory.join(program)
        } else {
            program.into()
        };

        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir(directory)
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        Ok(command)
    }

    /// Returns the files that the command line names. A sandbox that could change one of them could
    /// run code on the host.
    ///
    /// These are the program, each argument that is a file, and each file inside an argument such
    /// as `--config=FILE` or the script of `sh -c`. The files that the program goes on to load by
    /// itself cannot be known.
    pub fn referenced_files(&self) -> Vec<PathBuf> {
        let is_delimiter =
            |character: char| character.is_whitespace() || FILE_NAME_DELIMITERS.contains(character);
        let names = self
            .words
            .iter()
            .flat_map(|word| word.split(is_delimiter).chain([word.as_str()]));
        let mut files: Vec<_> = names
            .map(|name| self.directory.join(name))
            .filter(|path| path.is_file())
            .collect();
        files.extend(self.non_system_program());
        files.sort();
        files.dedup();
        files
    }

    /// Looks the program up in `PATH`, and returns it unless it is in a system directory. It might
    /// be in a project's `.venv/bin`, for example.
    fn non_system_program(&self) -> Option<PathBuf> {
        let name = self.words.first()?;
        // A program that is named by its path is found among the words, like any other file.
        if name.contains('/') {
            return None;
        }
        let search_path = std::env::var_os("PATH")?;
        let mut candidates =
            std::env::split_paths(&search_path).map(|entry| self.directory.join(entry).join(name));
        let program = candidates.find(|candidate| is_executable(candidate))?;
        if SYSTEM_DIRECTORIES
            .iter()
            .any(|system| program.starts_with(system))
        {
            None
        } else {
            Some(program)
        }
    }
}

fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_in_a_command_line_is_found() {
        let directory = tempfile::tempdir().unwrap();
        let paths = ["a b.sh", "get.sh", "settings.json"].map(|name| directory.path().join(name));
        for path in &paths {
            std::fs::write(path, "").unwrap();
        }
        let words = [
            "./a b.sh",
            "-c",
            "x=$(./get.sh|head)",
            "--config=settings.json",
            "absent",
        ]
        .map(String::from);
        assert_eq!(
            HostCommand::new(&words, directory.path()).referenced_files(),
            paths
        );
    }
}
