//! What a VM's guest sends: frames on its channel, and the changes to a tree that it was lent.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::json;
use weir_vm::fuzzing;

use crate::{splits, within};

/// A stream's own state, for the seven bytes of the frame that opens it.
const BYTES_FOR_A_BYTE: usize = 256;
const NAMES: [&str; 8] = ["a", "file", "dir", "link", "frozen", "..", ".", ""];

pub(crate) fn channel(input: &[u8]) {
    for ends in splits(input) {
        let starts = [0].into_iter().chain(ends.iter().copied());
        let pieces = starts.zip(&ends).map(|(start, end)| &input[start..*end]);
        within(64 * 1024 + BYTES_FOR_A_BYTE * input.len(), || fuzzing::channel(pieces));
    }
}

/// Each four bytes are one entry, since chance would seldom write JSON. Nothing outside the tree may change, nor
/// what is read-only in it, and no file may become set-user-id.
pub(crate) fn tree(input: &[u8]) {
    let scratch = tempfile::tempdir().unwrap();
    // Deep enough that an entry that did get out would still be in the scratch directory.
    let top = scratch.path().canonicalize().unwrap().join("1/2/3/4/5/6");
    let (root, outside) = (top.join("root"), top.join("outside"));
    for directory in [root.join("dir"), root.join("frozen"), outside.join("dir")] {
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.with_file_name("file"), "old").and(fs::write(directory.join("file"), "old")).unwrap();
    }
    symlink(&outside, root.join("link")).unwrap();

    let mut stream = Vec::new();
    let (entries, rest) = input.as_chunks();
    for &[kind, path, target, mode] in entries.iter().take(32) {
        let text = |path: &Path| json!({"Unix": path.as_os_str().as_encoded_bytes()});
        let names = [path, path >> 3, kind >> 2].map(|number| NAMES[usize::from(number % 8)]);
        let path = names[..usize::from(path >> 6)].join("/");
        // The owner keeps every right, so that the tree can be read and removed afterwards.
        let (mode, size) = (u32::from(mode) << 4 | 0o700, usize::from(target % 4));
        let targets = [outside.clone(), outside.join("file"), root.join("frozen"), "..".into(), "dir".into()];
        let change = match kind % 4 {
            0 => json!("Removed"),
            1 => json!({"Directory": {"mode": mode}}),
            2 => json!({"File": {"mode": mode, "size": size, "modified": [target, -1]}}),
            _ => json!({"Link": {"target": text(&targets[usize::from(target) % targets.len()])}}),
        };
        let entry = json!({"path": text(path.as_ref()), "change": change}).to_string();
        stream.extend(u32::try_from(entry.len()).unwrap().to_le_bytes());
        stream.extend(entry.bytes().chain(b"new".iter().copied().take(if kind % 4 == 2 { size } else { 0 })));
    }
    stream.extend(if rest.is_empty() { b"\x04\0\0\0null" } else { rest });

    let is_guarded = |path: &Path| {
        path.starts_with(root.join("frozen")) || !(path.starts_with(&root) || path.starts_with(top.join("saved")))
    };
    let guarded = || Vec::from_iter(walk(scratch.path()).into_iter().filter(|(path, ..)| is_guarded(path)));
    let before = guarded();
    fuzzing::tree(&root, &root.join("frozen"), top.join("saved"), &stream);
    assert_eq!(guarded(), before);
    assert!(walk(&root).iter().all(|(_, mode, _)| mode & 0o6000 == 0));
}

/// Each path, with its mode and a file's contents.
fn walk(path: &Path) -> Vec<(PathBuf, u32, Vec<u8>)> {
    let found = path.symlink_metadata().unwrap();
    let mut all = vec![(path.into(), found.mode(), if found.is_file() { fs::read(path).unwrap() } else { Vec::new() })];
    if found.is_dir() {
        all.extend(fs::read_dir(path).unwrap().flat_map(|entry| walk(&entry.unwrap().path())));
    }
    all.sort();
    all
}
