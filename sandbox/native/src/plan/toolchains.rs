//! This module shares the user's toolchains: the directories on `PATH`, and the installations that
//! their links and shims lead to.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use weir_sys::path::ResolvedPath;

use crate::mount_table::{Access, MountSource, MountTable};

/// Version managers and installers keep programs, but no credentials, in these directories of the
/// home.
const INSTALL_ROOTS: [&str; 21] = [
    ".rustup",
    ".pyenv",
    ".rbenv",
    ".nodenv",
    ".goenv",
    ".asdf",
    ".volta",
    ".nvm/versions",
    ".sdkman/candidates",
    ".bun/install/global",
    ".local/pipx",
    ".local/share/pipx",
    ".local/share/uv/python",
    ".local/share/uv/tools",
    ".local/share/mise",
    ".local/share/fnm",
    ".local/share/pnpm",
    "miniconda3",
    "anaconda3",
    "miniforge3",
    "sdk",
];
/// These variables name the root of a toolchain.
const ROOT_VARIABLES: [&str; 3] = ["RUSTUP_HOME", "PYENV_ROOT", "JAVA_HOME"];
/// A directory that has one of these next to its `bin` is one installation: a virtual environment,
/// conda, Go, a JDK or Node.
const INSTALL_MARKERS: [&str; 5] = [
    "pyvenv.cfg",
    "conda-meta",
    "pkg/tool",
    "lib/modules",
    "include/node",
];
/// These system directories are not searched, because their thousands of links lead nowhere new.
const UNSEARCHED: [&str; 2] = ["/usr/bin", "/usr/sbin"];

/// Adds the toolchains to `layout`, read-only.
pub(super) fn share(layout: &mut MountTable, home: &Path, state: &Path) {
    let named = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let managers = INSTALL_ROOTS
        .iter()
        .map(|root| home.join(root))
        .filter(|root| root.exists());
    let managers = managers.chain(ROOT_VARIABLES.into_iter().filter_map(named));
    let mut finder = ToolchainFinder {
        layout,
        home,
        state,
        roots: managers.map(|root| ResolvedPath::new(&root)).collect(),
    };
    for root in ROOT_VARIABLES.into_iter().filter_map(named) {
        finder.add(&ResolvedPath::new(&root));
    }

    let mut directories: Vec<PathBuf> =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    directories.extend(named("VIRTUAL_ENV").map(|venv| venv.join("bin")));
    directories.extend(
        env::current_dir()
            .ok()
            .map(|cwd| cwd.join(".venv/bin"))
            .filter(|bin| bin.exists()),
    );
    directories.retain(|directory| directory.is_absolute());
    directories.sort();
    directories.dedup();
    for directory in &directories {
        finder.search(&ResolvedPath::new(directory));
    }

    // After `pip install`, this pyenv hook tries to rewrite the read-only shims, and so turns
    // success into failure.
    for hook in finder
        .roots
        .iter()
        .map(|root| root.path.join("pyenv.d/exec/pip-rehash.bash"))
    {
        if finder.layout.is_visible(&hook) && !finder.layout.is_writable(&hook) && hook.is_file() {
            finder.layout.insert(&hook, MountSource::File(Vec::new()));
        }
    }
}

fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o111 != 0)
}

fn is_real_directory(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|metadata| metadata.is_dir())
}

/// Follows `PATH` to the installations behind it, and shares each one.
struct ToolchainFinder<'a> {
    layout: &'a mut MountTable,
    home: &'a Path,
    state: &'a Path,
    /// The trees of the version managers that are installed.
    roots: Vec<ResolvedPath>,
}

impl ToolchainFinder<'_> {
    /// Shares one directory of `PATH`, and the installations that the links in it lead to.
    fn search(&mut self, directory: &ResolvedPath) {
        if !directory.exists
            || UNSEARCHED
                .iter()
                .any(|system| directory.path == Path::new(system))
        {
            return;
        }
        if self.layout.is_writable(&directory.path) || self.has_untrusted_link(directory) {
            // The sandbox can write here, so these links are trusted only as far as a version
            // manager's tree.
            let python = ResolvedPath::new(&directory.path.join("python"));
            if let Some(root) = self.version_manager_root(&python.path) {
                self.add(&ResolvedPath::new(&root));
            }
            return;
        }

        self.add_installation(&directory.path);
        self.add(directory);
        if directory.path.join("rustup").exists() && env::var_os("RUSTUP_HOME").is_none() {
            self.add(&ResolvedPath::new(&self.home.join(".rustup")));
        }

        let entries = fs::read_dir(&directory.path)
            .into_iter()
            .flatten()
            .flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())) {
            let program = ResolvedPath::new(&entry.path());
            if !program.exists || self.has_untrusted_link(&program) || !is_executable(&program.path)
            {
                continue;
            }
            if let Some(parent) = program
                .path
                .parent()
                .filter(|parent| *parent != directory.path)
            {
                self.add_installation(parent);
            }
            self.add(&program);
        }
    }

    /// Shares the installation that a directory of programs belongs to. Its parent is never shared
    /// just for being the parent, since `~/.cargo` has credentials.
    fn add_installation(&mut self, programs: &Path) {
        if let Some(root) = self.version_manager_root(programs) {
            return self.add(&ResolvedPath::new(&root));
        }
        if let Some(packages) = programs
            .ancestors()
            .filter(|ancestor| ancestor.ends_with("node_modules"))
            .last()
        {
            return self.add(&ResolvedPath::new(packages));
        }
        if !programs.ends_with("bin") {
            return;
        }
        let Some(prefix) = programs.parent() else {
            return;
        };
        if self.layout.is_visible(prefix)
            || prefix == self.home
            || prefix == self.home.join(".local")
        {
            return;
        }

        if INSTALL_MARKERS
            .iter()
            .any(|mark| prefix.join(mark).exists())
        {
            self.add(&ResolvedPath::new(prefix));
            // A virtual environment's interpreter is a link into the installation that it was
            // created from.
            let python = ResolvedPath::new(&programs.join("python"));
            if let Some(base) = python.path.parent()
                && is_executable(&python.path)
                && !base.starts_with(prefix)
                && self.layout.is_visible(prefix)
                && !self.has_untrusted_link(&python)
            {
                self.add_installation(base);
                self.add(&python);
            }
        } else if is_real_directory(&prefix.join("lib")) {
            let parts = ["bin", "lib", "lib64", "libexec", "include", "share"]
                .map(|part| prefix.join(part));
            for part in parts.iter().filter(|part| is_real_directory(part)) {
                self.add(&ResolvedPath::new(part));
            }
        }
    }

    /// Returns the version manager's tree that contains `path`.
    fn version_manager_root(&self, path: &Path) -> Option<PathBuf> {
        let root = self
            .roots
            .iter()
            .find(|root| path.starts_with(&root.path) && !self.has_untrusted_link(root))?;
        Some(root.path.clone())
    }

    /// Returns whether a path goes through a link that an earlier sandbox could have created.
    fn has_untrusted_link(&self, resolved: &ResolvedPath) -> bool {
        resolved
            .link_paths()
            .any(|link| self.layout.is_writable(link))
    }

    /// Shares a path read-only, unless it is untrusted, contains the home, or is in the state
    /// directory.
    fn add(&mut self, resolved: &ResolvedPath) {
        let path = &resolved.path;
        if !resolved.exists
            || self.has_untrusted_link(resolved)
            || self.home.starts_with(path)
            || path.starts_with(self.state)
        {
            return;
        }
        if self.layout.is_visible(path) || self.layout.has_entry(path) {
            self.layout.insert_links(resolved);
        } else {
            let as_owner = path.starts_with(self.home);
            self.layout.share(resolved, Access::Read, as_owner);
        }
    }
}
