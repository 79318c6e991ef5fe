//! This test checks the OCSF fields of an encoded record.

use std::path::Path;

use serde_json::{Value, json};
use weir_l7::Url;
use weir_limits::Limits;

use super::encoder::Encoder;
use super::traffic::{Progress, write_record};
use crate::record::{Activity, CallerProcess, Outcome, Record, RequestInfo, RuleInfo};

#[test]
fn a_record_is_one_line_of_ocsf_without_the_query() {
    let url = Url::parse(br#"https://api.test/a"b?token=secret"#, &Limits::default()).unwrap();
    let program = |pid, path| CallerProcess {
        pid,
        path: Path::new(path).into(),
        sha256: "ab".into(),
    };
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
        rule: RuleInfo {
            entry: Some("api"),
            line: Some(12),
            engine: "l7",
        },
        cause: Some(&"no rule"),
        limit: Some(weir_limits::egress::CONNECTIONS),
    };
    let mut line = Vec::new();
    write_record(&record, Progress::Decided, &mut line);
    // The arguments of `new` are the sandbox's name, the hostname, and the prefix of every event
    // id. Events are numbered from 1, and this one has the time 5.
    Encoder::new("box", "host", 0xab).finish_event(5, None, &mut line);
    let text = String::from_utf8(line).unwrap();
    assert!(
        !text.trim_end().contains(char::is_control) && !text.contains("secret"),
        "{text}"
    );

    let event: Value = serde_json::from_str(&text).unwrap();
    for (pointer, expected) in [
        // In OCSF, this is the class HTTP Activity (4002) times 100, plus the activity Get (3).
        ("/type_uid", json!(400_203)),
        ("/type_name", json!("HTTP Activity: Get")),
        ("/time", json!(5)),
        // In OCSF, action 2 is Denied.
        ("/action_id", json!(2)),
        ("/disposition", json!("Blocked")),
        ("/status_detail", json!("no rule")),
        ("/dst_endpoint", json!({"domain": "api.test", "port": 443})),
        // The first of `programs` is the caller, and the second is its parent.
        ("/actor/process/name", json!("/tmp/x\n\u{1b}[2J")),
        (
            "/actor/process/parent_process",
            json!({"name": "/bin/sh", "pid": 2}),
        ),
        ("/firewall_rule", json!({"name": "api", "type": "l7"})),
        ("/http_request/url/path", json!("/a\"b")),
        ("/http_response/code", json!(403)),
        (
            "/unmapped",
            json!({"policy_line": 12, "limit": "egress.connections"}),
        ),
        ("/actor/process/file/name", json!("x\n\u{1b}[2J")),
        ("/device/container/uid", json!("box")),
        ("/metadata/uid", json!("00000000000000ab-1")),
    ] {
        assert_eq!(event.pointer(pointer), Some(&expected), "{pointer}");
    }
}
