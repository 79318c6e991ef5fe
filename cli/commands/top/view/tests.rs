//! These tests render a status that is full of hostile text, at many terminal sizes.

use weir_advisor::{Advisor, Question, TrafficCounts};
use weir_limits::Limits;

use super::*;

/// A program name with control sequences, a bidirectional override and an emoji.
const HOSTILE: &str = "/bin/\u{1b}]0;title\u{7}\u{9b}2J\r\n\u{202e}\u{1f600}";

fn hostile_snapshot() -> StatusSnapshot {
    let mut snapshot = Advisor::new(&Limits::default()).status();
    snapshot.command = HOSTILE.into();
    for number in 0..30 {
        let destination = format!("{}{number}.test:443", "h".repeat(60));
        let what = format!("GET {destination}/{number}");
        snapshot.denials.push(RecentDenial {
            age_seconds: 0,
            attempt: what,
            program: HOSTILE.into(),
            reason: "no rule".into(),
        });
        snapshot.destinations.push((
            destination,
            TrafficCounts {
                denied: 1,
                ..TrafficCounts::default()
            },
        ));
    }
    let [asked, program, always] = [HOSTILE; 3].map(String::from);
    snapshot.questions.push(Question {
        id: "q".into(),
        request: asked,
        program,
        added_lines: always,
        ..Question::default()
    });
    snapshot
}

#[test]
fn the_view_fits_any_terminal_and_is_only_text() {
    let snapshot = hostile_snapshot();
    for width in (0..200).step_by(3) {
        let is_printable =
            |line: &Line| line.text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
        for height in [0, 1, 5, 24, 70] {
            for selected in [None, Some("q")] {
                let size = TerminalSize { width, height };
                let lines = render(&snapshot, size, selected);
                assert!(lines.len() <= height, "{size:?}");
                assert!(
                    lines
                        .iter()
                        .all(|line| line.text.len() <= width && is_printable(line)),
                    "{size:?}"
                );
            }
        }
    }
}

#[test]
fn a_narrow_terminal_still_shows_every_section() {
    let lines = render(
        &hostile_snapshot(),
        TerminalSize {
            width: 40,
            height: 24,
        },
        None,
    );
    let screen: String = lines.into_iter().map(|line| line.text + "\n").collect();
    // A long host name keeps its end, and `] 0/` shows that a gauge keeps its numbers.
    for text in [
        "QUESTIONS (1)",
        "DESTINATIONS",
        "hhh0.test:443",
        "DENIALS",
        "BUDGETS",
        "] 0/",
    ] {
        assert!(screen.contains(text), "{text}\n{screen}");
    }
}
