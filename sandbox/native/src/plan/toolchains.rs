//! The user's toolchains: the directories on PATH, and the install roots that their links and shims lead to.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::layout::{Access, MountSource, MountTable};
use super::paths::{ResolvedPath, is_real_directory};

/// Trees under the home that version managers and installers keep programs in, and no credentials.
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
/// A directory that holds one of these beside its `bin` is one installation: a venv, conda, Go, a JDK or Node.
const INSTALL_MARKERS: [&str; 5] = ["pyvenv.cfg", "conda-meta", "pkg/tool", "lib/modules", "include/node"];
/// The system's own, whose thousands of links lead nowhere new.
const UNSEARCHED: [&str; 2] = ["/usr/bin", "/usr/sbin"];

/// Adds the toolchains to `layout`, read-only.
pub(super) fn share(layout: &mut MountTable, home: &Path, state: &Path) {
    let named = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let managers = INSTALL_ROOTS.iter().map(|root| home.join(root)).filter(|root| root.exists());
    let managers = managers.chain(["RUSTUP_HOME", "PYENV_ROOT", "JAVA_HOME"].into_iter().filter_map(named));
    let mut finder =
        ToolchainFinder { layout, home, state, roots: managers.map(|root| ResolvedPath::new(&root)).collect() };
    for root in ["RUSTUP_HOME", "PYENV_ROOT", "JAVA_HOME"].into_iter().filter_map(named) {
        finder.add(&ResolvedPath::new(&root));
    }
    let mut directories: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    directories.extend(named("VIRTUAL_ENV").map(|venv| venv.join("bin")));
    directories.extend(env::current_dir().ok().map(|cwd| cwd.join(".venv/bin")).filter(|bin| bin.exists()));
    directories.retain(|directory| directory.is_absolute());
    directories.sort();
    directories.dedup();
    directories.iter().for_each(|directory| finder.search(&ResolvedPath::new(directory)));

    // After `pip install`, this hook of pyenv's rewrites the read-only shims, and turns success into failure.
    for hook in finder.roots.iter().map(|root| root.path.join("pyenv.d/exec/pip-rehash.bash")) {
        if finder.layout.is_visible(&hook) && !finder.layout.is_writable(&hook) && hook.is_file() {
            finder.layout.insert(&hook, MountSource::File(String::new()));
        }
    }
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o111 != 0)
}

struct ToolchainFinder<'a> {
    layout: &'a mut MountTable,
    home: &'a Path,
    state: &'a Path,
    roots: Vec<ResolvedPath>,
}

impl ToolchainFinder<'_> {
    fn search(&mut self, directory: &ResolvedPath) {
        if !directory.exists || UNSEARCHED.iter().any(|system| directory.path == Path::new(system)) {
            return;
        }
        if self.layout.is_writable(&directory.path) || self.has_untrusted_link(directory) {
            // The sandbox can write here, so these links are trusted only as far as a version manager's tree.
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
        let entries = fs::read_dir(&directory.path).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())) {
            let program = ResolvedPath::new(&entry.path());
            if !program.exists || self.has_untrusted_link(&program) || !is_executable(&program.path) {
                continue;
            }
            if let Some(parent) = program.path.parent().filter(|parent| *parent != directory.path) {
                self.add_installation(parent);
            }
            self.add(&program);
        }
    }

    /// Adds the installation that a directory of programs belongs to; never just its parent, as `~/.cargo` is.
    fn add_installation(&mut self, programs: &Path) {
        if let Some(root) = self.version_manager_root(programs) {
            return self.add(&ResolvedPath::new(&root));
        }
        if let Some(packages) = programs.ancestors().filter(|above| above.ends_with("node_modules")).last() {
            return self.add(&ResolvedPath::new(packages));
        }
        let Some(prefix) = programs.parent().filter(|_| programs.ends_with("bin")) else { return };
        if self.layout.is_visible(prefix) || prefix == self.home || prefix == self.home.join(".local") {
            return;
        }
        if INSTALL_MARKERS.iter().any(|mark| prefix.join(mark).exists()) {
            self.add(&ResolvedPath::new(prefix));
            let python = ResolvedPath::new(&programs.join("python"));
            if let Some(base) =
                python.path.parent().filter(|base| is_executable(&python.path) && !base.starts_with(prefix))
                && self.layout.is_visible(prefix)
                && !self.has_untrusted_link(&python)
            {
                self.add_installation(base);
                self.add(&python);
            }
        } else if is_real_directory(&prefix.join("lib")) {
            let parts = ["bin", "lib", "lib64", "libexec", "include", "share"].map(|part| prefix.join(part));
            parts.iter().filter(|part| is_real_directory(part)).for_each(|part| self.add(&ResolvedPath::new(part)));
        }
    }

    fn version_manager_root(&self, path: &Path) -> Option<PathBuf> {
        let root = self.roots.iter().find(|root| path.starts_with(&root.path) && !self.has_untrusted_link(root))?;
        Some(root.path.clone())
    }

    /// Whether the way to `found` passes a link that an earlier sandbox could have made.
    fn has_untrusted_link(&self, resolved: &ResolvedPath) -> bool {
        resolved.links.iter().any(|(link, _)| self.layout.is_writable(link))
    }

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
            self.layout.share(resolved, Access::Read, path.starts_with(self.home));
        }
    }
}
