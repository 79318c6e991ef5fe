//! Reads `filesystem_policy`.

use std::path::{Component, Path, PathBuf};

use weir_limits::{Settings, policy};

use crate::syntax::diagnostic::limit_message;
use crate::syntax::keys;
use crate::syntax::node::Node;

/// What a program needs to use the network at all.
const BASELINE_READ_ONLY: [&str; 7] = ["/usr", "/lib", "/etc", "/app", "/var/log", "/proc", "/dev/urandom"];
const BASELINE_READ_WRITE: [&str; 1] = ["/tmp"];

/// The paths that a sandbox may see. All are absolute, and none holds `..`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilesystemSection {
    /// Readable.
    pub read_only: Vec<PathBuf>,
    /// Readable and writable.
    pub read_write: Vec<PathBuf>,
    /// Is the working directory writable too?
    pub include_workdir: bool,
    /// Those of the paths above that the file does not name, and that were added because it has a network entry.
    /// One that the host lacks is to be left out, not made.
    pub baseline: Vec<PathBuf>,
}

impl FilesystemSection {
    /// Without the baseline, which comes and goes with the network entries.
    pub fn without_baseline(&self) -> Self {
        let written = |paths: &[PathBuf]| paths.iter().filter(|path| !self.baseline.contains(path)).cloned().collect();
        Self {
            read_only: written(&self.read_only),
            read_write: written(&self.read_write),
            baseline: Vec::new(),
            ..*self
        }
    }
}

pub(super) fn read(node: Node<'_>, networked: bool, settings: &Settings) -> FilesystemSection {
    let fields = node.fields("`filesystem_policy`", keys::FILESYSTEM);
    let list = |name| fields.list(name).filter_map(|node| path(node, name == "read_write", settings)).collect();
    let (mut read_only, mut read_write): (Vec<_>, Vec<_>) = (list("read_only"), list("read_write"));
    let most = settings.get(policy::FILESYSTEM_PATHS);
    if (read_only.len() + read_write.len()) as u64 > most {
        node.error(limit_message("there are too many paths", policy::FILESYSTEM_PATHS, most));
    }
    let unlisted = |paths: &[&str]| -> Vec<PathBuf> {
        let paths = paths.iter().map(PathBuf::from);
        paths.filter(|path| networked && !read_only.contains(path) && !read_write.contains(path)).collect()
    };
    let (readable, writable) = (unlisted(&BASELINE_READ_ONLY), unlisted(&BASELINE_READ_WRITE));
    let baseline = [&readable[..], &writable[..]].concat();
    read_only.extend(readable);
    read_write.extend(writable);
    FilesystemSection {
        read_only,
        read_write,
        include_workdir: fields.flag("include_workdir").unwrap_or(false),
        baseline,
    }
}

fn path(node: Node<'_>, writable: bool, settings: &Settings) -> Option<PathBuf> {
    let text = node.text()?;
    let path = Path::new(text);
    let longest = settings.get(policy::FILESYSTEM_PATH_BYTES);
    if text.len() as u64 > longest {
        node.error(limit_message("the path is too long", policy::FILESYSTEM_PATH_BYTES, longest));
    } else if !path.is_absolute() {
        node.error(("the path must be absolute", "`~` and variables are not expanded"));
    } else if text.contains('\0') || path.components().any(|part| part == Component::ParentDir) {
        node.error("the path may not hold `..` or a NUL");
    } else if writable && path.parent().is_none() {
        node.error(("`/` may not be writable", "list the directories that the command writes to"));
    }
    Some(path.components().collect())
}
