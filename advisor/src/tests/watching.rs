//! These tests cover the limits on the recent traffic that the advisor keeps for `weir top`.

use weir_audit::{Activity, CallerProcess, Outcome, Record, RuleInfo};

use super::*;

/// Passes the advisor the audit record of a request such as `GET a.test/path`.
fn record(advisor: &Advisor, line: &str, outcome: Outcome) {
    let (to, request) = request(line, "");
    let request_info = weir_audit::RequestInfo {
        method: "GET",
        tls: true,
        target: &request.target,
        status: None,
    };
    advisor.record(&Record {
        activity: Activity::Request(request_info),
        outcome,
        source: "127.0.0.1:1".parse().unwrap(),
        destination: Some(&to),
        programs: &[CallerProcess {
            pid: 1,
            path: Path::new("/bin/curl").into(),
            sha256: "".into(),
        }],
        rule: RuleInfo {
            entry: None,
            line: None,
            engine: "l7",
        },
        cause: Some(&"no rule"),
        limit: None,
    });
}

#[test]
fn denials_are_bounded_in_count_and_length() {
    // By default the advisor keeps 100 denials, of at most 4096 bytes each.
    let (advisor, _) = new_advisor("", &[]);
    (0..100).for_each(|n| {
        record(
            &advisor,
            &format!("GET a.test/{n}/?key=hush"),
            Outcome::Denied,
        )
    });
    record(&advisor, "GET a.test/fine", Outcome::Allowed);
    let oldest = || advisor.traffic.denial_lines(1000).pop().unwrap();
    assert!(
        oldest().contains("/0/") && oldest().contains(" DENIED ") && !oldest().contains("hush")
    );

    // The next denial is truncated, and evicts the oldest.
    // The limit covers the whole audit line, whose other fields take it past 4096 bytes.
    record(
        &advisor,
        &format!("GET a.test/{}", "x".repeat(4000)),
        Outcome::Denied,
    );
    let lines = advisor.traffic.denial_lines(1000);
    assert_eq!(
        (
            lines.len(),
            lines[0].len(),
            lines[0].ends_with("...[truncated]")
        ),
        (100, 4096, true)
    );
    assert!(oldest().contains("/1/"));
}

#[test]
fn the_number_of_tracked_destinations_is_bounded() {
    let (advisor, _) = new_advisor("", &[("advisor.watched_destinations", "2")]);
    ["a", "b", "a", "c"]
        .iter()
        .for_each(|host| record(&advisor, &format!("GET {host}.test/"), Outcome::Allowed));
    let counts: Vec<_> = advisor
        .status()
        .destinations
        .into_iter()
        .map(|(to, counts)| (to, counts.allowed))
        .collect();
    assert_eq!(counts, [("a.test:443".into(), 2), ("c.test:443".into(), 1)]);
}
