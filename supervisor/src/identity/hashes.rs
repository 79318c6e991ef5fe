//! The hash of each program, trusted on first use.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use aws_lc_rs::digest::{Context, SHA256};
use lru::LruCache;
use weir_limits::Limits;
use weir_limits::process::HASHES;

use crate::lock;

pub(super) struct Hashes {
    limits: Limits,
    known: Mutex<LruCache<Arc<Path>, Entry>>,
}

/// Each has its own lock, so that many connections from one large program hash it once.
type Entry = Arc<Mutex<Option<Known>>>;

struct Known {
    first: Arc<str>,
    latest: Arc<str>,
    stamp: Stamp,
}

/// Changes whenever the contents may have.
#[derive(PartialEq, Eq)]
struct Stamp {
    file: [u64; 3],
    times: [i64; 4],
}

pub(super) struct Seen {
    pub(super) path: Arc<Path>,
    pub(super) sha256: Arc<str>,
    /// Another file was first seen at this path.
    pub(super) changed: bool,
}

impl Hashes {
    pub(super) fn new(limits: &Limits) -> Self {
        Self { limits: limits.clone(), known: Mutex::new(LruCache::unbounded()) }
    }

    pub(super) fn of(&self, path: PathBuf, file: File, wanted: &dyn Fn() -> bool) -> Option<Seen> {
        let meta = file.metadata().ok()?;
        let stamp = Stamp {
            file: [meta.dev(), meta.ino(), meta.size()],
            times: [meta.mtime(), meta.mtime_nsec(), meta.ctime(), meta.ctime_nsec()],
        };
        let path: Arc<Path> = path.into();
        let entry = self.entry(&path);
        let mut entry = lock(&entry);
        if entry.as_ref().is_none_or(|known| known.stamp != stamp) {
            let latest = sha256(file, wanted)?;
            let first = entry.take().map_or_else(|| Arc::clone(&latest), |known| known.first);
            *entry = Some(Known { first, latest, stamp });
        }
        entry.as_ref().map(|known| Seen {
            path,
            sha256: Arc::clone(&known.latest),
            changed: known.first != known.latest,
        })
    }

    fn entry(&self, path: &Arc<Path>) -> Entry {
        let mut known = lock(&self.known);
        let entry = Arc::clone(known.get_or_insert(Arc::clone(path), Arc::default));
        while self.limits.check(HASHES, known.len()).is_err() {
            known.pop_lru();
        }
        self.limits.level(HASHES, known.len());
        entry
    }
}

fn sha256(mut file: File, wanted: &dyn Fn() -> bool) -> Option<Arc<str>> {
    let (mut hash, mut block) = (Context::new(&SHA256), vec![0; 64 * 1024]);
    while let length @ 1.. = file.read(&mut block).ok().filter(|_| wanted())? {
        hash.update(&block[..length]);
    }
    Some(weir_text::hex(hash.finish()).into())
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use weir_limits::{Layer, Settings};

    use super::*;

    fn see(hashes: &Hashes, path: &str, contents: &str) -> Seen {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(contents.as_bytes()).and_then(|()| file.rewind()).unwrap();
        hashes.of(path.into(), file, &|| true).unwrap()
    }

    #[test]
    fn a_new_hash_at_a_known_path_is_a_change() {
        let hashes = Hashes::new(&Limits::default());
        assert_eq!(
            &*see(&hashes, "/a", "abc").sha256,
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
        );
        let changes = ["abc", "other", "other", "abc"].map(|contents| see(&hashes, "/a", contents).changed);
        assert_eq!(changes, [false, true, true, false]);
    }

    #[test]
    fn the_least_recent_program_is_forgotten() {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, "identity.programs", "2").unwrap();
        let hashes = Hashes::new(&Limits::new(&settings));
        let visits = [("/a", "1"), ("/b", "1"), ("/a", "22"), ("/c", "1"), ("/a", "333"), ("/b", "22")];
        assert_eq!(
            visits.map(|(path, text)| see(&hashes, path, text).changed),
            [false, false, true, false, true, false]
        );
    }
}
