//! These tests follow records through the queue into a log's files. This file has their shared
//! helpers.

mod queue;
mod rotation;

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

use crate::{
    Activity, AuditLog, AuditSinks, LogFile, Outcome, Record, RequestInfo, RotatedFiles, RuleInfo,
};

const FILE_BYTES: usize = 64 * 1024;

/// A temporary directory for a log whose files are small.
struct TestHarness {
    directory: tempfile::TempDir,
    path: PathBuf,
    limits: Limits,
}

impl TestHarness {
    fn new(limits: &[(&str, &str)]) -> Self {
        let mut settings = Settings::default();
        for (id, value) in [("audit.file_bytes", "64KiB"), ("audit.final_flush", "1m")]
            .iter()
            .chain(limits)
        {
            settings.set(Layer::Operator, id, value).unwrap();
        }
        let directory = tempfile::tempdir().unwrap();
        Self {
            path: directory.path().join("log"),
            directory,
            limits: Limits::new(&settings),
        }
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

    /// Returns the events in all of the log's files, the oldest first.
    fn events(&self) -> Vec<Value> {
        let older = RotatedFiles::find(&self.path);
        let files = older
            .changes
            .into_iter()
            .chain(older.rotated)
            .chain([self.path.clone()]);
        files
            .flat_map(|path| parse(&fs::read_to_string(path).unwrap()))
            .collect()
    }

    /// Starts a log that writes to a full pipe, and returns it with the pipe's read end.
    fn start_stalled(&self) -> (AuditLog, io::PipeReader) {
        let (reader, mut writer) = io::pipe().unwrap();
        writer
            .write_all(&vec![
                b' ';
                rustix::pipe::fcntl_getpipe_size(&writer).unwrap()
            ])
            .unwrap();
        (self.start(File::from(OwnedFd::from(writer))), reader)
    }
}

fn parse(lines: &str) -> Vec<Value> {
    lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Records a request. A GET is an allowed read, a PUT is denied, and any other method is a change:
/// allowed traffic with a side effect, whose record is kept longest.
fn record(log: &AuditLog, method: &str, path: impl std::fmt::Display) {
    let url = Url::parse(
        format!("https://a.test/{path}").as_bytes(),
        &Limits::default(),
    )
    .unwrap();
    let record = Record {
        activity: Activity::Request(RequestInfo {
            method,
            tls: true,
            target: &url.target,
            status: None,
        }),
        outcome: if method == "PUT" {
            Outcome::Denied
        } else {
            Outcome::Allowed
        },
        source: "127.0.0.1:9".parse().unwrap(),
        destination: Some(&url.authority),
        programs: &[],
        rule: RuleInfo {
            entry: None,
            line: None,
            engine: "l7",
        },
        cause: None,
        limit: None,
    };
    let change = if matches!(method, "GET" | "PUT") {
        None
    } else {
        Some(log.new_change())
    };
    log.record(&record, change);
}

/// Returns the paths of the requests with this method.
fn paths(events: &[Value], method: &str) -> Vec<String> {
    let requests = events
        .iter()
        .map(|event| &event["http_request"])
        .filter(|request| request["http_method"] == method);
    requests
        .map(|request| request["url"]["path"].as_str().unwrap().into())
        .collect()
}

/// Adds up `dropped` or `dropped_changes` over all loss markers.
fn lost_count(events: &[Value], key: &str) -> usize {
    events
        .iter()
        .filter_map(|event| event["unmapped"][key].as_u64())
        .sum::<u64>()
        .try_into()
        .unwrap()
}

/// Polls `condition` for up to a minute.
fn wait_until(condition: impl Fn() -> bool) {
    for _ in 0..60_000 {
        if condition() {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    panic!("the condition never became true");
}

/// Returns enough lines of 1 KiB to fill one file exactly, each starting with `mark`.
fn full_file(mark: char) -> String {
    format!("{mark:-<1023}\n").repeat(FILE_BYTES / 1024)
}

fn append(file: &mut LogFile, lines: &str) {
    assert_eq!(file.append(lines.as_bytes()), lines.len());
}
