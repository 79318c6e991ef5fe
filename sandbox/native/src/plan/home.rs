//! Where the sandbox's home is kept on the host.
//!
//! ```text
//! STATE/homes/format         the version of this layout
//! STATE/homes/NAME-HASH/
//!     project                the path of the project that it belongs to
//!     home/                  $HOME inside
//! STATE/notices/NAME-HASH-HASH   there once a notice has been given for the project
//! ```

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::HomeMode;
use super::layout::{Access, MountSource};
use super::paths::ResolvedPath;
use crate::error::{Error, SetupStep, StepContext};

const FORMAT: &str = "1\n";

#[derive(Debug)]
pub(crate) struct HomeStorage {
    kind: HomeKind,
    /// The host's home, which has the same path as the sandbox's.
    pub(crate) path: PathBuf,
    /// Directories of the host's that something is mounted on, such as the state directory under its mask.
    pub(super) mount_points: Vec<PathBuf>,
    /// The files that record which notices this run gives.
    notices: Vec<PathBuf>,
}

#[derive(Debug)]
enum HomeKind {
    Project { homes: PathBuf, entry: PathBuf, project: PathBuf },
    Dir(PathBuf),
    Ephemeral,
}

impl HomeStorage {
    pub(super) fn new(
        home: &HomeMode,
        cwd: &Path,
        state: &Path,
        project: &Path,
        path: &Path,
    ) -> Result<HomeStorage, Error> {
        let kind = match home {
            HomeMode::Ephemeral => HomeKind::Ephemeral,
            HomeMode::Dir(dir) => match ResolvedPath::new(&cwd.join(dir)).path {
                dir if dir.starts_with(state) => return Err(Error::OverlapsState { path: dir, state: state.into() }),
                dir => HomeKind::Dir(dir),
            },
            HomeMode::LongLived(dir) => HomeKind::Dir(ResolvedPath::new(&cwd.join(dir)).path),
            HomeMode::Project => {
                let homes = state.join("homes");
                HomeKind::Project { entry: homes.join(project_key(project)), homes, project: project.into() }
            }
        };
        Ok(HomeStorage { kind, path: path.into(), mount_points: Vec::new(), notices: Vec::new() })
    }

    pub(super) fn is_per_project(&self) -> bool {
        matches!(self.kind, HomeKind::Project { .. })
    }

    /// Those of `notices` that the user has not been given for this project yet.
    pub(super) fn filter_new_notices(&mut self, state: &Path, project: &Path, mut notices: Vec<String>) -> Vec<String> {
        notices.retain(|notice| {
            let file =
                state.join("notices").join(format!("{}-{:016x}", project_key(project), fnv1a(notice.as_bytes())));
            let is_new = !file.exists() && !self.notices.contains(&file);
            self.notices.extend(is_new.then_some(file));
            is_new
        });
        notices
    }

    pub(super) fn source(&self) -> MountSource {
        match &self.kind {
            HomeKind::Project { entry, .. } => MountSource::host(&entry.join("home"), Access::Write, true),
            HomeKind::Dir(dir) => MountSource::host(dir, Access::Write, true),
            HomeKind::Ephemeral => MountSource::Tmpfs { writable: true },
        }
    }

    /// Makes the directories that the plan mounts.
    pub(crate) fn create(&self) -> Result<(), Error> {
        let make =
            |dir: &Path| DirBuilder::new().recursive(true).mode(0o700).create(dir).during_at(SetupStep::Home, dir);
        self.mount_points.iter().try_for_each(|directory| make(directory))?;
        for notice in &self.notices {
            // Without a state directory to write, the notice is only given again.
            if notice.parent().is_some_and(|all| make(all).is_ok()) {
                let _ = File::create_new(notice);
            }
        }
        match &self.kind {
            HomeKind::Ephemeral => Ok(()),
            HomeKind::Dir(dir) => make(dir),
            HomeKind::Project { homes, entry, project } => {
                make(homes)?;
                if !write_or_compare(&homes.join("format"), FORMAT.as_bytes()).during_at(SetupStep::Home, homes)? {
                    return Err(Error::HomeFormat(homes.join("format")));
                }
                make(&entry.join("home"))?;
                // The hash is short, so two projects could share it. They must not share log-ins.
                match write_or_compare(&entry.join("project"), project.as_os_str().as_bytes()) {
                    Ok(true) => Ok(()),
                    Ok(false) => {
                        Err(io::Error::other("it belongs to another project")).during_at(SetupStep::Home, entry)
                    }
                    Err(error) => Err(error).during_at(SetupStep::Home, entry),
                }
            }
        }
    }
}

/// Writes `text` to a new file, and says whether the file now holds it.
fn write_or_compare(path: &Path, text: &[u8]) -> io::Result<bool> {
    match weir_files::read(path, libc::PATH_MAX as u64) {
        Ok(existing) if !existing.is_empty() => return Ok(existing == text),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    // No truncation: two first runs may be writing the same bytes at once.
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?
        .write_all(text)?;
    Ok(true)
}

/// The project's name for people, and FNV-1a of its path, which no upgrade changes.
pub(crate) fn project_key(project: &Path) -> String {
    let name = project.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c)).take(32).collect();
    format!("{name}-{:016x}", fnv1a(project.as_os_str().as_bytes()))
}

fn fnv1a(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn project_home_has_a_stable_name_and_an_unknown_format_is_rejected() {
        let state = tempfile::tempdir().unwrap();
        let root = Path::new("/");
        let store = HomeStorage::new(&HomeMode::Project, root, state.path(), Path::new("a"), root).unwrap();
        store.create().unwrap();
        assert!(state.path().join("homes/a-af63dc4c8601ec8c/home").is_dir());
        std::fs::write(state.path().join("homes/format"), "2\n").unwrap();
        assert!(matches!(store.create(), Err(Error::HomeFormat(_))));
    }
}
