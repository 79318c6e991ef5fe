//! What was denied during a run, for the person who started it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

use weir_limits::Limits;
use weir_limits::lock;
use weir_limits::process::DENIALS;
use weir_text::Escaped;

/// A path may be kilobytes long, and its start is enough to know it by.
const LINE_CHARACTERS: usize = 400;

/// One kind of denial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SummaryEntry {
    /// What became of whose request for what.
    pub attempt: String,
    /// Why it was refused.
    pub reason: String,
    /// The flag, rule or setting that would allow it.
    pub hint: Option<String>,
}

/// The distinct denials so far, and how often each came. Its `Display` is safe to print on a terminal.
pub struct DenialSummary {
    limits: Limits,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    denials: Vec<(SummaryEntry, u64)>,
    unlisted: u64,
    /// What the agent is known to try and can do without, as `HOST` or `HOST/START-OF-PATH`, and how often it did.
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
    /// An empty summary.
    pub fn new(limits: &Limits) -> Self {
        Self { limits: limits.clone(), state: Mutex::default() }
    }

    /// Has the denials of these places folded into one line. Each is a host, with or without the start of a path.
    pub fn add_expected(&self, places: impl Iterator<Item = String>) {
        lock(&self.state).expected.extend(places.map(|place| (place, 0)));
    }

    /// Counts a denial if it is expected, and says whether it was. `path` is empty for a whole connection.
    pub fn count_if_expected(&self, host: &str, path: &str) -> bool {
        let mut state = lock(&self.state);
        let covers = |place: &str| {
            place
                .strip_prefix(host)
                .is_some_and(|start| start.is_empty() || (!path.is_empty() && path.starts_with(start)))
        };
        state.expected.iter_mut().find(|(place, _)| covers(place)).map(|(_, count)| *count += 1).is_some()
    }

    /// Takes back one count of a denial, which has turned out to be an expected one.
    pub fn retract(&self, denial: &SummaryEntry) {
        let (denial, mut state) = (denial.printable(), lock(&self.state));
        state.denials.retain_mut(|(known, count)| {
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

/// Empty when nothing was denied.
impl fmt::Display for DenialSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = lock(&self.state);
        let folded: Vec<_> = state.expected.iter().filter(|(_, count)| **count > 0).map(|(host, _)| &**host).collect();
        if !folded.is_empty() {
            writeln!(f, "weir: denied as expected, since the agent works without them: {}", folded.join(", "))?;
        }
        for (SummaryEntry { attempt, reason, hint: remedy }, count) in &state.denials {
            let times = if *count > 1 { format!(" ({count} times)") } else { String::new() };
            writeln!(f, "weir: {attempt}{times}\n      {reason}")?;
            if let Some(remedy) = remedy {
                writeln!(f, "      to allow it: {remedy}")?;
            }
        }
        if state.unlisted > 0 {
            writeln!(f, "weir: {} more denials are not listed ({}); see --audit-log", state.unlisted, DENIALS.id())?;
        }
        Ok(())
    }
}

fn printable(text: &str) -> String {
    match text.char_indices().nth(LINE_CHARACTERS) {
        Some((end, _)) => format!("{}...", Escaped(&text[..end])),
        None => Escaped(text).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn denial(attempt: &str) -> SummaryEntry {
        SummaryEntry { attempt: format!("denied {attempt}"), reason: "no".into(), hint: Some("--allow a".into()) }
    }

    #[test]
    fn repeats_are_counted_and_control_characters_are_escaped() {
        let summary = DenialSummary::new(&Limits::default());
        assert_eq!(summary.to_string(), "");
        (0..2).for_each(|_| summary.add(&denial("/tmp/\u{1b}]0;x\u{7}\u{202e}")));
        assert_eq!(
            summary.to_string(),
            "weir: denied /tmp/\\u{1b}]0;x\\u{7}\\u{202e} (2 times)\n      no\n      to allow it: --allow a\n"
        );
    }

    #[test]
    fn the_summary_is_bounded_and_counts_the_rest() {
        let summary = DenialSummary::new(&Limits::default());
        (0..64).for_each(|n| summary.add(&denial(&n.to_string())));
        assert!(!summary.to_string().contains("not listed"));
        summary.add(&denial("64"));
        assert_eq!(summary.to_string().matches("weir: denied").count(), 64);
        assert!(summary.to_string().contains("1 more denials are not listed (audit.summary_entries)"));
    }
}
