//! This module reads the `filesystem_policy` section.

use std::path::{Component, Path, PathBuf};

use weir_limits::{Settings, policy};

use crate::model::filesystem::FilesystemSection;
use crate::syntax::keys;
use crate::syntax::message::limit_message;
use crate::syntax::node::Node;

/// A program needs these paths in order to use the network at all, so they are added to a policy
/// that has a network entry.
const BASELINE_READ_ONLY: [&str; 7] = [
    "/usr",
    "/lib",
    "/etc",
    "/app",
    "/var/log",
    "/proc",
    "/dev/urandom",
];
const BASELINE_READ_WRITE: [&str; 1] = ["/tmp"];

/// Reads the section, and adds the baseline paths that it does not list if the policy `has_network`
/// entries.
pub(super) fn read(node: Node<'_>, has_network: bool, settings: &Settings) -> FilesystemSection {
    let fields = node.fields("`filesystem_policy`", keys::FILESYSTEM);
    let read_paths = |name: &str| -> Vec<PathBuf> {
        fields
            .list(name)
            .filter_map(|node| read_path(node, name == "read_write", settings))
            .collect()
    };
    let mut read_only = read_paths("read_only");
    let mut read_write = read_paths("read_write");
    let max_paths = settings.get(policy::FILESYSTEM_PATHS);
    if (read_only.len() + read_write.len()) as u64 > max_paths {
        node.error(limit_message(
            "there are too many paths",
            policy::FILESYSTEM_PATHS,
            max_paths,
        ));
    }

    let mut baseline = Vec::new();
    if has_network {
        let unlisted = |paths: &[&str]| -> Vec<PathBuf> {
            let paths = paths.iter().map(PathBuf::from);
            paths
                .filter(|path| !read_only.contains(path) && !read_write.contains(path))
                .collect()
        };
        let readable = unlisted(&BASELINE_READ_ONLY);
        let writable = unlisted(&BASELINE_READ_WRITE);
        baseline = [&readable[..], &writable[..]].concat();
        read_only.extend(readable);
        read_write.extend(writable);
    }
    FilesystemSection {
        read_only,
        read_write,
        include_workdir: fields.is_true("include_workdir"),
        baseline,
    }
}

/// Reads one path, and normalizes repeated and trailing slashes.
fn read_path(node: Node<'_>, is_writable: bool, settings: &Settings) -> Option<PathBuf> {
    let text = node.text()?;
    let path = Path::new(text);
    let max_bytes = settings.get(policy::FILESYSTEM_PATH_BYTES);
    if text.len() as u64 > max_bytes {
        node.error(limit_message(
            "the path is too long",
            policy::FILESYSTEM_PATH_BYTES,
            max_bytes,
        ));
    } else if !path.is_absolute() {
        node.error_with_help(
            "the path must be absolute",
            "`~` and variables are not expanded",
        );
    } else if text.contains('\0') || path.components().any(|part| part == Component::ParentDir) {
        node.error("the path may not hold `..` or a NUL");
    } else if is_writable && path.parent().is_none() {
        node.error_with_help(
            "`/` may not be writable",
            "list the directories that the command writes to",
        );
    }
    Some(path.components().collect())
}
