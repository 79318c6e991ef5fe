//! Putting a profile's files into the home. Init is confined by now, so a link that an earlier run left leads nowhere
//! that the command could not write itself.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use serde_json::{Map, Value};

/// If both the file and `text` are JSON objects, the file keeps its other keys, where programs keep their state.
pub(crate) fn put(path: &Path, text: &str, most: u64) -> io::Result<()> {
    let (mut old, mut new) = (Vec::new(), text.as_bytes().to_vec());
    if path.symlink_metadata().is_ok_and(|found| found.is_file()) {
        File::open(path)?.take(most + 1).read_to_end(&mut old)?;
    }
    if old.len() as u64 > most || old == new {
        return Ok(());
    }
    if let [Ok(kept), Ok(ours)] = [&old, &new].map(|json| serde_json::from_slice::<Map<String, Value>>(json)) {
        let mut merged = kept.clone();
        merged.extend(ours);
        if merged == kept {
            return Ok(());
        }
        new = serde_json::to_vec_pretty(&merged)?;
    }
    // Another run of the project may be reading it.
    let fresh = path.with_extension(format!("weir-{:08x}", fastrand::u32(..)));
    path.parent().map_or(Ok(()), |parent| DirBuilder::new().recursive(true).mode(0o700).create(parent))?;
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&fresh)?;
    file.write_all(&new).and_then(|()| fs::rename(&fresh, path)).inspect_err(|_| drop(fs::remove_file(&fresh)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_home_file_keeps_its_other_keys_unless_it_is_too_large_to_read() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("a/b.json");
        let read = || serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap();
        let first = r#"{"a":1,"b":1}"#;
        put(&path, first, 0).unwrap();
        put(&path, r#"{"a":2}"#, first.len() as u64 - 1).unwrap();
        assert_eq!(read(), serde_json::json!({ "a": 1, "b": 1 }));
        put(&path, r#"{"a":2}"#, first.len() as u64).unwrap();
        assert_eq!(read(), serde_json::json!({ "a": 2, "b": 1 }));
        put(&path, "3", 100).unwrap();
        assert_eq!(read(), 3);
    }
}
