//! This module collects the denials of a run, which `weir run` prints at exit with a hint on how to
//! allow each.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

use weir_limits::Limits;
use weir_limits::lock;
use weir_limits::process::DENIALS;
use weir_text::Escaped;

/// Each text is cut to this length. A path may be kilobytes long, and its start is enough to
/// recognize it.
const MAX_TEXT_CHARS: usize = 400;

/// Describes one distinct denial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SummaryEntry {
    /// Says which program tried to reach what, and what happened.
    pub attempt: String,
    /// Says why the attempt was denied.
    pub reason: String,
    /// Gives the flag, rule or setting that would allow the attempt.
    pub hint: Option<String>,
}

/// Counts the distinct denials of a run. Its `Display` is safe to print on a terminal.
pub struct DenialSummary {
    limits: Limits,
    state: Mutex<SummaryState>,
}

#[derive(Default)]
struct SummaryState {
    denials: Vec<(SummaryEntry, u64)>,
    /// Counts the denials that came after `audit.summary_entries` was reached.
    unlisted: u64,
    /// Counts the denials that the sandboxed AI agent is known to cause and to work without, such
    /// as its telemetry. The key is `HOST` or `HOST/PATH-PREFIX`.
    expected: BTreeMap<String, u64>,
}

impl SummaryEntry {
    fn printable(&self) -> Self {
        Self {
            attempt: printable(&self.attempt),
            reason: printable(&self.reason),
            hint: self.hint.as_deref().map(printable),
        }
    }
}

impl DenialSummary {
    /// Creates an empty summary.
    pub fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            state: Mutex::default(),
        }
    }

    /// Registers destinations whose denials are expected, and are listed together on one line. Each
    /// is a host, optionally followed by a path prefix.
    pub fn add_expected(&self, destinations: impl Iterator<Item = String>) {
        lock(&self.state)
            .expected
            .extend(destinations.map(|destination| (destination, 0)));
    }

    /// Counts a denial if it is expected, and returns whether it was. `path` is empty for a whole
    /// connection.
    pub fn count_if_expected(&self, host: &str, path: &str) -> bool {
        let mut state = lock(&self.state);
        let matches = |destination: &str| match destination.strip_prefix(host) {
            Some(prefix) => prefix.is_empty() || path.starts_with(prefix),
            None => false,
        };
        let Some((_, count)) = state
            .expected
            .iter_mut()
            .find(|(destination, _)| matches(destination))
        else {
            return false;
        };
        *count += 1;
        true
    }

    /// Removes one occurrence of a denial that has turned out to be expected.
    pub fn retract(&self, denial: &SummaryEntry) {
        let denial = denial.printable();
        lock(&self.state).denials.retain_mut(|(known, count)| {
            *count -= u64::from(*known == denial);
            *count > 0
        });
    }

    /// Counts one denial.
    pub fn add(&self, denial: &SummaryEntry) {
        let denial = denial.printable();
        let mut state = lock(&self.state);
        if let Some((_, count)) = state.denials.iter_mut().find(|(known, _)| *known == denial) {
            *count += 1;
        } else if self.limits.check(DENIALS, state.denials.len() + 1).is_ok() {
            state.denials.push((denial, 1));
            self.limits.level(DENIALS, state.denials.len());
        } else {
            state.unlisted += 1;
        }
    }
}

/// Writes nothing if nothing was denied.
impl fmt::Display for DenialSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = lock(&self.state);
        let expected: Vec<_> = state
            .expected
            .iter()
            .filter(|(_, count)| **count > 0)
            .map(|(host, _)| &**host)
            .collect();
        if !expected.is_empty() {
            writeln!(
                f,
                "weir: denied as expected, since the agent works without them: {}",
                expected.join(", ")
            )?;
        }
        for (
            SummaryEntry {
                attempt,
                reason,
                hint,
            },
            count,
        ) in &state.denials
        {
            let times = if *count > 1 {
                format!(" ({count} times)")
            } else {
                String::new()
            };
            writeln!(f, "weir: {attempt}{times}\n      {reason}")?;
            if let Some(hint) = hint {
                writeln!(f, "      to allow it: {hint}")?;
            }
        }
        if state.unlisted > 0 {
            writeln!(
                f,
                "weir: {} more denials are not listed ({}); see --audit-log",
                state.unlisted,
                DENIALS.id()
            )?;
        }
        Ok(())
    }
}

/// Escapes control characters, and cuts the text to [`MAX_TEXT_CHARS`].
fn printable(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_CHARS) {
        Some((end, _)) => format!("{}...", Escaped(&text[..end])),
        None => Escaped(text).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn denial(attempt: &str) -> SummaryEntry {
        SummaryEntry {
            attempt: format!("denied {attempt}"),
            reason: "no".into(),
            hint: Some("--allow a".into()),
        }
    }

    #[test]
    fn repeats_are_counted_and_control_characters_are_escaped() {
        let summary = DenialSummary::new(&Limits::default());
        assert_eq!(summary.to_string(), "");
        (0..2).for_each(|_| summary.add(&denial("/tmp/\u{1b}]0;x\u{7}\u{202e}")));
        assert_eq!(
            summary.to_string(),
            "weir: denied /tmp/\\u{1b}]0;x\\u{7}\\u{202e} (2 times)\n      \
             no\n      to allow it: --allow a\n"
        );
    }

    #[test]
    fn the_summary_is_bounded_and_counts_the_rest() {
        // By default, the summary lists 64 distinct denials.
        let summary = DenialSummary::new(&Limits::default());
        (0..64).for_each(|n| summary.add(&denial(&n.to_string())));
        assert!(!summary.to_string().contains("not listed"));
        summary.add(&denial("64"));
        assert_eq!(summary.to_string().matches("weir: denied").count(), 64);
        assert!(
            summary
                .to_string()
                .contains("1 more denials are not listed (audit.summary_entries)")
        );
    }
}
