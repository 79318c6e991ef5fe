//! Fuzz targets for what a VM's guest sends to the host: frames on its channel, and the changes to
//! a copied tree.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use weir_vm::fuzzing;

use crate::support::{LIMITS, splits, within};

/// The memory that the channel may use whatever its input.
const BASE_BYTES: usize = 64 * 1024;
/// The memory that each byte of input may cost, because a frame of seven bytes creates the state of
/// a whole stream.
const BYTES_PER_INPUT_BYTE: usize = 256;

/// The components that generated paths are made of. They name the prepared entries, or are special.
const PATH_COMPONENTS: [&str; 8] = ["a", "file", "dir", "link", "frozen", "..", ".", ""];
const MAX_ENTRIES: usize = 32;
/// The message that ends a stream of entries: a length, and JSON's `null`.
const END_OF_ENTRIES: &[u8] = b"\x04\0\0\0null";
const SET_ID_BITS: u32 = 0o6000;

/// Feeds the input to the host's end of a channel, split in several ways, and checks that memory
/// stays bounded.
pub(crate) fn channel(input: &[u8]) {
    for ends in splits(input) {
        let starts = [0].into_iter().chain(ends.iter().copied());
        let chunks = starts.zip(&ends).map(|(start, end)| &input[start..*end]);
        within(BASE_BYTES + BYTES_PER_INPUT_BYTE * input.len(), || {
            fuzzing::channel(chunks, &LIMITS)
        });
    }
}

/// Copies generated changes back to a real tree.
///
/// Nothing outside the tree may change, nor anything that is read-only in it, and no file may gain
/// a set-id bit.
pub(crate) fn tree(input: &[u8]) {
    let scratch = tempfile::tempdir().unwrap();
    // The tree is nested so deeply that even an entry that escaped with `..` would stay in the
    // scratch directory.
    let parent = scratch.path().canonicalize().unwrap().join("1/2/3/4/5/6");
    let root = parent.join("root");
    let read_only = root.join("frozen");
    let outside = parent.join("outside");
    let conflicts_dir = parent.join("saved");
    for directory in [&root.join("dir"), &read_only, &outside.join("dir")] {
        fs::create_dir_all(directory).unwrap();
        fs::write(directory.with_file_name("file"), "old").unwrap();
        fs::write(directory.join("file"), "old").unwrap();
    }
    symlink(&outside, root.join("link")).unwrap();

    // Random bytes would seldom be valid JSON, so each four bytes of input select one entry. Any
    // bytes left over replace the end marker.
    let link_targets = [
        outside.clone(),
        outside.join("file"),
        read_only.clone(),
        "..".into(),
        "dir".into(),
    ];
    let (selectors, leftover) = input.as_chunks();
    let mut stream = Vec::new();
    for selector in selectors.iter().take(MAX_ENTRIES) {
        append_entry(&mut stream, *selector, &link_targets);
    }
    stream.extend(if leftover.is_empty() {
        END_OF_ENTRIES
    } else {
        leftover
    });

    let is_protected = |path: &Path| {
        path.starts_with(&read_only)
            || !(path.starts_with(&root) || path.starts_with(&conflicts_dir))
    };
    let protected_entries = || {
        Vec::from_iter(
            walk(scratch.path())
                .into_iter()
                .filter(|entry| is_protected(&entry.path)),
        )
    };
    let before = protected_entries();
    fuzzing::tree(&root, &read_only, conflicts_dir.clone(), &stream);
    assert_eq!(protected_entries(), before);
    assert!(
        walk(&root)
            .iter()
            .all(|entry| entry.mode & SET_ID_BITS == 0)
    );
}

/// Appends the entry that four bytes of input select, with its data if it is a file.
fn append_entry(stream: &mut Vec<u8>, selector: [u8; 4], link_targets: &[PathBuf]) {
    let [kind, path_bits, detail, mode_bits] = selector;
    // The top two bits give the path's depth, and three bits select each component.
    let components =
        [path_bits, path_bits >> 3, kind >> 2].map(|bits| PATH_COMPONENTS[usize::from(bits % 8)]);
    let path = components[..usize::from(path_bits >> 6)].join("/");
    // The owner keeps every permission, so that the tree can be read and removed afterwards.
    let mode = u32::from(mode_bits) << 4 | 0o700;

    let mut data: &[u8] = &[];
    let change = match kind % 4 {
        0 => json!("Removed"),
        1 => json!({"Directory": {"mode": mode}}),
        2 => {
            data = &b"new"[..usize::from(detail % 4)];
            json!({"File": {"mode": mode, "size": data.len(), "modified": [detail, -1]}})
        }
        _ => {
            json!({"Link": {"target": path_json(&link_targets[usize::from(detail) % link_targets.len()])}})
        }
    };
    let entry = json!({"path": path_json(path.as_ref()), "change": change}).to_string();
    stream.extend(u32::try_from(entry.len()).unwrap().to_le_bytes());
    stream.extend(entry.bytes());
    stream.extend(data);
}

/// Encodes a path as serde encodes an `OsString`.
fn path_json(path: &Path) -> Value {
    json!({"Unix": path.as_os_str().as_encoded_bytes()})
}

/// The state of one path, for comparing a tree before and after.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct EntryState {
    path: PathBuf,
    mode: u32,
    content: Vec<u8>,
}

/// Returns the state of every path at and under `path`, in order.
fn walk(path: &Path) -> Vec<EntryState> {
    let metadata = path.symlink_metadata().unwrap();
    let content = if metadata.is_file() {
        fs::read(path).unwrap()
    } else {
        Vec::new()
    };
    let mut entries = vec![EntryState {
        path: path.into(),
        mode: metadata.mode(),
        content,
    }];
    if metadata.is_dir() {
        entries.extend(
            fs::read_dir(path)
                .unwrap()
                .flat_map(|entry| walk(&entry.unwrap().path())),
        );
    }
    entries.sort();
    entries
}
