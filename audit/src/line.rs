//! This module formats an audit event as one line for people to read, as `weir logs` does.
//!
//! The line is made from the stored OCSF form, so the two always agree.

#[cfg(test)]
mod tests;

use std::fmt::{self, Display, Write};

use serde_json::Value;
use weir_text::Escaped;

use crate::ocsf::encoder::{Encoder, now_millis};
use crate::ocsf::traffic::{Progress, write_record};
use crate::record::Record;

/// A line shows at most this much of a reason.
const MAX_REASON_CHARS: usize = 256;

/// These are the values of `class_uid` for the OCSF classes that weir writes.
const NETWORK_CLASS: u64 = 4001;
const HTTP_CLASS: u64 = 4002;
const DNS_CLASS: u64 = 4003;
const FINDING_CLASS: u64 = 2004;
const CONFIG_CLASS: u64 = 5019;

/// Gives the label for each value of `severity_id`.
const SEVERITY_LABELS: [&str; 7] = ["?", "INFO", "LOW", "MED", "HIGH", "CRIT", "FATAL"];

/// One parsed event of an audit log. Its `Display` is a single line that is safe to print on a
/// terminal.
pub struct AuditEvent {
    /// Gives the time of the event, in milliseconds since the Unix epoch.
    pub time: u64,
    fields: Value,
}

/// Formats a record as one line, with the current time.
pub fn format_line(record: &Record<'_>) -> String {
    let mut json = Vec::new();
    write_record(record, Progress::Decided, &mut json);
    // The one-line form shows no sandbox, host name or event id, so the encoder needs none.
    Encoder::new("", "", 0).finish_event(now_millis(), None, &mut json);
    AuditEvent::parse(&json)
        .map(|event| event.to_string())
        .unwrap_or_default()
}

impl AuditEvent {
    /// Parses one line of an audit log. It returns `None` unless the line is a JSON object with a
    /// class and a time.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let fields: Value = serde_json::from_slice(line).ok()?;
        fields.get("class_uid")?.as_u64()?;
        Some(Self {
            time: fields.get("time")?.as_u64()?,
            fields,
        })
    }

    /// Returns whether the event is a denial.
    pub fn is_denial(&self) -> bool {
        self.text("/action") == Some("Denied")
    }

    /// Returns the destination's name or address, or the name that a DNS query asked about.
    pub fn host(&self) -> Option<&str> {
        [
            "/dst_endpoint/domain",
            "/dst_endpoint/ip",
            "/query/hostname",
        ]
        .iter()
        .find_map(|pointer| self.text(pointer))
    }

    /// Returns the path of the calling program.
    pub fn program(&self) -> Option<&str> {
        self.text("/actor/process/name")
    }

    fn method(&self) -> Option<&str> {
        self.text("/http_request/http_method")
            .or_else(|| self.text("/unmapped/http_method"))
    }

    /// Looks up a JSON pointer in the event, and then in its evidence, where a finding has its
    /// endpoints and its request.
    fn field(&self, pointer: &str) -> Option<&Value> {
        self.fields
            .pointer(pointer)
            .or_else(|| self.fields.get("evidences")?.get(0)?.pointer(pointer))
    }

    fn text(&self, pointer: &str) -> Option<&str> {
        self.field(pointer)?.as_str()
    }

    fn number(&self, pointer: &str) -> Option<u64> {
        self.field(pointer)?.as_u64()
    }

    /// Writes the class and the severity, such as `HTTP:GET [MED]`.
    fn write_heading(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (class, subtype) = match self.number("/class_uid") {
            Some(NETWORK_CLASS) => ("NET", self.text("/activity_name")),
            Some(HTTP_CLASS) => ("HTTP", self.method()),
            Some(DNS_CLASS) => ("DNS", self.text("/query/type")),
            Some(FINDING_CLASS) => (
                "FINDING",
                self.text("/disposition")
                    .or_else(|| self.text("/activity_name")),
            ),
            Some(CONFIG_CLASS) => ("CONFIG", self.text("/state")),
            _ => ("EVENT", None),
        };
        f.write_str(class)?;
        if let Some(subtype) = subtype {
            write!(f, ":{}", Token(&subtype.to_uppercase()))?;
        }
        let severity = self
            .number("/severity_id")
            .and_then(|id| SEVERITY_LABELS.get(usize::try_from(id).ok()?));
        write!(f, " [{}]", severity.unwrap_or(&"?"))
    }

    /// Writes the caller and the destination, such as `/usr/bin/curl(7) -> a.test:443`.
    fn write_traffic(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(program) = self.program() {
            write!(
                f,
                " {}({})",
                Token(program),
                self.number("/actor/process/pid").unwrap_or(0)
            )?;
        }
        if let Some(name) = self.text("/query/hostname") {
            return write!(f, " {}", Token(name));
        }
        let Some(host) = self.host() else {
            return Ok(());
        };
        let host = if host.contains(':') && !host.starts_with('[') {
            format!("[{host}]")
        } else {
            host.into()
        };
        let authority = format!(
            "{}:{}",
            Escaped(&host),
            self.number("/dst_endpoint/port").unwrap_or(0)
        );
        let part = |pointer| Token(self.text(pointer).unwrap_or_default());
        match self.method() {
            Some(method) => {
                let scheme = part("/http_request/url/scheme");
                let path = part("/http_request/url/path");
                write!(f, " -> {} {scheme}://{authority}{path}", Token(method))
            }
            None => write!(f, " -> {authority}"),
        }
    }

    /// Returns the `key:value` items that end the line.
    fn details(&self) -> Vec<String> {
        let mut details = Vec::new();
        if let Some(finding_type) = self.text("/finding_info/uid") {
            details.push(format!("type:{}", Token(finding_type)));
        }
        if let Some(count) = self.number("/count").filter(|&count| count > 1) {
            details.push(format!("count:{count}"));
        }
        if let Some(code) = self.number("/http_response/code") {
            details.push(format!("status:{code}"));
        } else if self.text("/status") == Some("In Progress") {
            details.push("status:in_progress".into());
        }

        let unmapped = self
            .fields
            .get("unmapped")
            .and_then(Value::as_object)
            .into_iter()
            .flatten();
        // The method has already been shown.
        for (key, value) in unmapped.filter(|(key, _)| *key != "http_method") {
            match value {
                Value::String(text) => details.push(format!("{}:{}", Token(key), Token(text))),
                Value::Number(_) | Value::Bool(_) => {
                    details.push(format!("{}:{value}", Token(key)))
                }
                _ => {}
            }
        }

        if let Some(reason) = self.text("/status_detail") {
            details.push(match reason.char_indices().nth(MAX_REASON_CHARS) {
                Some((end, _)) => format!("reason:{}...", Escaped(&reason[..end])),
                None => format!("reason:{}", Escaped(reason)),
            });
        }
        details
    }
}

impl Display for AuditEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let timestamp =
            time::OffsetDateTime::from_unix_timestamp_nanos(i128::from(self.time) * 1_000_000);
        let timestamp = timestamp.unwrap_or(time::OffsetDateTime::UNIX_EPOCH);
        let (hour, minute, second, milli) = timestamp.to_hms_milli();
        write!(
            f,
            "{}T{hour:02}:{minute:02}:{second:02}.{milli:03}Z OCSF ",
            timestamp.date()
        )?;
        self.write_heading(f)?;
        match (self.number("/class_uid"), self.text("/finding_info/title")) {
            (Some(NETWORK_CLASS | HTTP_CLASS | DNS_CLASS), _) => {
                f.write_str(if self.is_denial() {
                    " DENIED"
                } else {
                    " ALLOWED"
                })?
            }
            (_, Some(title)) => write!(f, " \"{}\"", Escaped(title))?,
            (_, None) => write!(f, " {}", Escaped(self.text("/message").unwrap_or_default()))?,
        }
        self.write_traffic(f)?;
        if let Some((entry, engine)) = self
            .text("/firewall_rule/name")
            .zip(self.text("/firewall_rule/type"))
        {
            write!(f, " [policy:{} engine:{}]", Token(entry), Token(engine))?;
        }
        let details = self.details();
        if details.is_empty() {
            Ok(())
        } else {
            write!(f, " [{}]", details.join(" "))
        }
    }
}

/// Displays text with spaces and brackets escaped, so that it stays one field of the line and
/// cannot imitate the fields after it.
struct Token<'a>(&'a str);

impl Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            ' ' | '[' | ']' => write!(f, "\\x{:02x}", u32::from(character)),
            '"' | '\'' => f.write_char(character),
            _ => character.escape_debug().fmt(f),
        })
    }
}
