//! These tests check that a project scan stays within its limits.

use weir_limits::{Layer, Settings};

use super::*;

fn scan_with_limit(root: &Path, limit: weir_limits::Limit, value: usize) -> ProjectScan {
    let mut settings = Settings::default();
    settings.set_value(Layer::Operator, limit, value as u64).unwrap();
    scan(&Project { root: root.into(), ..Project::default() }, &Limits::new(&settings))
}

#[test]
fn scan_stops_at_its_limits_and_reports_which() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path();
    fs::create_dir(root.join(".husky")).unwrap();
    (0..999).for_each(|n| fs::write(root.join(format!(".husky/{n}")), [0; 100]).unwrap());

    // The `.husky` directory is listed twice: once for its files, and once for repositories.
    assert_eq!(scan_with_limit(root, REVIEW_ENTRIES, 1999).truncated_by, None);
    assert_eq!(scan_with_limit(root, REVIEW_ENTRIES, 1998).truncated_by.unwrap().limit(), REVIEW_ENTRIES);

    let complete = scan_with_limit(root, REVIEW_BYTES, 256 << 10);
    assert_eq!((complete.files.len(), complete.truncated_by), (999, None));
    assert!(complete.files.values().any(|file| file.text.is_none()));
    assert_eq!(scan_with_limit(root, REVIEW_BYTES, 64 << 10).truncated_by.unwrap().limit(), REVIEW_BYTES);
}
