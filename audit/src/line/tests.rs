//! These tests check the one-line form of each kind of event.

use std::path::Path;

use weir_l7::Url;
use weir_limits::Limits;

use super::*;
use crate::ocsf::loss::{Loss, LossCause, write_loss};
use crate::ocsf::reload::write_reload;
use crate::record::{Activity, CallerProcess, Outcome, RequestInfo, RuleInfo};

/// Completes the event that `body` starts, and formats it as one line.
fn format_event(time: u64, body: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut json = Vec::new();
    body(&mut json);
    Encoder::new("box", "host", 0).finish_event(time, None, &mut json);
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
        programs: &[CallerProcess {
            pid: 7,
            path,
            sha256: "ab".into(),
        }],
        rule: RuleInfo {
            entry: Some("api"),
            line: Some(12),
            engine: "l7",
        },
        cause: Some(&"no rule"),
        limit: None,
    };
    assert_eq!(
        format_event(1_767_323_045_678, |out| write_record(
            &record,
            Progress::Decided,
            out
        )),
        "2026-01-02T03:04:05.678Z OCSF HTTP:GET [MED] DENIED \
         /tmp/x\\x20ALLOWED\\x20\\x5by\\x5d\\n\\u{1b}\\x5b2J(7) \
         -> GET https://api.test:443/a [policy:api engine:l7] \
         [status:403 policy_line:12 reason:no rule]"
    );

    record.activity = Activity::Open;
    record.outcome = Outcome::Allowed;
    record.programs = &[];
    record.cause = None;
    let expected =
        " OCSF NET:OPEN [INFO] ALLOWED -> api.test:443 [policy:api engine:opa] [policy_line:12]";
    record.rule.engine = "opa";
    assert!(
        format_line(&record).ends_with(expected),
        "{}",
        format_line(&record)
    );
}

#[test]
fn loss_and_reload_events_have_lines_too() {
    assert_eq!(
        format_event(0, |out| write_loss(
            Loss {
                records: 3,
                changes: 1
            },
            LossCause::Unwritten,
            out
        )),
        "1970-01-01T00:00:00.000Z OCSF EVENT [HIGH] \
         audit records were lost [dropped:3 dropped_changes:1]"
    );
    assert_eq!(
        format_event(0, |out| write_reload(2, Some("p.yaml:3: no"), out)),
        "1970-01-01T00:00:00.000Z OCSF CONFIG:REFUSED [MED] \
         a reload did not apply in full [version:2 reason:p.yaml:3: no]"
    );
}

#[test]
fn a_line_that_has_no_class_or_is_cut_short_is_not_an_event() {
    assert!(
        AuditEvent::parse(b"{\"time\":1}").is_none()
            && AuditEvent::parse(b"{\"class_uid\":0,\"ti").is_none()
    );
}
