//! Records as OCSF 1.8.0, one JSON object a line.

use std::fmt::Display;
use std::path::Path;
use std::time::SystemTime;

use crate::record::{Activity, Finding, Outcome, Program, Record, Severity};

/// Writes the events of one sandbox.
pub(crate) struct Encoder {
    /// What every event ends with.
    tail: Vec<u8>,
}

impl Encoder {
    pub(crate) fn new(sandbox: &str, hostname: &str) -> Self {
        let mut tail = Vec::new();
        Json(&mut tail)
            .raw(r#","metadata":{"version":"1.8.0","product":{"name":"weir","vendor_name":"weir","version":"#)
            .text(env!("CARGO_PKG_VERSION"))
            .raw(r#"},"profiles":["security_control","network_proxy","container","host"],"uid":"#)
            .text(sandbox)
            .raw(r#"},"device":{"hostname":"#)
            .text(hostname)
            .raw(r#","os":{"name":"Linux"}},"container":{"uid":"#)
            .text(sandbox)
            .raw("}}\n");
        Self { tail }
    }

    pub(crate) fn record(&self, record: &Record<'_>, time: u64, out: &mut Vec<u8>) {
        let mut json = Json(out);
        json.raw(class(record)).raw(r#","time":"#).number(time);
        match record.activity {
            Activity::Finding(found, _) => finding(found, &mut json),
            _ => json.raw(verdict(record.outcome)),
        };
        if let Some(cause) = record.cause {
            json.raw(r#","status_detail":"#).shown(cause).raw(r#","message":"#).shown(cause);
        }
        json.raw(r#","src_endpoint":{"ip":"#).shown(&record.source.ip());
        json.raw(r#","port":"#).number(record.source.port().into()).raw("}");
        if let Some(to) = record.destination {
            json.raw(r#","dst_endpoint":{"#).raw(if to.host.ip().is_some() { r#""ip":"# } else { r#""domain":"# });
            json.text(to.host.as_str()).raw(r#","port":"#).number(to.port.into()).raw("}");
        }
        actor(record.programs, &mut json);
        json.raw(r#","firewall_rule":{"name":"#).text(record.rule.entry.unwrap_or("-"));
        json.raw(r#","type":"#).text(record.rule.engine).raw("}");
        if let Activity::Request(request) | Activity::Finding(_, Some(request)) = record.activity {
            json.raw(r#","http_request":{"http_method":"#).text(request.method);
            json.raw(r#","url":{"scheme":"#).text(if request.tls { "https" } else { "http" });
            if let Some(to) = record.destination {
                json.raw(r#","hostname":"#).text(to.host.as_str()).raw(r#","port":"#).number(to.port.into());
            }
            json.raw(r#","path":"#).text(request.target.path()).raw("}}");
            if let Some(status) = request.status {
                json.raw(r#","http_response":{"code":"#).number(status.into()).raw("}");
            }
        }
        unmapped(record, &mut json);
        out.extend_from_slice(&self.tail);
    }

    pub(crate) fn reload(&self, generation: u64, refused: Option<&str>, time: u64, out: &mut Vec<u8>) {
        let mut json = Json(out);
        json.raw(r#"{"class_uid":5019,"class_name":"Device Config State Change","category_uid":5,"#)
            .raw(r#""category_name":"Discovery","activity_id":1,"activity_name":"Log","type_uid":501901,"#)
            .raw(r#""type_name":"Device Config State Change: Log","state_id":99,"time":"#)
            .number(time);
        match refused {
            None => json
                .raw(r#","severity_id":1,"severity":"Informational","status_id":1,"status":"Success","#)
                .raw(r#""state":"Loaded","message":"a new generation is in force""#),
            Some(cause) => json
                .raw(r#","severity_id":3,"severity":"Medium","status_id":2,"status":"Failure","state":"Refused","#)
                .raw(r#""message":"the last good generation stays","status_detail":"#)
                .text(cause),
        };
        json.raw(r#","unmapped":{"version":"#).number(generation).raw("}");
        out.extend_from_slice(&self.tail);
    }

    /// The event that stands in the log where records are missing.
    pub(crate) fn gap(&self, dropped: u64, time: u64, out: &mut Vec<u8>) {
        Json(out)
            .raw(r#"{"class_uid":0,"class_name":"Base Event","category_uid":0,"category_name":"Uncategorized","#)
            .raw(r#""activity_id":99,"activity_name":"Other","type_uid":99,"type_name":"Base Event: Other","time":"#)
            .number(time)
            .raw(r#","severity_id":4,"severity":"High","message":"audit records were lost","unmapped":{"dropped":"#)
            .number(dropped)
            .raw("}");
        out.extend_from_slice(&self.tail);
    }
}

/// Milliseconds since the epoch.
pub(crate) fn now() -> u64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    u64::try_from(since_epoch.as_millis()).unwrap_or(u64::MAX)
}

/// The opening of an event of a class in the Network Activity category.
macro_rules! network {
    ($class:literal $class_name:literal, $activity:literal $activity_name:literal, $type:literal) => {
        concat!(
            r#"{"class_uid":"#,
            $class,
            r#","class_name":""#,
            $class_name,
            r#"","category_uid":4,"category_name":"Network Activity","activity_id":"#,
            $activity,
            r#","activity_name":""#,
            $activity_name,
            r#"","type_uid":"#,
            $type,
            r#","type_name":""#,
            $class_name,
            ": ",
            $activity_name,
            r#"""#
        )
    };
}

fn class(record: &Record<'_>) -> &'static str {
    match (record.activity, record.outcome) {
        (Activity::Request(_), _) => network!(4002 "HTTP Activity", 99 "Other", 400299),
        (Activity::Finding(..), _) => concat!(
            r#"{"class_uid":2004,"class_name":"Detection Finding","category_uid":2,"category_name":"Findings","#,
            r#""activity_id":1,"activity_name":"Create","type_uid":200401,"type_name":"Detection Finding: Create""#
        ),
        (Activity::Reset, _) => network!(4001 "Network Activity", 3 "Reset", 400103),
        (Activity::Open, Outcome::Failed) => network!(4001 "Network Activity", 4 "Fail", 400104),
        (Activity::Open, _) => network!(4001 "Network Activity", 1 "Open", 400101),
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
fn actor(programs: &[Program], json: &mut Json<'_>) {
    let Some((caller, ancestors)) = programs.split_first() else { return };
    json.raw(r#","actor":{"process":{"name":"#).path(&caller.path);
    json.raw(r#","pid":"#).number(caller.pid.into());
    json.raw(r#","file":{"hashes":[{"algorithm_id":3,"value":"#).text(&caller.sha256).raw("}]}");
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
    if let Activity::Finding(finding, _) = record.activity {
        for (name, figure) in finding.detail.into_iter().chain(finding.sequence.map(|place| ("sequence", place))) {
            json.raw(std::mem::replace(&mut separator, ",")).text(name).raw(":").number(figure);
        }
    }
    if separator == "," {
        json.raw("}");
    }
}

/// Only `raw` writes structure, and it takes only constants. Writing to a vector can't fail.
struct Json<'a>(&'a mut Vec<u8>);

impl Json<'_> {
    fn raw(&mut self, structure: &'static str) -> &mut Self {
        self.0.extend_from_slice(structure.as_bytes());
        self
    }

    fn number(&mut self, number: u64) -> &mut Self {
        self.0.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        if text.bytes().fold(true, |plain, byte| plain & (byte >= b' ') & (byte != b'"') & (byte != b'\\')) {
            self.raw("\"").0.extend_from_slice(text.as_bytes());
            return self.raw("\"");
        }
        let _ = serde_json::to_writer(&mut *self.0, text);
        self
    }

    fn path(&mut self, path: &Path) -> &mut Self {
        match path.to_str() {
            Some(text) => self.text(text),
            None => self.text(&path.to_string_lossy()),
        }
    }

    fn shown(&mut self, value: &dyn Display) -> &mut Self {
        let _ = serde_json::to_writer(&mut *self.0, &format_args!("{value}"));
        self
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::{Value, json};
    use weir_l7::Url;
    use weir_limits::Limits;

    use super::*;
    use crate::record::{Request, Rule};

    #[test]
    fn a_record_is_one_line_of_ocsf_without_the_query() {
        let url = Url::parse(br#"https://api.test/a"b?token=secret"#, &Limits::default()).unwrap();
        let program = |pid, path| Program { pid, path: Path::new(path).into(), sha256: "ab".into() };
        let record = Record {
            activity: Activity::Request(Request { method: "GET", tls: true, target: &url.target, status: Some(403) }),
            outcome: Outcome::Denied,
            source: "127.0.0.1:9".parse().unwrap(),
            destination: Some(&url.authority),
            programs: &[program(7, "/tmp/x\n\u{1b}[2J"), program(2, "/bin/sh")],
            rule: Rule { entry: Some("api"), line: Some(12), engine: "l7" },
            cause: Some(&"no rule"),
            limit: Some(weir_limits::egress::CONNECTIONS),
        };
        let mut line = Vec::new();
        Encoder::new("box", "host").record(&record, 5, &mut line);
        let text = String::from_utf8(line).unwrap();
        assert!(!text.trim_end().contains(char::is_control) && !text.contains("secret"), "{text}");

        let event: Value = serde_json::from_str(&text).unwrap();
        for (pointer, expected) in [
            ("/type_uid", json!(400_299)),
            ("/type_name", json!("HTTP Activity: Other")),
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
            ("/metadata/uid", json!("box")),
        ] {
            assert_eq!(event.pointer(pointer), Some(&expected), "{pointer}");
        }
    }
}
