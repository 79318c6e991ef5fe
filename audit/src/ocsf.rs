//! Records as OCSF 1.8.0, one JSON object a line.
//!
//! An event is written in two steps: a body that says what happened, and an ending that gives it a time and an id.

pub(crate) mod json;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use crate::ocsf::json::Json;
use crate::record::{Activity, CallerProcess, ChangeId, Finding, Outcome, Record, RequestInfo, Severity};

/// How the line of a [`ChangeId`] ends. Quotes in a value are escaped, so no other line can end like this.
const CHANGE_ENDING: &str = ",\"labels\":[\"change\"]}}\n";

/// How the line that marks a [`Loss`] begins.
const LOSS_OPENING: &str = r#"{"class_uid":0,"class_name":"Base Event","#;

/// Ends the events of one sandbox.
pub(crate) struct Encoder {
    /// The fields that all events share, up to the place of `metadata.uid`.
    shared: Vec<u8>,
    /// An opening quote and the random start of every id, which sets this process's ids apart from all others.
    id_prefix: String,
    next_id: AtomicU64,
}

/// A count of records that the log no longer has, or never got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Loss {
    pub(crate) records: u64,
    /// How many of the records were of changes.
    pub(crate) changes: u64,
}

impl Encoder {
    pub(crate) fn new(sandbox: &str, hostname: &str, random: u64) -> Self {
        let mut shared = Vec::new();
        Json(&mut shared)
            .raw(r#","device":{"type_id":0,"hostname":"#)
            .text(hostname)
            .raw(r#","os":{"name":"Linux","type_id":200},"container":{"uid":"#)
            .text(sandbox)
            .raw(r#"}},"metadata":{"version":"1.8.0","product":{"name":"weir","vendor_name":"weir","version":"#)
            .text(env!("CARGO_PKG_VERSION"))
            .raw(r#"},"profiles":["security_control","container","host"],"uid":"#);
        Self { shared, id_prefix: format!("\"{random:016x}-"), next_id: AtomicU64::new(1) }
    }

    /// A number that no other event or change of this process has.
    pub(crate) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Completes the event whose body is at the end of `out`.
    pub(crate) fn end(&self, time: u64, change: Option<ChangeId>, out: &mut Vec<u8>) {
        let mut json = Json(out);
        json.raw(r#","time":"#).number(time).0.extend_from_slice(&self.shared);
        self.id(self.new_id(), &mut json);
        match change {
            Some(ChangeId(id)) => self.id(id, json.raw(r#","correlation_uid":"#)).raw(CHANGE_ENDING),
            None => json.raw("}}\n"),
        };
    }

    fn id<'a, 'b>(&self, id: u64, json: &'a mut Json<'b>) -> &'a mut Json<'b> {
        json.0.extend_from_slice(self.id_prefix.as_bytes());
        json.number(id).raw("\"")
    }
}

impl Loss {
    /// Counts one more line as lost. A line that marks an earlier loss passes its counts on.
    pub(crate) fn count(&mut self, line: &[u8]) {
        if line.starts_with(LOSS_OPENING.as_bytes()) {
            let mark: serde_json::Value = serde_json::from_slice(line).unwrap_or_default();
            let figure = |key| mark["unmapped"][key].as_u64().unwrap_or(0);
            self.add(Self { records: figure("dropped"), changes: figure("dropped_changes") });
        } else {
            self.add(Self { records: 1, changes: is_change(line).into() });
        }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.records = self.records.saturating_add(other.records);
        self.changes = self.changes.saturating_add(other.changes);
    }
}

/// Whether a whole line is the record of a [`ChangeId`].
pub(crate) fn is_change(line: &[u8]) -> bool {
    line.ends_with(CHANGE_ENDING.as_bytes())
}

/// How far the traffic that a record is about has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// The record has its outcome.
    Decided,
    /// A request awaits the end of its response, or a connection has become a tunnel.
    UnderWay,
}

/// Writes the body of a record's event.
pub(crate) fn record(record: &Record<'_>, progress: Progress, out: &mut Vec<u8>) {
    let mut json = Json(out);
    class(record, progress, &mut json);
    match record.activity {
        Activity::Finding(found, _) => finding(found, &mut json),
        Activity::Request(_) if progress == Progress::UnderWay => json.raw(in_progress(record.outcome)),
        _ => json.raw(verdict(record.outcome)),
    };
    if let Some(cause) = record.cause {
        json.raw(r#","status_detail":"#).shown(cause).raw(r#","message":"#).shown(cause);
    }
    if let Activity::Finding(..) = record.activity {
        // OCSF gives a finding no endpoints of its own.
        traffic(record, json.raw(r#","evidences":[{"#)).raw("}]");
    } else {
        traffic(record, json.raw(","));
    }
    actor(record.programs, &mut json);
    json.raw(r#","firewall_rule":{"name":"#).text(record.rule.entry.unwrap_or("-"));
    json.raw(r#","type":"#).text(record.rule.engine).raw("}");
    unmapped(record, &mut json);
}

/// Writes the body of a reload's event.
pub(crate) fn reload(generation: u64, refused: Option<&str>, out: &mut Vec<u8>) {
    let mut json = Json(out);
    json.raw(r#"{"class_uid":5019,"class_name":"Device Config State Change","category_uid":5,"#)
        .raw(r#""category_name":"Discovery","activity_id":1,"activity_name":"Log","type_uid":501901,"#)
        .raw(r#""type_name":"Device Config State Change: Log","state_id":99"#);
    match refused {
        None => json
            .raw(r#","severity_id":1,"severity":"Informational","status_id":1,"status":"Success","#)
            .raw(r#""state":"Loaded","message":"a new generation is in force""#),
        Some(cause) => json
            .raw(r#","severity_id":3,"severity":"Medium","status_id":2,"status":"Failure","state":"Refused","#)
            .raw(r#""message":"a reload did not apply in full","status_detail":"#)
            .text(cause),
    };
    json.raw(r#","unmapped":{"version":"#).number(generation).raw("}");
}

/// Why records are missing.
#[derive(Clone, Copy)]
pub(crate) enum Lost {
    /// The queue was full, or a write failed.
    Unwritten,
    /// They were the oldest, and made room for others.
    Rotated,
}

/// Writes the body of the event that marks a loss.
pub(crate) fn loss(loss: Loss, why: Lost, out: &mut Vec<u8>) {
    let mut json = Json(out);
    json.raw(LOSS_OPENING)
        .raw(r#""category_uid":0,"category_name":"Uncategorized","activity_id":99,"activity_name":"Other","#)
        .raw(r#""type_uid":99,"type_name":"Base Event: Other""#);
    json.raw(match why {
        Lost::Rotated if loss.changes == 0 => r#","severity_id":2,"severity":"Low""#,
        _ => r#","severity_id":4,"severity":"High""#,
    });
    json.raw(match why {
        Lost::Unwritten => r#","message":"audit records were lost","unmapped":{"#,
        Lost::Rotated => r#","message":"the oldest audit records were removed","unmapped":{"limit":"audit.files","#,
    });
    json.raw(r#""dropped":"#).number(loss.records).raw(r#","dropped_changes":"#).number(loss.changes).raw("}");
}

/// Milliseconds since the epoch.
pub(crate) fn now() -> u64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    u64::try_from(since_epoch.as_millis()).unwrap_or(u64::MAX)
}

/// The opening of an event of a class in the Network Activity category, up to the value of `activity_name`.
macro_rules! network {
    ($class:literal $class_name:literal, $activity:literal $activity_name:literal, $type:literal) => {
        concat!(
            r#"{"class_uid":"#,
            $class,
            r#","class_name":""#,
            $class_name,
            r#"","category_uid":4,"category_name":"Network Activity","type_uid":"#,
            $type,
            r#","type_name":""#,
            $class_name,
            ": ",
            $activity_name,
            r#"","activity_id":"#,
            $activity,
            r#","activity_name":"#
        )
    };
    ($class:literal $class_name:literal, $activity:literal $activity_name:literal, $type:literal, named) => {
        concat!(network!($class $class_name, $activity $activity_name, $type), '"', $activity_name, '"')
    };
}

fn class(record: &Record<'_>, progress: Progress, json: &mut Json<'_>) {
    match (record.activity, record.outcome) {
        (Activity::Request(request), _) => match listed_method(request.method) {
            Some(opening) => json.raw(opening),
            None => json.raw(network!(4002 "HTTP Activity", 99 "Other", 400299)).text(request.method),
        },
        (Activity::Finding(..), _) => json.raw(concat!(
            r#"{"class_uid":2004,"class_name":"Detection Finding","category_uid":2,"category_name":"Findings","#,
            r#""activity_id":1,"activity_name":"Create","type_uid":200401,"type_name":"Detection Finding: Create""#
        )),
        (Activity::DnsQuery { name, record_type }, _) => {
            json.raw(network!(4003 "DNS Activity", 1 "Query", 400301, named));
            json.raw(r#","query":{"hostname":"#).text(name.as_str()).raw(r#","type":"#).text(record_type).raw("}")
        }
        (Activity::Reset, _) => json.raw(network!(4001 "Network Activity", 3 "Reset", 400103, named)),
        (Activity::Open, _) if progress == Progress::UnderWay => {
            json.raw(network!(4001 "Network Activity", 6 "Traffic", 400106, named))
        }
        (Activity::Open, Outcome::Failed) => json.raw(network!(4001 "Network Activity", 4 "Fail", 400104, named)),
        (Activity::Open, _) => json.raw(network!(4001 "Network Activity", 1 "Open", 400101, named)),
    };
}

/// The opening of a request's event, if its method is one of the nine that OCSF lists.
fn listed_method(method: &str) -> Option<&'static str> {
    Some(match method {
        "CONNECT" => network!(4002 "HTTP Activity", 1 "Connect", 400201, named),
        "DELETE" => network!(4002 "HTTP Activity", 2 "Delete", 400202, named),
        "GET" => network!(4002 "HTTP Activity", 3 "Get", 400203, named),
        "HEAD" => network!(4002 "HTTP Activity", 4 "Head", 400204, named),
        "OPTIONS" => network!(4002 "HTTP Activity", 5 "Options", 400205, named),
        "POST" => network!(4002 "HTTP Activity", 6 "Post", 400206, named),
        "PUT" => network!(4002 "HTTP Activity", 7 "Put", 400207, named),
        "TRACE" => network!(4002 "HTTP Activity", 8 "Trace", 400208, named),
        "PATCH" => network!(4002 "HTTP Activity", 9 "Patch", 400209, named),
        _ => return None,
    })
}

/// The two endpoints, and the request if there is one.
fn traffic<'a, 'b>(record: &Record<'_>, json: &'a mut Json<'b>) -> &'a mut Json<'b> {
    json.raw(r#""src_endpoint":{"ip":"#).shown(&record.source.ip());
    json.raw(r#","port":"#).number(record.source.port().into()).raw("}");
    if let Some(to) = record.destination {
        match to.host.ip() {
            Some(address) => json.raw(r#","dst_endpoint":{"ip":"#).shown(&address),
            None => json.raw(r#","dst_endpoint":{"domain":"#).text(to.host.as_str()),
        };
        json.raw(r#","port":"#).number(to.port.into()).raw("}");
    }
    let Some(request) = request(record) else { return json };
    json.raw(r#","http_request":{"#);
    if listed_method(request.method).is_some() {
        json.raw(r#""http_method":"#).text(request.method).raw(",");
    }
    json.raw(if request.tls { r#""url":{"scheme":"https""# } else { r#""url":{"scheme":"http""# });
    if let Some(to) = record.destination {
        json.raw(r#","hostname":"#).text(to.host.as_str()).raw(r#","port":"#).number(to.port.into());
    }
    json.raw(r#","path":"#).text(request.target.path()).raw("}}");
    if let Some(status) = request.status {
        json.raw(r#","http_response":{"code":"#).number(status.into()).raw("}");
    }
    json
}

pub(crate) fn request<'a>(record: &Record<'a>) -> Option<RequestInfo<'a>> {
    match record.activity {
        Activity::Request(request) | Activity::Finding(_, Some(request)) => Some(request),
        _ => None,
    }
}

/// Severity, status, action and disposition, each as its id and its name.
macro_rules! verdict {
    ($($key:literal = $id:literal $name:literal),*) => {
        concat!($(r#",""#, $key, r#"_id":"#, $id, r#",""#, $key, r#"":""#, $name, r#"""#),*)
    };
}

#[rustfmt::skip]
fn verdict(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Allowed => verdict!(
            "severity" = 1 "Informational", "status" = 1 "Success", "action" = 1 "Allowed", "disposition" = 1 "Allowed"),
        Outcome::Violation => verdict!(
            "severity" = 3 "Medium", "status" = 1 "Success", "action" = 1 "Allowed", "disposition" = 15 "Detected"),
        Outcome::Denied => verdict!(
            "severity" = 3 "Medium", "status" = 2 "Failure", "action" = 2 "Denied", "disposition" = 2 "Blocked"),
        Outcome::Suspicious => verdict!(
            "severity" = 4 "High", "status" = 2 "Failure", "action" = 2 "Denied", "disposition" = 2 "Blocked"),
        Outcome::Failed => verdict!(
            "severity" = 2 "Low", "status" = 2 "Failure", "action" = 1 "Allowed", "disposition" = 1 "Allowed"),
    }
}

#[rustfmt::skip]
fn in_progress(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Violation => verdict!(
            "severity" = 3 "Medium", "status" = 99 "In Progress", "action" = 1 "Allowed", "disposition" = 15 "Detected"),
        _ => verdict!(
            "severity" = 1 "Informational", "status" = 99 "In Progress", "action" = 1 "Allowed", "disposition" = 1 "Allowed"),
    }
}

fn finding<'a, 'b>(finding: &Finding, json: &'a mut Json<'b>) -> &'a mut Json<'b> {
    json.raw(match finding.severity {
        Severity::Informational => verdict!("severity" = 1 "Informational"),
        Severity::Low => verdict!("severity" = 2 "Low"),
        Severity::Medium => verdict!("severity" = 3 "Medium"),
        Severity::High => verdict!("severity" = 4 "High"),
    });
    json.raw(match finding.confidence {
        None => "",
        Some(Severity::Informational | Severity::Low) => verdict!("confidence" = 1 "Low"),
        Some(Severity::Medium) => verdict!("confidence" = 2 "Medium"),
        Some(Severity::High) => verdict!("confidence" = 3 "High"),
    });
    json.raw(r#","finding_info":{"uid":"#).text(&finding.kind).raw(r#","title":"#).text(finding.title);
    json.raw(r#"},"count":"#).number(finding.count.into())
}

/// The caller and its parent. Further ancestors count for rules, but would double the size of every record.
fn actor(programs: &[CallerProcess], json: &mut Json<'_>) {
    let Some((caller, ancestors)) = programs.split_first() else { return };
    json.raw(r#","actor":{"process":{"name":"#).path(&caller.path);
    json.raw(r#","pid":"#).number(caller.pid.into());
    json.raw(r#","file":{"type_id":1,"name":"#).path(caller.path.file_name().unwrap_or_default().as_ref());
    json.raw(r#","hashes":[{"algorithm_id":3,"value":"#).text(&caller.sha256).raw("}]}");
    if let Some(parent) = ancestors.first() {
        json.raw(r#","parent_process":{"name":"#).path(&parent.path);
        json.raw(r#","pid":"#).number(parent.pid.into()).raw("}");
    }
    json.raw("}}");
}

fn unmapped(record: &Record<'_>, json: &mut Json<'_>) {
    let mut separator = r#","unmapped":{"#;
    if let Some(line) = record.rule.line {
        json.raw(std::mem::replace(&mut separator, ",")).raw(r#""policy_line":"#).number(line.into());
    }
    if let Some(limit) = record.limit {
        json.raw(std::mem::replace(&mut separator, ",")).raw(r#""limit":"#).text(limit.id());
    }
    if let Some(request) = request(record).filter(|request| listed_method(request.method).is_none()) {
        json.raw(std::mem::replace(&mut separator, ",")).raw(r#""http_method":"#).text(request.method);
    }
    if let Activity::Finding(finding, _) = record.activity {
        for (name, figure) in finding.detail.into_iter().chain(finding.sequence.map(|place| ("sequence", place))) {
            json.raw(std::mem::replace(&mut separator, ",")).text(name).raw(":").number(figure);
        }
    }
    if separator == "," {
        json.raw("}");
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::{Value, json};
    use weir_l7::Url;
    use weir_limits::Limits;

    use super::*;
    use crate::record::RuleInfo;

    #[test]
    fn a_record_is_one_line_of_ocsf_without_the_query() {
        let url = Url::parse(br#"https://api.test/a"b?token=secret"#, &Limits::default()).unwrap();
        let program = |pid, path| CallerProcess { pid, path: Path::new(path).into(), sha256: "ab".into() };
        let record = Record {
            activity: Activity::Request(RequestInfo {
                method: "GET",
                tls: true,
                target: &url.target,
                status: Some(403),
            }),
            outcome: Outcome::Denied,
            source: "127.0.0.1:9".parse().unwrap(),
            destination: Some(&url.authority),
            programs: &[program(7, "/tmp/x\n\u{1b}[2J"), program(2, "/bin/sh")],
            rule: RuleInfo { entry: Some("api"), line: Some(12), engine: "l7" },
            cause: Some(&"no rule"),
            limit: Some(weir_limits::egress::CONNECTIONS),
        };
        let mut line = Vec::new();
        super::record(&record, Progress::Decided, &mut line);
        Encoder::new("box", "host", 0xab).end(5, None, &mut line);
        let text = String::from_utf8(line).unwrap();
        assert!(!text.trim_end().contains(char::is_control) && !text.contains("secret"), "{text}");

        let event: Value = serde_json::from_str(&text).unwrap();
        for (pointer, expected) in [
            ("/type_uid", json!(400_203)),
            ("/type_name", json!("HTTP Activity: Get")),
            ("/time", json!(5)),
            ("/action_id", json!(2)),
            ("/disposition", json!("Blocked")),
            ("/status_detail", json!("no rule")),
            ("/dst_endpoint", json!({"domain": "api.test", "port": 443})),
            ("/actor/process/name", json!("/tmp/x\n\u{1b}[2J")),
            ("/actor/process/parent_process", json!({"name": "/bin/sh", "pid": 2})),
            ("/firewall_rule", json!({"name": "api", "type": "l7"})),
            ("/http_request/url/path", json!("/a\"b")),
            ("/http_response/code", json!(403)),
            ("/unmapped", json!({"policy_line": 12, "limit": "egress.connections"})),
            ("/actor/process/file/name", json!("x\n\u{1b}[2J")),
            ("/device/container/uid", json!("box")),
            ("/metadata/uid", json!("00000000000000ab-1")),
        ] {
            assert_eq!(event.pointer(pointer), Some(&expected), "{pointer}");
        }
    }
}
