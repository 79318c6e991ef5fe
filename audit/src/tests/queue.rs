//! These tests cover the queue: failed writes, overflow, the final flush, and the folding of
//! repeated denials.
//!
//! A DELETE stands for a *change*, traffic with a side effect, whose record the queue tries hardest
//! to keep. A GET stands for a read, and a PUT for a denial.

use super::*;

#[test]
fn a_change_is_retried_after_a_failed_write() {
    let harness = TestHarness::new(&[]);
    let log = harness.start(harness.open_file());
    // A directory in place of the log makes every write fail.
    fs::remove_file(&harness.path).unwrap();
    fs::create_dir(&harness.path).unwrap();
    ["DELETE", "GET", "GET"]
        .iter()
        .for_each(|method| record(&log, method, "a"));
    wait_until(|| log.dropped() == 2);
    fs::remove_dir(&harness.path).unwrap();
    // The two lines are the retried DELETE, and the marker that counts the lost GETs.
    wait_until(|| {
        harness
            .read("log")
            .is_some_and(|text| text.matches('\n').count() == 2)
    });
    let events = harness.events();
    assert_eq!(
        (
            paths(&events, "DELETE").len(),
            lost_count(&events, "dropped")
        ),
        (1, 2)
    );
}

#[test]
fn a_failed_write_is_counted() {
    let log = TestHarness::new(&[]).start(File::options().write(true).open("/dev/full").unwrap());
    ["GET", "DELETE", "GET"]
        .iter()
        .for_each(|method| record(&log, method, "a"));
    // `close` returns whether the log is complete. Every write to `/dev/full` fails, so even the
    // change is lost in the end.
    assert!(!log.close());
    assert_eq!(log.dropped(), 3);
}

#[test]
fn a_full_queue_drops_and_counts() {
    let harness = TestHarness::new(&[("audit.queue_bytes", "16KiB")]);
    let (log, mut reader) = harness.start_stalled();
    // Reads may fill three quarters of the queue, and changes all of it. A record is smaller than 1
    // KiB.
    for (method, capacity) in [("GET", 12 * 1024), ("DELETE", 16 * 1024)] {
        (0..100).for_each(|_| record(&log, method, "a"));
        assert!(
            (capacity - 1024..=capacity).contains(&harness.limits.reading(AUDIT_QUEUE).in_use),
            "{method}"
        );
    }
    let reading = std::thread::spawn(move || {
        let mut text = String::new();
        reader.read_to_string(&mut text).map(|_| parse(&text))
    });
    assert!(!log.close());

    let events = reading.join().unwrap().unwrap();
    // A record that did not fit is counted in a loss marker. `dropped` counts all such records, and
    // `dropped_changes` only the changes among them.
    let reads = paths(&events, "GET").len();
    let changes = paths(&events, "DELETE").len();
    assert!(changes >= 4, "reads left space for changes");
    assert_eq!(
        (
            lost_count(&events, "dropped"),
            lost_count(&events, "dropped_changes")
        ),
        (200 - reads - changes, 100 - changes)
    );
    let dropped = lost_count(&events, "dropped") as u64;
    assert_eq!(
        (log.dropped(), harness.limits.reading(AUDIT_QUEUE).hits),
        (dropped, dropped)
    );
}

#[test]
fn a_stalled_sink_does_not_block_the_exit() {
    let harness = TestHarness::new(&[("audit.final_flush", "10ms")]);
    let (log, _reader) = harness.start_stalled();
    record(&log, "GET", "a");
    // `close` gives up after `audit.final_flush`, and returns false because the log is incomplete.
    assert!(!log.close());
    assert_eq!(harness.limits.reading(AUDIT_FLUSH).hits, 1);
}

/// Returns the `count` of each event for `path`, which is 1 for an event that was not folded.
fn counts(events: &[Value], path: &str) -> Vec<u64> {
    let events = events
        .iter()
        .filter(|event| event["http_request"]["url"]["path"] == path);
    events
        .map(|event| event["count"].as_u64().unwrap_or(1))
        .collect()
}

#[test]
fn the_number_of_folded_denials_is_bounded() {
    let harness = TestHarness::new(&[
        ("audit.folded_denials", "2"),
        ("audit.fold_window", "10m"),
        ("audit.file_bytes", "1MiB"),
    ]);
    let log = harness.start(harness.open_file());
    for _ in 0..30 {
        ["a", "b", "c"]
            .iter()
            .for_each(|path| record(&log, "PUT", path));
        record(&log, "GET", "allowed");
    }
    assert!(log.close());
    let events = harness.events();
    // The first 10 of the 30 denials get an event each, and the other 20 share one. No slot is left
    // to fold `/c`.
    let folded = [vec![1; 10], vec![20]].concat();
    assert_eq!(
        [counts(&events, "/a"), counts(&events, "/b")],
        [folded.clone(), folded]
    );
    assert_eq!(
        [counts(&events, "/c"), counts(&events, "/allowed")],
        [[1; 30], [1; 30]]
    );
    // Each denial of `/c` found no slot, and counts as a hit. Allowed requests are never folded.
    assert_eq!(harness.limits.reading(AUDIT_FOLDS).hits, 30);
}

#[test]
fn a_count_is_written_without_waiting_for_the_exit() {
    let harness = TestHarness::new(&[
        ("audit.fold_window", "200ms"),
        ("audit.file_bytes", "16MiB"),
    ]);
    let log = harness.start(harness.open_file());
    (0..1000).for_each(|_| record(&log, "PUT", "a"));
    wait_until(|| {
        let text = harness.read("log").unwrap();
        text.ends_with('\n') && counts(&parse(&text), "/a").iter().sum::<u64>() == 1000
    });
    // The log is still open, so only the end of the fold window can have written the count.
    assert!(harness.events().len() < 1000);
}
