//! The one-line form of an event, which people read. It is made from the OCSF form, so the two always agree.

use std::fmt::{self, Display, Write};

use serde_json::Value;
use weir_text::Escaped;

use crate::ocsf::{self, Encoder, Progress, now};
use crate::record::Record;

/// The characters of a reason that a line shows.
const REASON_CHARACTERS: usize = 256;

/// One line of an audit log. Its `Display` is one line that is safe to print on a terminal.
pub struct AuditEvent {
    /// Milliseconds since the epoch.
    pub time: u64,
    fields: Value,
}

/// A record of this moment, as one line.
pub fn format_line(record: &Record<'_>) -> String {
    let mut json = Vec::new();
    ocsf::record(record, Progress::Decided, &mut json);
    Encoder::new("", "", 0).end(now(), None, &mut json);
    AuditEvent::parse(&json).map(|event| event.to_string()).unwrap_or_default()
}

impl AuditEvent {
    /// Reads one JSON object, if it has a class and a time.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let fields: Value = serde_json::from_slice(line).ok()?;
        fields.get("class_uid")?.as_u64()?;
        Some(Self { time: fields.get("time")?.as_u64()?, fields })
    }

    /// Whether something was refused.
    pub fn is_denial(&self) -> bool {
        self.text("/action") == Some("Denied")
    }

    /// The destination's name or address, or the name that a DNS query asked about.
    pub fn host(&self) -> Option<&str> {
        ["/dst_endpoint/domain", "/dst_endpoint/ip", "/query/hostname"].iter().find_map(|pointer| self.text(pointer))
    }

    /// The calling program's path.
    pub fn program(&self) -> Option<&str> {
        self.text("/actor/process/name")
    }

    fn method(&self) -> Option<&str> {
        self.text("/http_request/http_method").or_else(|| self.text("/unmapped/http_method"))
    }

    /// A finding has its endpoints and its request among its evidence.
    fn field(&self, pointer: &str) -> Option<&Value> {
        self.fields.pointer(pointer).or_else(|| self.fields.get("evidences")?.get(0)?.pointer(pointer))
    }

    fn text(&self, pointer: &str) -> Option<&str> {
        self.field(pointer)?.as_str()
    }

    fn number(&self, pointer: &str) -> Option<u64> {
        self.field(pointer)?.as_u64()
    }

    fn heading(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (class, word) = match self.number("/class_uid") {
            Some(4001) => ("NET", self.text("/activity_name")),
            Some(4002) => ("HTTP", self.method()),
            Some(4003) => ("DNS", self.text("/query/type")),
            Some(2004) => ("FINDING", self.text("/disposition").or_else(|| self.text("/activity_name"))),
            Some(5019) => ("CONFIG", self.text("/state")),
            _ => ("EVENT", None),
        };
        f.write_str(class)?;
        word.map_or(Ok(()), |word| write!(f, ":{}", Word(&word.to_uppercase())))?;
        let tags = ["?", "INFO", "LOW", "MED", "HIGH", "CRIT", "FATAL"];
        let severity = self.number("/severity_id").and_then(|id| tags.get(usize::try_from(id).ok()?));
        write!(f, " [{}]", severity.unwrap_or(&"?"))
    }

    fn traffic(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(program) = self.program() {
            write!(f, " {}({})", Word(program), self.number("/actor/process/pid").unwrap_or(0))?;
        }
        if let Some(name) = self.text("/query/hostname") {
            return write!(f, " {}", Word(name));
        }
        let Some(host) = self.host() else { return Ok(()) };
        let host = if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host.into() };
        let to = format!("{}:{}", Escaped(&host), self.number("/dst_endpoint/port").unwrap_or(0));
        let part = |pointer| Word(self.text(pointer).unwrap_or_default());
        match self.method() {
            Some(method) => {
                let (scheme, path) = (part("/http_request/url/scheme"), part("/http_request/url/path"));
                write!(f, " -> {} {scheme}://{to}{path}", Word(method))
            }
            None => write!(f, " -> {to}"),
        }
    }

    fn details(&self, reason: Option<&str>) -> Vec<String> {
        let status = self.number("/http_response/code").map(|code| format!("status:{code}"));
        let status = status.or_else(|| (self.text("/status")? == "In Progress").then(|| "status:in_progress".into()));
        let count = self.number("/count").filter(|count| *count > 1).map(|count| format!("count:{count}"));
        let kind = self.text("/finding_info/uid").map(|kind| format!("type:{}", Word(kind)));
        let unmapped = self.fields.get("unmapped").and_then(Value::as_object).into_iter().flatten();
        let unmapped = unmapped.filter_map(|(key, value)| match value {
            _ if key == "http_method" => None,
            Value::String(text) => Some(format!("{}:{}", Word(key), Word(text))),
            Value::Number(_) | Value::Bool(_) => Some(format!("{}:{value}", Word(key))),
            _ => None,
        });
        let reason = reason.map(|reason| match reason.char_indices().nth(REASON_CHARACTERS) {
            Some((end, _)) => format!("reason:{}...", Escaped(&reason[..end])),
            None => format!("reason:{}", Escaped(reason)),
        });
        kind.into_iter().chain(count).chain(status).chain(unmapped).chain(reason).collect()
    }
}

impl Display for AuditEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let moment = time::OffsetDateTime::from_unix_timestamp_nanos(i128::from(self.time) * 1_000_000);
        let moment = moment.unwrap_or(time::OffsetDateTime::UNIX_EPOCH);
        let (hour, minute, second, milli) = moment.to_hms_milli();
        write!(f, "{}T{hour:02}:{minute:02}:{second:02}.{milli:03}Z OCSF ", moment.date())?;
        self.heading(f)?;
        match (self.number("/class_uid"), self.text("/finding_info/title")) {
            (Some(4001..=4003), _) => f.write_str(if self.is_denial() { " DENIED" } else { " ALLOWED" })?,
            (_, Some(title)) => write!(f, " \"{}\"", Escaped(title))?,
            (_, None) => write!(f, " {}", Escaped(self.text("/message").unwrap_or_default()))?,
        }
        self.traffic(f)?;
        if let Some((entry, engine)) = self.text("/firewall_rule/name").zip(self.text("/firewall_rule/type")) {
            write!(f, " [policy:{} engine:{}]", Word(entry), Word(engine))?;
        }
        let details = self.details(self.text("/status_detail"));
        if details.is_empty() { Ok(()) } else { write!(f, " [{}]", details.join(" ")) }
    }
}

/// Text that stays one field of a line, so that it cannot pass for the fields after it.
struct Word<'a>(&'a str);

impl Display for Word<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            ' ' | '[' | ']' => write!(f, "\\x{:02x}", u32::from(character)),
            '"' | '\'' => f.write_char(character),
            _ => character.escape_debug().fmt(f),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use weir_l7::Url;
    use weir_limits::Limits;

    use super::*;
    use crate::record::{Activity, CallerProcess, Outcome, RequestInfo, RuleInfo};

    fn shown(time: u64, body: impl FnOnce(&mut Vec<u8>)) -> String {
        let mut json = Vec::new();
        body(&mut json);
        Encoder::new("box", "host", 0).end(time, None, &mut json);
        AuditEvent::parse(&json).unwrap().to_string()
    }

    #[test]
    fn a_line_escapes_control_characters_and_field_separators() {
        let url = Url::parse(b"https://api.test/a?token=secret", &Limits::default()).unwrap();
        let path = Path::new("/tmp/x ALLOWED [y]\n\u{1b}[2J").into();
        let mut record = Record {
            activity: Activity::Request(RequestInfo {
                method: "GET",
                tls: true,
                target: &url.target,
                status: Some(403),
            }),
            outcome: Outcome::Denied,
            source: "127.0.0.1:9".parse().unwrap(),
            destination: Some(&url.authority),
            programs: &[CallerProcess { pid: 7, path, sha256: "ab".into() }],
            rule: RuleInfo { entry: Some("api"), line: Some(12), engine: "l7" },
            cause: Some(&"no rule"),
            limit: None,
        };
        assert_eq!(
            shown(1_767_323_045_678, |out| ocsf::record(&record, Progress::Decided, out)),
            "2026-01-02T03:04:05.678Z OCSF HTTP:GET [MED] DENIED /tmp/x\\x20ALLOWED\\x20\\x5by\\x5d\\n\\u{1b}\\x5b2J(7) \
             -> GET https://api.test:443/a [policy:api engine:l7] [status:403 policy_line:12 reason:no rule]"
        );
        (record.activity, record.outcome, record.programs, record.cause) =
            (Activity::Open, Outcome::Allowed, &[], None);
        let expected = " OCSF NET:OPEN [INFO] ALLOWED -> api.test:443 [policy:api engine:opa] [policy_line:12]";
        record.rule.engine = "opa";
        assert!(format_line(&record).ends_with(expected), "{}", format_line(&record));
    }

    #[test]
    fn loss_and_reload_events_have_lines_too() {
        assert_eq!(
            shown(0, |out| ocsf::loss(ocsf::Loss { records: 3, changes: 1 }, ocsf::Lost::Unwritten, out)),
            "1970-01-01T00:00:00.000Z OCSF EVENT [HIGH] audit records were lost [dropped:3 dropped_changes:1]"
        );
        assert_eq!(
            shown(0, |out| ocsf::reload(2, Some("p.yaml:3: no"), out)),
            "1970-01-01T00:00:00.000Z OCSF CONFIG:REFUSED [MED] a reload did not apply in full [version:2 reason:p.yaml:3: no]"
        );
        assert!(AuditEvent::parse(b"{\"time\":1}").is_none() && AuditEvent::parse(b"{\"class_uid\":0,\"ti").is_none());
    }
}
