//! Where the sandbox's home is kept on the host.
//!
//! ```text
//! STATE/homes/format         the version of this layout
//! STATE/homes/NAME-HASH/
//!     project                the path of the project that it belongs to
//!     home/                  $HOME inside
//! ```

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::Home;
use super::layout::{Access, Source};
use super::paths::Resolved;
use crate::error::{During, Error, Step};

const FORMAT: &str = "1\n";

#[derive(Debug)]
pub(crate) struct Store {
    kind: Kind,
    /// The host's home, which has the same path as the sandbox's.
    pub(crate) path: PathBuf,
    /// The state directory, when a mask needs it as a mount point.
    masked_state: Option<PathBuf>,
}

#[derive(Debug)]
enum Kind {
    Project { homes: PathBuf, entry: PathBuf, project: PathBuf },
    Dir(PathBuf),
    Ephemeral,
}

impl Store {
    pub(super) fn new(asked: &Home, cwd: &Path, state: &Path, project: &Path, path: &Path) -> Result<Store, Error> {
        let kind = match asked {
            Home::Ephemeral => Kind::Ephemeral,
            Home::Dir(dir) => match Resolved::new(&cwd.join(dir)).path {
                dir if dir.starts_with(state) => return Err(Error::OverlapsState { path: dir, state: state.into() }),
                dir => Kind::Dir(dir),
            },
            Home::Kept(dir) => Kind::Dir(Resolved::new(&cwd.join(dir)).path),
            Home::Project => {
                let homes = state.join("homes");
                Kind::Project { entry: homes.join(entry_name(project)), homes, project: project.into() }
            }
        };
        Ok(Store { kind, path: path.into(), masked_state: None })
    }

    pub(super) fn needing(self, masked_state: Option<PathBuf>) -> Store {
        Store { masked_state, ..self }
    }

    pub(super) fn source(&self) -> Source {
        match &self.kind {
            Kind::Project { entry, .. } => Source::host(&entry.join("home"), Access::Write, true),
            Kind::Dir(dir) => Source::host(dir, Access::Write, true),
            Kind::Ephemeral => Source::Scratch { writable: true },
        }
    }

    /// Makes the directories that the plan mounts.
    pub(crate) fn create(&self) -> Result<(), Error> {
        let make = |dir: &Path| DirBuilder::new().recursive(true).mode(0o700).create(dir).during_at(Step::Home, dir);
        self.masked_state.as_deref().map_or(Ok(()), make)?;
        match &self.kind {
            Kind::Ephemeral => Ok(()),
            Kind::Dir(dir) => make(dir),
            Kind::Project { homes, entry, project } => {
                make(homes)?;
                if !claim(&homes.join("format"), FORMAT.as_bytes()).during_at(Step::Home, homes)? {
                    return Err(Error::HomeFormat(homes.join("format")));
                }
                make(&entry.join("home"))?;
                // The hash is short, so two projects could share it. They must not share log-ins.
                match claim(&entry.join("project"), project.as_os_str().as_bytes()) {
                    Ok(true) => Ok(()),
                    Ok(false) => Err(io::Error::other("it belongs to another project")).during_at(Step::Home, entry),
                    Err(error) => Err(error).during_at(Step::Home, entry),
                }
            }
        }
    }

    /// A git configuration with the user's name and email alone.
    pub(crate) fn git_identity(&self) -> Option<String> {
        let files = [".config/git/config", ".gitconfig"].map(|name| fs::read_to_string(self.path.join(name)));
        let lines: String = files.iter().flatten().flat_map(|text| identity_lines(text)).collect();
        (!lines.is_empty()).then(|| format!("[user]\n{lines}"))
    }
}

/// Writes `text` to a new file, and says whether the file now holds it.
fn claim(path: &Path, text: &[u8]) -> io::Result<bool> {
    match fs::read(path) {
        Ok(found) if !found.is_empty() => return Ok(found == text),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    // No truncation: two first runs may be writing the same bytes at once.
    File::options().write(true).create(true).truncate(false).open(path)?.write_all(text)?;
    Ok(true)
}

/// The project's name for people, and FNV-1a of its path, which no upgrade changes.
pub(crate) fn entry_name(project: &Path) -> String {
    let bytes = project.as_os_str().as_bytes().iter();
    let hash =
        bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    let name = project.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c)).take(32).collect();
    format!("{name}-{hash:016x}")
}

fn identity_lines(config: &str) -> Vec<String> {
    let mut in_user = false;
    let mut kept = Vec::new();
    for line in config.lines().map(str::trim) {
        if line.starts_with('[') {
            in_user = line.eq_ignore_ascii_case("[user]");
        } else if let Some((key, value)) = line.split_once('=')
            && in_user
            && ["name", "email"].iter().any(|wanted| key.trim().eq_ignore_ascii_case(wanted))
        {
            kept.push(format!("\t{} = {}\n", key.trim(), value.trim()));
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_name_and_email_are_copied() {
        let config =
            "[github]\n name = x\n[User]\n name = A B\n signingkey = K\n email=a@b\n[http]\n extraheader = T\n";
        assert_eq!(identity_lines(config), ["\tname = A B\n", "\temail = a@b\n"]);
    }

    #[test]
    fn a_project_keeps_its_entry_and_an_unknown_format_is_refused() {
        let state = tempfile::tempdir().unwrap();
        let root = Path::new("/");
        let store = Store::new(&Home::Project, root, state.path(), Path::new("a"), root).unwrap();
        store.create().unwrap();
        assert!(state.path().join("homes/a-af63dc4c8601ec8c/home").is_dir());
        fs::write(state.path().join("homes/format"), "2\n").unwrap();
        assert!(matches!(store.create(), Err(Error::HomeFormat(_))));
    }
}
