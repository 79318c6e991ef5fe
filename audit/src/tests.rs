//! A log from its records to its files.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;
use weir_l7::Url;
use weir_limits::process::{AUDIT_FLUSH, AUDIT_FOLDS, AUDIT_LOCK, AUDIT_QUEUE};
use weir_limits::reload::{AUDIT_FILE_BYTES, AUDIT_FILES};
use weir_limits::{Layer, Limits, Settings};

use crate::{Activity, AuditLog, AuditSinks, LogFile, Outcome, Record, RequestInfo, RotatedFiles, RuleInfo};

const FILE_BYTES: usize = 64 * 1024;

/// A folder for a log with small files.
struct TestHarness {
    directory: tempfile::TempDir,
    path: PathBuf,
    limits: Limits,
}

impl TestHarness {
    fn new(limits: &[(&str, &str)]) -> Self {
        let mut settings = Settings::default();
        for (id, value) in [("audit.file_bytes", "64KiB"), ("audit.final_flush", "1m")].iter().chain(limits) {
            settings.set(Layer::Operator, id, value).unwrap();
        }
        let folder = tempfile::tempdir().unwrap();
        Self { path: folder.path().join("log"), directory: folder, limits: Limits::new(&settings) }
    }

    fn open_file(&self) -> LogFile {
        LogFile::open(&self.path, &self.limits).unwrap()
    }

    fn start(&self, sinks: impl Into<AuditSinks>) -> AuditLog {
        AuditLog::start(sinks, "box", "host", &self.limits).unwrap()
    }

    fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.directory.path().join(name)).ok()
    }

    /// The events of all the log's files, the oldest first.
    fn events(&self) -> Vec<Value> {
        let older = RotatedFiles::find(&self.path);
        let files = older.changes.into_iter().chain(older.rotated).chain([self.path.clone()]);
        files.flat_map(|path| parse(&fs::read_to_string(path).unwrap())).collect()
    }

    /// A log whose pipe is full, and the pipe's other end.
    fn start_stalled(&self) -> (AuditLog, io::PipeReader) {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(&vec![b' '; rustix::pipe::fcntl_getpipe_size(&writer).unwrap()]).unwrap();
        (self.start(File::from(OwnedFd::from(writer))), reader)
    }
}

fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Records a request: a GET is a read, a PUT is denied, and any other is a change.
fn record(log: &AuditLog, method: &str, path: impl std::fmt::Display) {
    let url = Url::parse(format!("https://a.test/{path}").as_bytes(), &Limits::default()).unwrap();
    let record = Record {
        activity: Activity::Request(RequestInfo { method, tls: true, target: &url.target, status: None }),
        outcome: if method == "PUT" { Outcome::Denied } else { Outcome::Allowed },
        source: "127.0.0.1:9".parse().unwrap(),
        destination: Some(&url.authority),
        programs: &[],
        rule: RuleInfo { entry: None, line: None, engine: "l7" },
        cause: None,
        limit: None,
    };
    log.record(&record, (!["GET", "PUT"].contains(&method)).then(|| log.new_change()));
}

fn paths(events: &[Value], method: &str) -> Vec<String> {
    let requests = events.iter().map(|event| &event["http_request"]).filter(|it| it["http_method"] == method);
    requests.map(|request| request["url"]["path"].as_str().unwrap().into()).collect()
}

fn lost_count(events: &[Value], key: &str) -> usize {
    events.iter().filter_map(|event| event["unmapped"][key].as_u64()).sum::<u64>().try_into().unwrap()
}

fn wait_until(condition: impl Fn() -> bool) {
    for _ in 0..60_000 {
        if condition() {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    panic!("it never happened");
}

/// One file's worth of lines that start with `mark`.
fn full_file(mark: char) -> String {
    format!("{mark:-<1023}\n").repeat(FILE_BYTES / 1024)
}

fn append(file: &mut LogFile, lines: &str) {
    assert_eq!(file.append(lines.as_bytes()), lines.len());
}

#[test]
fn files_rotate_between_lines_and_the_oldest_is_deleted() {
    let harness = TestHarness::new(&[]);
    let mut file = harness.open_file();
    append(&mut file, &full_file('a'));
    assert_eq!((harness.read("log").unwrap().len(), harness.read("log.1")), (FILE_BYTES, None));
    append(&mut file, &(full_file('b') + &full_file('c')));
    for (name, mark) in [("log.2", 'a'), ("log.1", 'b'), ("log", 'c')] {
        assert!(harness.read(name) == Some(full_file(mark)), "{name}");
    }
    append(&mut file, "d\n");
    assert_eq!((file.expire().records, file.is_expiring()), (64, false));
    assert!(harness.read("log").unwrap() == "d\n" && harness.read("log.2") == Some(full_file('b')));
    assert_eq!(fs::read_dir(&harness.directory).unwrap().count(), 3);
    assert_eq!((harness.limits.reading(AUDIT_FILE_BYTES).hits, harness.limits.reading(AUDIT_FILES).hits), (3, 1));
}

#[test]
fn an_idle_writer_reopens_the_log_by_name() {
    let harness = TestHarness::new(&[]);
    let (mut busy, mut quiet) = (harness.open_file(), harness.open_file());
    append(&mut quiet, "first\n");
    append(&mut busy, &(full_file('a').repeat(4) + "b\n"));
    append(&mut quiet, "after a rotation\n");
    assert!(harness.read("log").unwrap().ends_with("b\nafter a rotation\n"));

    fs::remove_file(&harness.path).unwrap();
    append(&mut quiet, "after a deletion\n");
    assert_eq!(harness.read("log").unwrap(), "after a deletion\n");

    fs::remove_dir_all(&harness.directory).unwrap();
    fs::create_dir(&harness.directory).unwrap();
    append(&mut quiet, "in a new folder\n");
    assert_eq!(harness.read("log").unwrap(), "in a new folder\n");
}

#[test]
fn a_symlink_in_place_of_the_log_is_not_followed() {
    let harness = TestHarness::new(&[]);
    let (mut file, victim) = (harness.open_file(), harness.directory.path().join("victim"));
    fs::remove_file(&harness.path).unwrap();
    std::os::unix::fs::symlink(&victim, &harness.path).unwrap();
    assert!(file.append(b"b\n") == 0 && !victim.exists());
}

#[test]
fn a_pipe_without_a_reader_is_rejected() {
    let harness = TestHarness::new(&[("audit.pipe_reader", "10ms")]);
    rustix::fs::mkfifoat(rustix::fs::CWD, &harness.path, rustix::fs::Mode::RWXU).unwrap();
    assert_eq!(
        LogFile::open(&harness.path, &harness.limits).err().unwrap().to_string(),
        "it is a pipe that nothing reads"
    );
    let _reader = File::options().read(true).write(true).open(&harness.path).unwrap();
    append(&mut harness.open_file(), "a\n");
}

#[test]
fn a_partial_line_from_another_process_is_terminated() {
    let harness = TestHarness::new(&[]);
    let mut file = harness.open_file();
    append(&mut file, "whole\n");
    File::options().append(true).open(&harness.path).unwrap().write_all(b"ha").unwrap();
    append(&mut file, "next\n");
    assert_eq!(harness.read("log").unwrap(), "whole\nha\nnext\n");
}

#[test]
fn a_lock_that_is_never_released_loses_nothing() {
    let harness = TestHarness::new(&[("audit.lock_wait", "1ms")]);
    let (mut file, holder) = (harness.open_file(), File::open(&harness.path).unwrap());
    holder.lock().unwrap();
    append(&mut file, &full_file('a').repeat(2));
    assert!(harness.read("log.1").is_none() && harness.limits.reading(AUDIT_LOCK).hits > 0);
    append(&mut file, "b\n");
    assert!(harness.read("log.1") == Some(full_file('a').repeat(2)) && harness.read("log").unwrap() == "b\n");
}

#[test]
fn denials_and_reads_never_push_out_a_change_and_every_loss_is_marked() {
    for guarded in [false, true] {
        let harness = TestHarness::new(&[("audit.lock_wait", "10s")]);
        if guarded {
            fs::create_dir(harness.directory.path().join("log.d")).unwrap();
        }
        let logs = [harness.start(harness.open_file()), harness.start(harness.open_file())];
        let inode = |path: &Path| path.metadata().unwrap().ino();
        let first_file = File::open(&harness.path).unwrap();
        logs.iter().for_each(|log| record(log, "DELETE", "wanted"));
        for number in 0..2000 {
            record(&logs[number % 2], if number % 3 == 0 { "GET" } else { "PUT" }, number);
        }
        assert!(logs.iter().all(AuditLog::close));

        let events = harness.events();
        assert_eq!(paths(&events, "DELETE"), ["/wanted", "/wanted"]);
        let kept = paths(&events, "GET").len() + paths(&events, "PUT").len();
        assert!(kept < 500);
        assert_eq!((kept + lost_count(&events, "dropped"), lost_count(&events, "dropped_changes")), (2000, 0));
        let ids: HashSet<_> = events.iter().map(|event| event["metadata"]["uid"].as_str().unwrap()).collect();
        assert_eq!(ids.len(), events.len());
        if guarded {
            assert_eq!(first_file.metadata().unwrap().ino(), inode(&harness.path), "a mount on the log still holds");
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
    assert_eq!(paths(&events, "POST"), (lost..1000).map(|number| format!("/{number}")).collect::<Vec<_>>());
    let bytes: u64 =
        fs::read_dir(&harness.directory).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!(lost > 0 && bytes <= 4 * FILE_BYTES as u64, "{bytes}");
}

#[test]
fn the_next_run_resumes_an_interrupted_expiry() {
    let harness = TestHarness::new(&[("audit.file_bytes", "4MiB")]);
    let log = harness.start(harness.open_file());
    (0..2002).for_each(|number| record(&log, if number % 2001 == 0 { "DELETE" } else { "GET" }, number));
    assert!(log.close());
    fs::rename(&harness.path, harness.directory.path().join("log.expiring")).unwrap();
    harness.open_file().expire();
    assert!(harness.directory.path().join("log.expiring.progress").exists(), "one slice was not enough");
    assert!(harness.start(harness.open_file()).close() && harness.read("log.expiring").is_none());
    let events = harness.events();
    assert_eq!((events.len(), paths(&events, "DELETE").len(), lost_count(&events, "dropped")), (3, 2, 2000));
}

#[test]
fn the_oldest_file_stays_while_its_changes_cannot_be_saved() {
    let harness = TestHarness::new(&[]);
    fs::create_dir(harness.directory.path().join("log.changes")).unwrap();
    let log = harness.start(harness.open_file());
    record(&log, "DELETE", "wanted");
    (0..1000).for_each(|number| record(&log, "GET", number));
    assert!(!log.close());
    assert_eq!(paths(&harness.events(), "DELETE"), ["/wanted"]);
}

#[test]
fn a_change_is_retried_after_a_failed_write() {
    let harness = TestHarness::new(&[]);
    let log = harness.start(harness.open_file());
    fs::remove_file(&harness.path).unwrap();
    fs::create_dir(&harness.path).unwrap();
    ["DELETE", "GET", "GET"].iter().for_each(|method| record(&log, method, "a"));
    wait_until(|| log.dropped() == 2);
    fs::remove_dir(&harness.path).unwrap();
    wait_until(|| harness.read("log").is_some_and(|text| text.matches('\n').count() == 2));
    let events = harness.events();
    assert_eq!((paths(&events, "DELETE").len(), lost_count(&events, "dropped")), (1, 2));
}

#[test]
fn a_failed_write_is_counted() {
    let log = TestHarness::new(&[]).start(File::options().write(true).open("/dev/full").unwrap());
    ["GET", "DELETE", "GET"].iter().for_each(|method| record(&log, method, "a"));
    assert!(!log.close());
    assert_eq!(log.dropped(), 3);
}

#[test]
fn a_full_queue_drops_and_counts() {
    let harness = TestHarness::new(&[("audit.queue_bytes", "16KiB")]);
    let (log, mut reader) = harness.start_stalled();
    for (method, capacity) in [("GET", 12 * 1024), ("DELETE", 16 * 1024)] {
        (0..100).for_each(|_| record(&log, method, "a"));
        assert!((capacity - 1024..=capacity).contains(&harness.limits.reading(AUDIT_QUEUE).in_use), "{method}");
    }
    let reading = std::thread::spawn(move || {
        let mut text = String::new();
        reader.read_to_string(&mut text).map(|_| parse(&text))
    });
    assert!(!log.close());

    let events = reading.join().unwrap().unwrap();
    let (reads, changes) = (paths(&events, "GET").len(), paths(&events, "DELETE").len());
    assert!(changes >= 4, "reads left room for changes");
    assert_eq!(
        (lost_count(&events, "dropped"), lost_count(&events, "dropped_changes")),
        (200 - reads - changes, 100 - changes)
    );
    let dropped = lost_count(&events, "dropped") as u64;
    assert_eq!((log.dropped(), harness.limits.reading(AUDIT_QUEUE).hits), (dropped, dropped));
}

#[test]
fn a_stalled_sink_does_not_block_the_exit() {
    let harness = TestHarness::new(&[("audit.final_flush", "10ms")]);
    let (log, _reader) = harness.start_stalled();
    record(&log, "GET", "a");
    assert!(!log.close());
    assert_eq!(harness.limits.reading(AUDIT_FLUSH).hits, 1);
}

fn counts(events: &[Value], path: &str) -> Vec<u64> {
    let events = events.iter().filter(|event| event["http_request"]["url"]["path"] == path);
    events.map(|event| event["count"].as_u64().unwrap_or(1)).collect()
}

#[test]
fn the_number_of_folded_denials_is_bounded() {
    let harness =
        TestHarness::new(&[("audit.folded_denials", "2"), ("audit.fold_window", "10m"), ("audit.file_bytes", "1MiB")]);
    let log = harness.start(harness.open_file());
    for _ in 0..30 {
        ["a", "b", "c"].iter().for_each(|path| record(&log, "PUT", path));
        record(&log, "GET", "allowed");
    }
    assert!(log.close());
    let (events, folded) = (harness.events(), [vec![1; 10], vec![20]].concat());
    assert_eq!([counts(&events, "/a"), counts(&events, "/b")], [folded.clone(), folded]);
    assert_eq!([counts(&events, "/c"), counts(&events, "/allowed")], [[1; 30], [1; 30]]);
    assert_eq!(harness.limits.reading(AUDIT_FOLDS).hits, 30);
}

#[test]
fn a_count_is_written_without_waiting_for_the_exit() {
    let harness = TestHarness::new(&[("audit.fold_window", "200ms"), ("audit.file_bytes", "16MiB")]);
    let log = harness.start(harness.open_file());
    (0..1000).for_each(|_| record(&log, "PUT", "a"));
    wait_until(|| {
        let text = harness.read("log").unwrap();
        text.ends_with('\n') && counts(&parse(&text), "/a").iter().sum::<u64>() == 1000
    });
    assert!(harness.events().len() < 1000);
}
