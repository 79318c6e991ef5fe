//! Tests of copying ordinary files back from a guest to the host: every kind of change, conflicts
//! with the host, hostile entries, and the limits.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use super::harness::{INIT_REPOSITORY, TestHarness, forged_empty_file, forged_file};
use crate::copy_back::Conflict;
use crate::tree::{Change, STAT_BLOCK_BYTES};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

#[test]
fn every_kind_of_change_is_copied_back() {
    // The `printf` calls make names that are not UTF-8.
    let harness = TestHarness::new(
        r"mkdir -p gone/deep was-dir empty
          for f in edit rm mode same was-file gone/deep/f was-dir/f; do echo old >$f; done
          ln -s edit link; ln -s /nowhere was-link; echo two >one; ln one two
          echo x >$(printf 'a\377\033b')",
    );
    assert_eq!(harness.describe("guest"), harness.describe("host"));
    harness.shell(
        "guest",
        r"echo new >edit; rm -r rm gone was-dir was-file was-link
          chmod 755 mode; chmod 700 empty; ln -sfn same link
          echo file >was-dir; mkdir was-file was-link sealed; echo in >was-link/f
          echo in >sealed/f; chmod 555 sealed
          head -c 300000 /dev/urandom >binary; echo 1 >one; echo 2 >two
          mv a*b $(printf 'c\376')",
    );

    assert_eq!(harness.copy_back().to_string(), "");
    assert_eq!(harness.describe("host"), harness.describe("guest"));
    assert_eq!(
        harness.scan("host").unwrap()[Path::new("same")],
        harness.manifest.entries[&harness.root.join("host/same")],
        "a file that did not change is not touched"
    );
    // This lets the temporary directory be removed.
    harness.shell("host", "chmod -R u+w . ../guest");
}

#[test]
fn a_newer_edit_on_the_host_wins_and_the_other_is_saved() {
    let mut harness = TestHarness::new(
        "mkdir dir; for f in both removed theirs dropped dir/f; do echo old >$f; done",
    );
    harness.shell(
        "guest",
        "for f in both new dropped; do echo guest >$f; done
         rm -r removed dir; mkdir made; : >made/a",
    );
    // This edit keeps the file's size and modification time, so only its change time reveals it.
    harness.shell(
        "host",
        "sleep 0.05; touch -r both ../then; echo OLD >both; touch -r ../then both",
    );
    harness.shell(
        "host",
        "for f in new removed theirs dir/added; do echo host >$f; done
         rm dropped; mkdir made",
    );
    harness.set_limit("vm.listed_conflicts", "4");

    let report = harness.copy_back();
    // The host keeps its version wherever both sides changed a path. `dir` stays for the host's new
    // file, and `made` is no conflict because both sides made it a directory.
    assert_eq!(
        harness.shell("host", "cat both new removed theirs dir/*; ls -A . made"),
        "OLD\nhost\nhost\nhost\nhost\n\
         .:\nboth\ndir\nmade\nnew\nremoved\ntheirs\n\nmade:\na\n"
    );
    assert_eq!(
        ["both", "new", "dropped"].map(|name| harness.saved(name)),
        ["guest\n"; 3]
    );
    // The conflicts are `both`, `new`, `dropped`, `removed` and `dir`.
    assert_eq!((report.count, report.listed.len()), (5, 4));
    assert!(report.to_string().contains("and 1 more"));
}

#[test]
fn nothing_is_written_through_a_link() {
    let harness = TestHarness::new("ln -s ../outside old; ln -s ../outside/key key; mkdir swapped");
    fs::remove_dir(harness.root.join("host/swapped")).unwrap();
    symlink("../outside", harness.root.join("host/swapped")).unwrap();
    fs::set_permissions(harness.root.join("outside"), Permissions::from_mode(0o750)).unwrap();
    let before = harness.describe("outside");

    // The links are one that was always there, one that the guest creates, and one that the host
    // created meanwhile.
    let mut entries = vec![
        (
            "new",
            Change::Link {
                target: harness.root.join("outside").into(),
            },
        ),
        ("key", forged_empty_file()),
    ];
    for (written, removed) in [
        ("old/new", "old/key"),
        ("new/new", "new/key"),
        ("swapped/new", "swapped/key"),
    ] {
        entries.extend([(written, forged_empty_file()), (removed, Change::Removed)]);
    }
    entries.push(("swapped", Change::Directory { mode: 0o777 }));

    let report = harness.copy_back_forged(entries).unwrap();
    // The conflicts are the three writes through a link, and the change to the mode of `swapped`.
    assert_eq!(report.count, 4);
    assert_eq!(harness.describe("outside"), before);
    assert_eq!(
        harness.shell("host", "stat -c '%F %a' key"),
        "regular empty file 755\n",
        "the link is replaced, without set-id bits"
    );
}

#[test]
fn a_path_that_leaves_the_tree_ends_the_copy() {
    let harness = TestHarness::new("mkdir a");
    // A path must be relative and in normal form, even if it would stay inside the tree.
    for path in [
        "../outside/key",
        "/tmp/x",
        "a/../../outside/key",
        "a//b",
        "./a",
        "a/",
        "a\0b",
    ] {
        let error = harness
            .copy_back_forged(vec![(path, forged_empty_file())])
            .unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{path}");
    }
    assert_eq!(harness.shell("outside", "cat key"), "secret\n");
}

#[test]
fn read_only_paths_and_the_root_are_not_changed() {
    // The harness makes `frozen` read-only for the guest. The empty path below is the tree's root.
    let harness = TestHarness::new("mkdir frozen; echo old >frozen/hook");
    let before = harness.describe("host");
    let entries = vec![
        ("frozen/hook", forged_empty_file()),
        ("frozen/new", forged_empty_file()),
        ("frozen", Change::Removed),
        ("", Change::Link { target: "/".into() }),
    ];
    let report = harness.copy_back_forged(entries).unwrap();
    assert_eq!(
        report
            .listed
            .iter()
            .filter(|(_, conflict)| matches!(conflict, Conflict::ReadOnly))
            .count(),
        4
    );
    assert_eq!(harness.describe("host"), before);
}

#[test]
fn a_symlink_cannot_replace_the_parent_of_a_read_only_path() {
    let mut harness = TestHarness::new("");
    // This marks `.husky/_` as read-only. A link at `.husky` would let the guest choose its
    // content.
    harness.manifest.trees[0]
        .writable
        .insert(harness.root.join("host/.husky/_"), false);
    harness.shell("guest", "mkdir -p elsewhere/_; ln -s elsewhere .husky");
    assert_eq!(harness.copy_back().count, 1);
    assert_eq!(harness.shell("host", "ls -A"), "elsewhere\n");
}

#[test]
fn a_truncated_copy_leaves_the_old_file_intact() {
    let harness = TestHarness::new("echo old >file");
    let before = harness.describe("host");
    // The entry claims 1000 bytes, and no data follows it.
    let error = harness
        .copy_back_forged(vec![("file", forged_file(1000))])
        .unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    assert_eq!(harness.describe("host"), before);
}

#[test]
fn a_tree_is_limited_in_entries_and_bytes() {
    let mut harness = TestHarness::new(": >a; : >b");
    let scan_error =
        |harness: &TestHarness| harness.scan("host").err().map(|error| error.to_string());

    // The root counts as an entry, and a removal does not.
    harness.set_limit("vm.tree_entries", "3");
    assert_eq!(scan_error(&harness), None);
    let at_limit = vec![
        ("a", Change::Removed),
        ("c", forged_empty_file()),
        ("d", forged_empty_file()),
        ("e", forged_empty_file()),
    ];
    assert!(harness.copy_back_forged(at_limit).is_ok());
    // The host now has five entries: the root, `b`, `c`, `d` and `e`.
    assert!(scan_error(&harness).unwrap().contains("vm.tree_entries"));
    let over_limit = ["f", "g", "h", "i"]
        .map(|name| (name, forged_empty_file()))
        .into();
    assert!(
        harness
            .copy_back_forged(over_limit)
            .unwrap_err()
            .to_string()
            .contains("vm.tree_entries")
    );

    // `b` fills the limit exactly, and `a` is all hole, so it counts for nothing.
    harness.set_limit("resources.disk", "64MiB");
    harness.shell("host", "fallocate -l 64M b; truncate -s 1G a");
    assert_eq!(scan_error(&harness), None);
    harness.shell("host", "printf x >c");
    assert!(scan_error(&harness).unwrap().contains("resources.disk"));
    let over_limit = vec![("big", forged_file(64 * MIB + 1))];
    assert!(
        harness
            .copy_back_forged(over_limit)
            .unwrap_err()
            .to_string()
            .contains("resources.disk")
    );
}

#[test]
fn nothing_changes_unless_every_change_fits_the_limits() {
    let create_data = "mkdir data; for n in $(seq 20); do echo $n >data/$n; done";
    let mut harness = TestHarness::new(&format!("{INIT_REPOSITORY}; {create_data}"));
    let before = harness.describe("host");
    harness.shell(
        "guest",
        "git gc -q; mv data zdata; mkdir zz; cd zz; seq 200 | xargs touch",
    );
    // The 200 files in `zz` come last, so a copy that applied changes as they arrived would already
    // have changed `.git` and `data`.
    harness.set_limit("vm.tree_entries", "200");
    assert!(
        harness
            .try_copy_back(&harness)
            .unwrap_err()
            .to_string()
            .contains("vm.tree_entries")
    );
    assert_eq!(harness.describe("host"), before);
}

#[test]
fn holes_stay_holes_both_ways_and_do_not_count() {
    let harness = TestHarness::new("truncate -s 9G given; echo end >>given");
    harness.shell(
        "guest",
        "mv given moved
         echo start >made; truncate -s 9G made; echo middle >>made; truncate -s 10G made",
    );
    assert_eq!(harness.copy_back().to_string(), "");

    for (name, size) in [
        ("moved", 9 * GIB + "end\n".len() as u64),
        ("made", 10 * GIB),
    ] {
        let metadata = harness.root.join("host").join(name).metadata().unwrap();
        let allocated_bytes = metadata.blocks() * STAT_BLOCK_BYTES;
        assert!(
            metadata.len() == size && allocated_bytes < 2 * MIB,
            "{metadata:?}"
        );
    }
    let data = harness.shell(
        "host",
        "tail -c4 moved; head -c6 made; tail -c1G made | head -c7",
    );
    assert_eq!(data, "end\nstart\nmiddle\n");
}
