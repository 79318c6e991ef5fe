//! These tests hash temporary files, and check the cache's limits and how it detects a replaced
//! executable.

use std::io::{Seek, Write};

use weir_limits::{Layer, Settings};

use super::*;

fn file(contents: &str) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(contents.as_bytes()).unwrap();
    file.rewind().unwrap();
    file
}

fn wait_for(hashes: &BinaryHashCache, hash: BinaryHash) -> HashedBinary {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    runtime.block_on(hash.wait(&hashes.limits)).unwrap()
}

/// Hashes a new file with these `contents`, as if it were the executable at `path`.
fn hash_contents(hashes: &BinaryHashCache, path: &str, contents: &str) -> HashedBinary {
    wait_for(
        hashes,
        hashes.get_or_start(path.into(), file(contents)).unwrap(),
    )
}

#[test]
fn the_number_of_concurrent_hashes_is_bounded() {
    // This is the default number of files that may be hashed at once.
    const MAX_JOBS: usize = 32;
    let hashes = BinaryHashCache::new(&Limits::default());
    let contents = "a".repeat(3_000_000);
    let large = file(&contents);
    let start_large = || {
        hashes
            .get_or_start("/large".into(), large.try_clone().unwrap())
            .unwrap()
    };
    let start_other = |number| hashes.get_or_start(format!("/{number}").into(), file(""));

    // Any number of connections from one program count as one job.
    let waiters: Vec<_> = (0..100).map(|_| start_large()).collect();
    let _others: Vec<_> = (1..MAX_JOBS)
        .map(|number| start_other(number).unwrap())
        .collect();
    assert!(start_other(MAX_JOBS).is_none());

    let expected = weir_text::hex(aws_lc_rs::digest::digest(&SHA256, contents.as_bytes()));
    for hash in waiters {
        assert_eq!(*wait_for(&hashes, hash).sha256, expected);
    }
    assert!(start_other(MAX_JOBS).is_some());
    assert!(matches!(start_large(), BinaryHash::Known(_)));
}

#[test]
fn a_hash_that_differs_from_the_first_at_its_path_is_a_change() {
    let hashes = BinaryHashCache::new(&Limits::default());
    assert_eq!(
        &*hash_contents(&hashes, "/a", "abc").sha256,
        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    );
    let changes = ["abc", "other", "other", "abc"]
        .map(|contents| hash_contents(&hashes, "/a", contents).changed);
    assert_eq!(changes, [false, true, true, false]);
}

#[test]
fn the_least_recently_used_program_is_evicted() {
    let mut settings = Settings::default();
    settings
        .set(Layer::Operator, "identity.programs", "2")
        .unwrap();
    let hashes = BinaryHashCache::new(&Limits::new(&settings));

    // `/c` evicts `/b`, whose new contents then count as a first use.
    for (path, contents, changed) in [
        ("/a", "1", false),
        ("/b", "1", false),
        ("/a", "22", true),
        ("/c", "1", false),
        ("/a", "333", true),
        ("/b", "22", false),
    ] {
        assert_eq!(
            hash_contents(&hashes, path, contents).changed,
            changed,
            "{path} with {contents}"
        );
    }
}
