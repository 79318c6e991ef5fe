//! These tests cover how a log file is shared, rotated and expired.
//!
//! A DELETE or a POST stands for a *change*, traffic with a side effect, whose record is saved when
//! its file is deleted. A GET stands for a read, and a PUT for a denial.

use super::*;

#[test]
fn files_rotate_between_lines_and_the_oldest_is_deleted() {
    let harness = TestHarness::new(&[]);
    let mut file = harness.open_file();
    append(&mut file, &full_file('a'));
    assert_eq!(
        (harness.read("log").unwrap().len(), harness.read("log.1")),
        (FILE_BYTES, None)
    );
    append(&mut file, &(full_file('b') + &full_file('c')));
    for (name, mark) in [("log.2", 'a'), ("log.1", 'b'), ("log", 'c')] {
        assert!(harness.read(name) == Some(full_file(mark)), "{name}");
    }
    // By default a log has three files, so this write expires the file of `a`, with its 64 lines.
    append(&mut file, "d\n");
    assert_eq!((file.expire().records, file.is_expiring()), (64, false));
    assert!(harness.read("log").unwrap() == "d\n" && harness.read("log.2") == Some(full_file('b')));
    assert_eq!(fs::read_dir(&harness.directory).unwrap().count(), 3);
    // There were three rotations, before `b`, `c` and `d`, and one file was deleted.
    assert_eq!(
        (
            harness.limits.reading(AUDIT_FILE_BYTES).hits,
            harness.limits.reading(AUDIT_FILES).hits
        ),
        (3, 1)
    );
}

#[test]
fn an_idle_writer_reopens_the_log_by_name() {
    let harness = TestHarness::new(&[]);
    let mut busy_writer = harness.open_file();
    let mut idle_writer = harness.open_file();
    append(&mut idle_writer, "first\n");
    append(&mut busy_writer, &(full_file('a').repeat(4) + "b\n"));
    append(&mut idle_writer, "after a rotation\n");
    assert!(
        harness
            .read("log")
            .unwrap()
            .ends_with("b\nafter a rotation\n")
    );

    fs::remove_file(&harness.path).unwrap();
    append(&mut idle_writer, "after a deletion\n");
    assert_eq!(harness.read("log").unwrap(), "after a deletion\n");

    fs::remove_dir_all(&harness.directory).unwrap();
    fs::create_dir(&harness.directory).unwrap();
    append(&mut idle_writer, "in a new folder\n");
    assert_eq!(harness.read("log").unwrap(), "in a new folder\n");
}

#[test]
fn a_symlink_in_place_of_the_log_is_not_followed() {
    let harness = TestHarness::new(&[]);
    let mut file = harness.open_file();
    let victim = harness.directory.path().join("victim");
    fs::remove_file(&harness.path).unwrap();
    std::os::unix::fs::symlink(&victim, &harness.path).unwrap();
    assert!(file.append(b"b\n") == 0 && !victim.exists());
}

#[test]
fn a_pipe_without_a_reader_is_rejected() {
    let harness = TestHarness::new(&[("audit.pipe_reader", "10ms")]);
    rustix::fs::mkfifoat(rustix::fs::CWD, &harness.path, rustix::fs::Mode::RWXU).unwrap();
    assert_eq!(
        LogFile::open(&harness.path, &harness.limits)
            .err()
            .unwrap()
            .to_string(),
        "it is a pipe that nothing reads"
    );
    let _reader = File::options()
        .read(true)
        .write(true)
        .open(&harness.path)
        .unwrap();
    append(&mut harness.open_file(), "a\n");
}

#[test]
fn a_partial_line_from_another_process_is_terminated() {
    let harness = TestHarness::new(&[]);
    let mut file = harness.open_file();
    append(&mut file, "whole\n");
    File::options()
        .append(true)
        .open(&harness.path)
        .unwrap()
        .write_all(b"ha")
        .unwrap();
    append(&mut file, "next\n");
    assert_eq!(harness.read("log").unwrap(), "whole\nha\nnext\n");
}

#[test]
fn a_lock_that_is_never_released_loses_nothing() {
    let harness = TestHarness::new(&[("audit.lock_wait", "1ms")]);
    let mut file = harness.open_file();
    let lock_holder = File::open(&harness.path).unwrap();
    lock_holder.lock().unwrap();
    // Without the lock, the file may grow to twice its size before it is rotated.
    append(&mut file, &full_file('a').repeat(2));
    assert!(harness.read("log.1").is_none() && harness.limits.reading(AUDIT_LOCK).hits > 0);
    append(&mut file, "b\n");
    assert!(
        harness.read("log.1") == Some(full_file('a').repeat(2))
            && harness.read("log").unwrap() == "b\n"
    );
}

#[test]
fn denials_and_reads_never_push_out_a_change_and_every_loss_is_marked() {
    for is_protected in [false, true] {
        let harness = TestHarness::new(&[("audit.lock_wait", "10s")]);
        // If `log.d` exists, the older files go into it, and the log is rotated by copying and
        // truncating. It thus keeps its inode, and stays under a sandbox's read-only mount.
        if is_protected {
            fs::create_dir(harness.directory.path().join("log.d")).unwrap();
        }
        let logs = [
            harness.start(harness.open_file()),
            harness.start(harness.open_file()),
        ];
        let inode = |path: &Path| path.metadata().unwrap().ino();
        let first_file = File::open(&harness.path).unwrap();
        logs.iter().for_each(|log| record(log, "DELETE", "wanted"));
        for number in 0..2000 {
            record(
                &logs[number % 2],
                if number % 3 == 0 { "GET" } else { "PUT" },
                number,
            );
        }
        assert!(logs.iter().all(AuditLog::close));

        let events = harness.events();
        assert_eq!(paths(&events, "DELETE"), ["/wanted", "/wanted"]);
        let kept = paths(&events, "GET").len() + paths(&events, "PUT").len();
        assert!(kept < 500, "most of the 2000 records were rotated out");
        // Every read and denial is either still in a file or counted in a loss marker.
        assert_eq!(
            (
                kept + lost_count(&events, "dropped"),
                lost_count(&events, "dropped_changes")
            ),
            (2000, 0)
        );
        let ids: HashSet<_> = events
            .iter()
            .map(|event| event["metadata"]["uid"].as_str().unwrap())
            .collect();
        assert_eq!(ids.len(), events.len());
        if is_protected {
            assert_eq!(
                first_file.metadata().unwrap().ino(),
                inode(&harness.path),
                "a mount on the log still holds"
            );
            // Only `log` and `log.d` are left in the directory.
            assert_eq!(fs::read_dir(&harness.directory).unwrap().count(), 2);
        }
    }
}

#[test]
fn later_changes_push_out_the_oldest_and_the_disk_stays_bounded() {
    let harness = TestHarness::new(&[]);
    let log = harness.start(harness.open_file());
    (0..1000).for_each(|number| record(&log, "POST", number));
    assert!(log.close());
    let events = harness.events();
    let lost = lost_count(&events, "dropped_changes");
    assert_eq!(
        paths(&events, "POST"),
        (lost..1000)
            .map(|number| format!("/{number}"))
            .collect::<Vec<_>>()
    );
    let bytes: u64 = fs::read_dir(&harness.directory)
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum();
    // The log has three files, and the saved changes together take the space of a fourth.
    assert!(lost > 0 && bytes <= 4 * FILE_BYTES as u64, "{bytes}");
}

#[test]
fn the_next_run_resumes_an_interrupted_expiry() {
    let harness = TestHarness::new(&[("audit.file_bytes", "4MiB")]);
    let log = harness.start(harness.open_file());
    record(&log, "DELETE", "first");
    (0..2000).for_each(|number| record(&log, "GET", number));
    record(&log, "DELETE", "last");
    assert!(log.close());
    // The oldest file is renamed to `log.expiring` while its changes are copied out. One call of
    // `expire` reads about 1 MiB of it, which is less than these records take.
    fs::rename(&harness.path, harness.directory.path().join("log.expiring")).unwrap();
    harness.open_file().expire();
    assert!(
        harness
            .directory
            .path()
            .join("log.expiring.progress")
            .exists(),
        "one slice was not enough"
    );
    assert!(harness.start(harness.open_file()).close() && harness.read("log.expiring").is_none());
    let events = harness.events();
    // What remains is the two changes, and one marker that counts the deleted reads.
    assert_eq!(
        (
            events.len(),
            paths(&events, "DELETE").len(),
            lost_count(&events, "dropped")
        ),
        (3, 2, 2000)
    );
}

#[test]
fn the_oldest_file_stays_while_its_changes_cannot_be_saved() {
    let harness = TestHarness::new(&[]);
    // Saved changes go to `log.changes`, so a directory of that name makes saving them fail.
    fs::create_dir(harness.directory.path().join("log.changes")).unwrap();
    let log = harness.start(harness.open_file());
    record(&log, "DELETE", "wanted");
    (0..1000).for_each(|number| record(&log, "GET", number));
    assert!(!log.close());
    assert_eq!(paths(&harness.events(), "DELETE"), ["/wanted"]);
}
