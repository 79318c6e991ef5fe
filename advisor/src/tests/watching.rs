use weir_audit::{Activity, CallerProcess, Outcome, Record, RuleInfo};

use super::*;
use crate::{Question, view};

const HOSTILE: &str = "/bin/\u{1b}]0;title\u{7}\u{9b}2J\r\n\u{202e}\u{1f600}";

fn record(advisor: &Advisor, line: &str, outcome: Outcome) {
    let (to, request) = request(line, "");
    let asked = weir_audit::RequestInfo { method: "GET", tls: true, target: &request.target, status: None };
    advisor.record(&Record {
        activity: Activity::Request(asked),
        outcome,
        source: "127.0.0.1:1".parse().unwrap(),
        destination: Some(&to),
        programs: &[CallerProcess { pid: 1, path: Path::new(HOSTILE).into(), sha256: "".into() }],
        rule: RuleInfo { entry: None, line: None, engine: "l7" },
        cause: Some(&"no rule"),
        limit: None,
    });
}

#[test]
fn denials_are_bounded_in_count_and_length() {
    let (advisor, _) = new_advisor("", &[]);
    (0..100).for_each(|n| record(&advisor, &format!("GET a.test/{n}/?key=hush"), Outcome::Denied));
    record(&advisor, "GET a.test/fine", Outcome::Allowed);
    let oldest = || advisor.traffic.denial_lines(1000).pop().unwrap();
    assert!(oldest().contains("/0/") && oldest().contains(" DENIED ") && !oldest().contains("hush"));
    record(&advisor, &format!("GET a.test/{}", "x".repeat(4000)), Outcome::Denied);
    let lines = advisor.traffic.denial_lines(1000);
    assert_eq!((lines.len(), lines[0].len(), lines[0].ends_with("...[truncated]")), (100, 4096, true));
    assert!(oldest().contains("/1/"));
}

#[test]
fn the_number_of_tracked_destinations_is_bounded() {
    let (advisor, _) = new_advisor("", &[("advisor.watched_destinations", "2")]);
    ["a", "b", "a", "c"].iter().for_each(|host| record(&advisor, &format!("GET {host}.test/"), Outcome::Allowed));
    let counts: Vec<_> = advisor.status().destinations.into_iter().map(|(to, counts)| (to, counts.allowed)).collect();
    assert_eq!(counts, [("a.test:443".into(), 2), ("c.test:443".into(), 1)]);
}

#[test]
fn the_view_fits_any_terminal_and_is_only_text() {
    let (advisor, _) = new_advisor("", &[]);
    (0..30).for_each(|n| record(&advisor, &format!("GET {}{n}.test/{n}", "h".repeat(60)), Outcome::Denied));
    let mut snapshot = advisor.status();
    let [asked, program, always] = [HOSTILE; 3].map(String::from);
    snapshot.questions.push(Question { id: "q".into(), asked, program, always, ..Question::default() });
    snapshot.command = HOSTILE.into();
    for size in (0..200).step_by(3).flat_map(|width| [0, 1, 5, 24, 70].map(|height| (width, height))) {
        for selected in [None, Some("q")] {
            let lines = view(&snapshot, size, selected);
            let is_text = |text: &str| text.len() <= size.0 && text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
            assert!(lines.len() <= size.1 && lines.iter().all(|line| is_text(&line.text)), "{size:?}");
        }
    }
    let screen: String = view(&snapshot, (40, 24), None).into_iter().map(|line| line.text + "\n").collect();
    for part in ["QUESTIONS (1)", "DESTINATIONS", "hhh0.test:443", "DENIALS", "BUDGETS", "] 0/"] {
        assert!(screen.contains(part), "{part}\n{screen}");
    }
}
