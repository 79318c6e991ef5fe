//! This module decides where the sandbox's home is stored on the host, and creates that directory.
//!
//! ```text
//! STATE/homes/format         the version of this layout
//! STATE/homes/NAME-HASH/
//!     project                the path of the project that it belongs to
//!     home/                  the sandbox's $HOME
//! STATE/notices/NAME-HASH-HASH   exists once a notice has been shown for the project
//! ```

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use weir_git_guard::{project_key, stable_hash};
use weir_sys::path::resolve_path;

use super::options::HomeMode;
use crate::error::{Error, StepContext};
use crate::mount_table::MountSource;
use crate::setup_step::SetupStep;

const FORMAT: &str = "1\n";

/// The storage for a sandbox's home, and the other host directories that must exist before the
/// sandbox starts.
#[derive(Debug)]
pub struct HomeStorage {
    kind: HomeKind,
    /// The path of the home inside the sandbox.
    pub path: PathBuf,
    /// The host directories that something is mounted on, such as the state directory under its
    /// mask.
    pub(super) mount_points: Vec<PathBuf>,
    /// The files that record which notices this run shows.
    notices: Vec<PathBuf>,
}

#[derive(Debug)]
enum HomeKind {
    Project {
        homes: PathBuf,
        entry: PathBuf,
        project: PathBuf,
    },
    Dir(PathBuf),
    Ephemeral,
}

impl HomeStorage {
    /// Works out where a home of this mode is stored, without creating anything. `path` is the
    /// home's path inside the sandbox.
    pub(super) fn new(
        home: &HomeMode,
        cwd: &Path,
        state: &Path,
        project: &Path,
        path: &Path,
    ) -> Result<HomeStorage, Error> {
        let kind = match home {
            HomeMode::Ephemeral => HomeKind::Ephemeral,
            HomeMode::Dir(dir) => match resolve_path(&cwd.join(dir)) {
                dir if dir.starts_with(state) => {
                    return Err(Error::OverlapsState {
                        path: dir,
                        state: state.into(),
                    });
                }
                dir => HomeKind::Dir(dir),
            },
            HomeMode::LongLived(dir) => HomeKind::Dir(resolve_path(&cwd.join(dir))),
            HomeMode::Project => {
                let homes = state.join("homes");
                HomeKind::Project {
                    entry: homes.join(project_key(project)),
                    homes,
                    project: project.into(),
                }
            }
        };
        Ok(HomeStorage {
            kind,
            path: path.into(),
            mount_points: Vec::new(),
            notices: Vec::new(),
        })
    }

    /// Returns whether this is a project's own home, under the state directory.
    pub(super) fn is_per_project(&self) -> bool {
        matches!(self.kind, HomeKind::Project { .. })
    }

    /// Returns those of `notices` that the user has not yet been shown for this project.
    /// [`HomeStorage::create`] marks them as shown.
    pub(super) fn filter_new_notices(
        &mut self,
        state: &Path,
        project: &Path,
        mut notices: Vec<String>,
    ) -> Vec<String> {
        notices.retain(|notice| {
            let name = format!(
                "{}-{:016x}",
                project_key(project),
                stable_hash(notice.as_bytes())
            );
            let file = state.join("notices").join(name);
            let is_new = !file.exists() && !self.notices.contains(&file);
            if is_new {
                self.notices.push(file);
            }
            is_new
        });
        notices
    }

    /// Returns what is mounted at the home's path.
    pub(super) fn source(&self) -> MountSource {
        match &self.kind {
            HomeKind::Project { entry, .. } => MountSource::writable_as_owner(&entry.join("home")),
            HomeKind::Dir(dir) => MountSource::writable_as_owner(dir),
            HomeKind::Ephemeral => MountSource::Tmpfs { writable: true },
        }
    }

    /// Creates the directories that the plan mounts.
    pub fn create(&self) -> Result<(), Error> {
        let make = |dir: &Path| {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(dir)
                .during_at(SetupStep::Home, dir)
        };
        self.mount_points
            .iter()
            .try_for_each(|directory| make(directory))?;
        for notice in &self.notices {
            // Without a writable state directory, the only harm is that the notice is shown again.
            if notice.parent().is_some_and(|all| make(all).is_ok()) {
                let _ = File::create_new(notice);
            }
        }

        match &self.kind {
            HomeKind::Ephemeral => Ok(()),
            HomeKind::Dir(dir) => make(dir),
            HomeKind::Project {
                homes,
                entry,
                project,
            } => {
                make(homes)?;
                if !write_or_compare(&homes.join("format"), FORMAT.as_bytes())
                    .during_at(SetupStep::Home, homes)?
                {
                    return Err(Error::HomeFormat(homes.join("format")));
                }
                make(&entry.join("home"))?;
                // The hash is short, so two projects could have the same one. They must not share
                // log-ins.
                match write_or_compare(&entry.join("project"), project.as_os_str().as_bytes()) {
                    Ok(true) => Ok(()),
                    Ok(false) => Err(io::Error::other("it belongs to another project"))
                        .during_at(SetupStep::Home, entry),
                    Err(error) => Err(error).during_at(SetupStep::Home, entry),
                }
            }
        }
    }
}

/// Writes `text` to the file if it is missing or empty. Returns whether the file now contains
/// `text`.
fn write_or_compare(path: &Path, text: &[u8]) -> io::Result<bool> {
    match weir_files::read(path, libc::PATH_MAX as u64) {
        Ok(existing) if !existing.is_empty() => return Ok(existing == text),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    // The file is not truncated, because two first runs may be writing the same bytes at once.
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?
        .write_all(text)?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn project_home_has_a_stable_name_and_an_unknown_format_is_rejected() {
        let state = tempfile::tempdir().unwrap();
        let root = Path::new("/");
        let store =
            HomeStorage::new(&HomeMode::Project, root, state.path(), Path::new("a"), root).unwrap();
        store.create().unwrap();
        // The suffix is the FNV-1a hash of the project's path, "a".
        assert!(state.path().join("homes/a-af63dc4c8601ec8c/home").is_dir());

        std::fs::write(state.path().join("homes/format"), "2\n").unwrap();
        assert!(matches!(store.create(), Err(Error::HomeFormat(_))));
    }
}
