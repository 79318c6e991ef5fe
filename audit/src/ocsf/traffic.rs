//! This module encodes a [`Record`] of traffic as the body of an OCSF event. It runs for every
//! request.

use super::constants::{self, http_opening};
use super::json::JsonWriter;
use crate::record::{Activity, CallerProcess, Finding, Outcome, Record};

/// Says whether the traffic that a record describes has finished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// The record has the final outcome.
    Decided,
    /// A request is waiting for the end of its response, or a connection has become a tunnel.
    InProgress,
}

/// Appends the body of a record's event to `out`.
pub(crate) fn write_record(record: &Record<'_>, progress: Progress, out: &mut Vec<u8>) {
    let json = &mut JsonWriter(out);
    write_class(record, progress, json);
    match record.activity {
        Activity::Finding(finding, _) => write_finding(finding, json),
        Activity::Request(_) if progress == Progress::InProgress => {
            json.raw(constants::in_progress_fields(record.outcome));
        }
        _ => {
            json.raw(constants::outcome_fields(record.outcome));
        }
    }
    if let Some(cause) = record.cause {
        json.raw(r#","status_detail":"#)
            .display(cause)
            .raw(r#","message":"#)
            .display(cause);
    }

    // OCSF gives a finding no endpoints of its own, so they go into its evidence.
    let is_finding = matches!(record.activity, Activity::Finding(..));
    json.raw(if is_finding {
        r#","evidences":[{"#
    } else {
        ","
    });
    write_endpoints(record, json);
    write_request(record, json);
    if is_finding {
        json.raw("}]");
    }

    write_actor(record.programs, json);
    json.raw(r#","firewall_rule":{"name":"#)
        .text(record.rule.entry.unwrap_or("-"));
    json.raw(r#","type":"#).text(record.rule.engine).raw("}");
    write_unmapped(record, json);
}

/// Opens the event with its class and activity.
fn write_class(record: &Record<'_>, progress: Progress, json: &mut JsonWriter<'_>) {
    match record.activity {
        Activity::Request(request) => match http_opening(request.method) {
            Some(opening) => json.raw(opening),
            None => json.raw(constants::HTTP_OTHER).text(request.method),
        },
        Activity::Finding(..) => json.raw(constants::FINDING),
        Activity::DnsQuery { name, record_type } => {
            json.raw(constants::DNS_QUERY)
                .raw(r#","query":{"hostname":"#)
                .text(name.as_str());
            json.raw(r#","type":"#).text(record_type).raw("}")
        }
        Activity::Reset => json.raw(constants::CONNECTION_RESET),
        Activity::Open if progress == Progress::InProgress => {
            json.raw(constants::CONNECTION_TRAFFIC)
        }
        Activity::Open if record.outcome == Outcome::Failed => json.raw(constants::CONNECTION_FAIL),
        Activity::Open => json.raw(constants::CONNECTION_OPEN),
    };
}

fn write_finding(finding: &Finding, json: &mut JsonWriter<'_>) {
    json.raw(constants::severity_fields(finding.severity));
    json.raw(constants::confidence_fields(finding.confidence));
    json.raw(r#","finding_info":{"uid":"#)
        .text(&finding.kind)
        .raw(r#","title":"#)
        .text(finding.title);
    json.raw(r#"},"count":"#).number(finding.count.into());
}

fn write_endpoints(record: &Record<'_>, json: &mut JsonWriter<'_>) {
    json.raw(r#""src_endpoint":{"ip":"#)
        .display(&record.source.ip());
    json.raw(r#","port":"#)
        .number(record.source.port().into())
        .raw("}");
    if let Some(destination) = record.destination {
        match destination.host.ip() {
            Some(address) => json.raw(r#","dst_endpoint":{"ip":"#).display(&address),
            None => json
                .raw(r#","dst_endpoint":{"domain":"#)
                .text(destination.host.as_str()),
        };
        json.raw(r#","port":"#)
            .number(destination.port.into())
            .raw("}");
    }
}

fn write_request(record: &Record<'_>, json: &mut JsonWriter<'_>) {
    let Some(request) = record.request() else {
        return;
    };
    json.raw(r#","http_request":{"#);
    if http_opening(request.method).is_some() {
        json.raw(r#""http_method":"#).text(request.method).raw(",");
    }
    json.raw(if request.tls {
        r#""url":{"scheme":"https""#
    } else {
        r#""url":{"scheme":"http""#
    });
    if let Some(destination) = record.destination {
        json.raw(r#","hostname":"#)
            .text(destination.host.as_str())
            .raw(r#","port":"#)
            .number(destination.port.into());
    }
    json.raw(r#","path":"#)
        .text(request.target.path())
        .raw("}}");
    if let Some(status) = request.status {
        json.raw(r#","http_response":{"code":"#)
            .number(status.into())
            .raw("}");
    }
}

/// Writes the caller and its parent. Rules also match further ancestors, but those would double the
/// size of every record.
fn write_actor(programs: &[CallerProcess], json: &mut JsonWriter<'_>) {
    let Some((caller, ancestors)) = programs.split_first() else {
        return;
    };
    json.raw(r#","actor":{"process":{"name":"#)
        .path(&caller.path);
    json.raw(r#","pid":"#).number(caller.pid.into());
    // In OCSF, `type_id` 1 is a regular file, and `algorithm_id` 3 is SHA-256.
    json.raw(r#","file":{"type_id":1,"name":"#)
        .path(caller.path.file_name().unwrap_or_default().as_ref());
    json.raw(r#","hashes":[{"algorithm_id":3,"value":"#)
        .text(&caller.sha256)
        .raw("}]}");
    if let Some(parent) = ancestors.first() {
        json.raw(r#","parent_process":{"name":"#).path(&parent.path);
        json.raw(r#","pid":"#).number(parent.pid.into()).raw("}");
    }
    json.raw("}}");
}

/// Writes the fields that OCSF has no place for. The `unmapped` object is omitted if there are
/// none.
fn write_unmapped(record: &Record<'_>, json: &mut JsonWriter<'_>) {
    let mut is_open = false;
    let mut next_separator = || {
        if std::mem::replace(&mut is_open, true) {
            ","
        } else {
            r#","unmapped":{"#
        }
    };
    if let Some(line) = record.rule.line {
        json.raw(next_separator())
            .raw(r#""policy_line":"#)
            .number(line.into());
    }
    if let Some(limit) = record.limit {
        json.raw(next_separator())
            .raw(r#""limit":"#)
            .text(limit.id());
    }
    if let Some(request) = record.request()
        && http_opening(request.method).is_none()
    {
        json.raw(next_separator())
            .raw(r#""http_method":"#)
            .text(request.method);
    }
    if let Activity::Finding(finding, _) = record.activity {
        if let Some((name, value)) = finding.detail {
            json.raw(next_separator()).text(name).raw(":").number(value);
        }
        if let Some(sequence) = finding.sequence {
            json.raw(next_separator())
                .raw(r#""sequence":"#)
                .number(sequence);
        }
    }
    if is_open {
        json.raw("}");
    }
}
