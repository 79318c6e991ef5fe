//! These tests check that the scan for files that the host runs, such as hooks, stays within its
//! limits on entries and memory.

use weir_limits::{Layer, Settings};

use super::*;

const HOOK_COUNT: usize = 999;
const HOOK_BYTES: usize = 100;
/// This much memory holds every hook's name, which costs about 160 bytes with its overhead, but not
/// every hook's text.
const BYTES_FOR_ALL_NAMES: usize = 256 << 10;
/// This much memory does not even hold the names.
const BYTES_FOR_SOME_NAMES: usize = 64 << 10;

fn scan_with_limit(root: &Path, limit: weir_limits::Limit, value: usize) -> ProjectScan {
    let mut settings = Settings::default();
    settings
        .set_value(Layer::Operator, limit, value as u64)
        .unwrap();
    scan(
        &Project {
            root: root.into(),
            ..Project::default()
        },
        &Limits::new(&settings),
    )
}

#[test]
fn scan_stops_at_its_limits_and_reports_which() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path();
    fs::create_dir(root.join(".husky")).unwrap();
    for number in 0..HOOK_COUNT {
        fs::write(root.join(format!(".husky/{number}")), [0; HOOK_BYTES]).unwrap();
    }

    // The root has one entry, `.husky`, which is listed twice: once for its files, and once for
    // repositories.
    let entries = 1 + 2 * HOOK_COUNT;
    assert_eq!(
        scan_with_limit(root, REVIEW_ENTRIES, entries).truncated_by,
        None
    );
    assert_eq!(
        scan_with_limit(root, REVIEW_ENTRIES, entries - 1)
            .truncated_by
            .unwrap()
            .limit(),
        REVIEW_ENTRIES
    );

    let complete = scan_with_limit(root, REVIEW_BYTES, BYTES_FOR_ALL_NAMES);
    assert_eq!(
        (complete.files.len(), complete.truncated_by),
        (HOOK_COUNT, None)
    );
    assert!(complete.files.values().any(|file| file.text.is_none()));
    let truncated = scan_with_limit(root, REVIEW_BYTES, BYTES_FOR_SOME_NAMES);
    assert_eq!(truncated.truncated_by.unwrap().limit(), REVIEW_BYTES);
}
