//! This module lays out a supervisor's status as lines of text for `weir top`, for a terminal of
//! any size.
//!
//! The sections are the requests that wait for the user's decision (*questions*), the traffic to
//! each destination, the recent denials, and a gauge of each limit's use.
//!
//! Much of the text comes from the sandbox, so every line is escaped to printable ASCII and cut to
//! the terminal's width.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use weir_advisor::{LimitGauge, RecentDenial, StatusSnapshot, clipped, counted};
use weir_limits::{Limit, Unit};
use weir_text::escape_to_ascii;

use crate::terminal::{TerminalSize, wrap_text};

/// The height from which sections are separated by a blank line.
const MIN_HEIGHT_FOR_BLANK_LINES: usize = 20;
/// The width from which the table of destinations has all four counters.
const MIN_WIDTH_FOR_ALL_COUNTERS: usize = 60;
/// The width from which a denial also shows its program and its reason.
const MIN_WIDTH_FOR_DENIAL_DETAILS: usize = 80;
/// The usual minimum width of the column of destinations, which keeps the counters from shifting as
/// hosts appear.
const MIN_DESTINATION_WIDTH: usize = 28;
const MAX_PROGRAM_WIDTH: usize = 24;

/// The width from which a gauge has a long bar and space for its limit's whole id.
const FULL_GAUGE_WIDTH: usize = 66;
const MAX_GAUGE_WIDTH: usize = 80;
const MAX_GAUGE_ID_WIDTH: usize = 32;
/// The width that a gauge reserves for the brackets and spaces around its bar, and for its numbers.
const GAUGE_RESERVED_WIDTH: usize = 16;
const MAX_GAUGES_PER_ROW: usize = 3;
const GAUGE_SPACING: usize = 2;

/// One line of the view.
#[derive(Clone)]
pub(super) struct Line {
    pub(super) text: String,
    pub(super) style: LineStyle,
}

/// The emphasis with which a line is drawn.
#[derive(Clone, Copy)]
pub(super) enum LineStyle {
    Plain,
    Heading,
    /// The line is about something that waits for the operator.
    Urgent,
}

impl Line {
    pub(super) fn plain(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            style: LineStyle::Plain,
        }
    }

    pub(super) fn heading(text: String) -> Self {
        Self {
            text,
            style: LineStyle::Heading,
        }
    }

    fn urgent(text: String) -> Self {
        Self {
            text,
            style: LineStyle::Urgent,
        }
    }
}

/// A heading and the rows under it, not all of which may fit.
struct Section {
    heading: String,
    rows: Vec<Line>,
}

/// Returns lines that fit in `size`. The question whose id is `selected` is shown in full, ahead of
/// everything else.
pub(super) fn render(
    snapshot: &StatusSnapshot,
    size: TerminalSize,
    selected: Option<&str>,
) -> Vec<Line> {
    let TerminalSize { width, height } = size;
    let mut lines = vec![Line::heading(title(snapshot))];
    if snapshot.proposals > 0 {
        lines.push(Line::urgent(format!(
            "{} waiting: weir proposals ls",
            counted(snapshot.proposals, "proposal")
        )));
    }

    let has_questions = !snapshot.questions.is_empty();
    let mut sections = Vec::new();
    if has_questions {
        sections.push(questions_section(snapshot, width, selected));
    }
    sections.push(destinations_section(snapshot, width));
    sections.push(denials_section(snapshot, width));
    sections.push(gauges_section(snapshot, width));

    let blank_lines = usize::from(height >= MIN_HEIGHT_FOR_BLANK_LINES);
    let heading_height = blank_lines + 1;
    let is_question_selected = has_questions && selected.is_some();
    let row_counts = allocate_rows(
        &sections,
        height.saturating_sub(lines.len()),
        heading_height,
        is_question_selected,
    );
    for (Section { heading, mut rows }, count) in sections.into_iter().zip(row_counts) {
        lines.extend(std::iter::repeat_n(Line::plain(""), blank_lines));
        lines.push(Line::heading(heading));
        // The last row that fits is replaced by a count of the hidden rows, which includes that row
        // itself.
        if rows.len() > count && count > 1 {
            rows[count - 1] = Line::plain(format!("({} more lines)", rows.len() - count + 1));
        }
        lines.extend(rows.into_iter().take(count));
    }

    lines.truncate(height);
    for line in &mut lines {
        line.text = clipped(line.text.trim_end(), width);
    }
    lines
}

/// Returns how many rows of each section fit in `height` lines, when each heading takes
/// `heading_height` lines.
///
/// Rows are allocated round-robin, so that a long section leaves space for the others. If
/// `first_has_priority`, the first section gets all the rows that it needs before that, even if the
/// other headings then do not fit.
fn allocate_rows(
    sections: &[Section],
    height: usize,
    heading_height: usize,
    first_has_priority: bool,
) -> Vec<usize> {
    let mut remaining = height.saturating_sub(sections.len() * heading_height);
    let mut counts = vec![0; sections.len()];
    if first_has_priority {
        counts[0] = sections[0]
            .rows
            .len()
            .min(height.saturating_sub(heading_height));
        remaining = remaining.saturating_sub(counts[0]);
    }

    let longest_section = sections
        .iter()
        .map(|section| section.rows.len())
        .max()
        .unwrap_or(0);
    for round in 0..longest_section {
        for (count, section) in counts.iter_mut().zip(sections) {
            if remaining > 0 && *count == round && round < section.rows.len() {
                *count += 1;
                remaining -= 1;
            }
        }
    }
    counts
}

fn title(snapshot: &StatusSnapshot) -> String {
    let mut title = format!(
        "weir {}  up {}",
        snapshot.id,
        format_seconds(snapshot.uptime_seconds)
    );
    for part in [&snapshot.mode, &snapshot.command] {
        if !part.is_empty() {
            title += &format!("  {part}");
        }
    }
    title
}

/// Returns the pending questions. The selected one comes first, with its details.
fn questions_section(snapshot: &StatusSnapshot, width: usize, selected: Option<&str>) -> Section {
    let mut rows = Vec::new();
    let mut unselected_rows = Vec::new();
    for question in &snapshot.questions {
        let summary = format!(
            "{} {:>4} {}",
            question.id,
            format_seconds(question.seconds_left),
            question.request
        );
        if selected != Some(&question.id) {
            unselected_rows.push(Line::urgent(format!("  {summary}")));
            continue;
        }
        rows.extend(
            wrap_text(&format!("> {summary}"), width)
                .into_iter()
                .map(Line::urgent),
        );
        for detail in question.details() {
            rows.extend(
                wrap_text(&format!("  {detail}"), width)
                    .into_iter()
                    .map(Line::plain),
            );
        }
    }
    rows.append(&mut unselected_rows);
    Section {
        heading: format!("QUESTIONS ({})", snapshot.questions.len()),
        rows,
    }
}

fn destinations_section(snapshot: &StatusSnapshot, width: usize) -> Section {
    let (titles, counter_width) = if width < MIN_WIDTH_FOR_ALL_COUNTERS {
        (&["OK", "DENY"][..], 6)
    } else {
        (&["ALLOWED", "DENIED", "FAILED", "CONNS"][..], 8)
    };
    let longest_name = snapshot
        .destinations
        .iter()
        .map(|(name, _)| name.len())
        .max()
        .unwrap_or(0);
    let name_width = width
        .saturating_sub(titles.len() * counter_width)
        .min(longest_name.max(MIN_DESTINATION_WIDTH));
    let format_row = |name: &str, cells: &[&str]| {
        let cells: String = cells
            .iter()
            .take(titles.len())
            .map(|cell| format!("{cell:>counter_width$}"))
            .collect();
        format!("{:name_width$}{cells}", clip_start(name, name_width))
    };

    let mut rows = Vec::new();
    for (name, counts) in &snapshot.destinations {
        let cells = [
            counts.allowed,
            counts.denied,
            counts.failed,
            counts.connections,
        ]
        .map(format_count);
        rows.push(Line::plain(format_row(
            name,
            &cells.each_ref().map(String::as_str),
        )));
    }
    Section {
        heading: format_row("DESTINATIONS", titles),
        rows,
    }
}

/// Returns the recent denials, with consecutive identical ones folded into one row.
fn denials_section(snapshot: &StatusSnapshot, width: usize) -> Section {
    let repeats = snapshot
        .denials
        .chunk_by(|a, b| a.attempt == b.attempt && a.program == b.program && a.reason == b.reason);
    let rows = repeats.map(|denials| Line::plain(format_denial(&denials[0], denials.len(), width)));
    Section {
        heading: "DENIALS".into(),
        rows: rows.collect(),
    }
}

fn format_denial(denial: &RecentDenial, count: usize, width: usize) -> String {
    const AGE_WIDTH: usize = 4;
    let age = format_seconds(denial.age_seconds);
    let times = if count > 1 {
        format!(" x{count}")
    } else {
        String::new()
    };
    if width < MIN_WIDTH_FOR_DENIAL_DETAILS {
        let request = clipped(
            &denial.attempt,
            width.saturating_sub(AGE_WIDTH + 1 + times.len()),
        );
        return format!("{age:>AGE_WIDTH$} {request}{times}");
    }

    let request = clipped(&denial.attempt, width / 2);
    let program = clipped(
        denial.program.rsplit('/').next().unwrap_or_default(),
        MAX_PROGRAM_WIDTH,
    );
    let separator = if program.is_empty() { "" } else { ": " };
    format!(
        "{age:>AGE_WIDTH$} {request}{times}  {program}{separator}{}",
        denial.reason
    )
}

/// Returns a gauge for each limit. Those that have been hit come first, and then the fullest.
fn gauges_section(snapshot: &StatusSnapshot, width: usize) -> Section {
    let mut gauges: Vec<_> = snapshot.gauges.iter().collect();
    let per_mille = |amount, gauge| scale(amount, gauge, 1000);
    gauges.sort_by_key(|gauge| {
        Reverse((
            gauge.hits > 0,
            per_mille(gauge.in_use, gauge),
            per_mille(gauge.peak, gauge),
        ))
    });

    let gauges_per_row = (width / (FULL_GAUGE_WIDTH + GAUGE_SPACING)).clamp(1, MAX_GAUGES_PER_ROW);
    let cell_width = (width / gauges_per_row).min(MAX_GAUGE_WIDTH);
    let gauge_width = if gauges_per_row > 1 {
        cell_width - GAUGE_SPACING
    } else {
        cell_width
    };
    let format_cell = |gauge: &&LimitGauge| {
        format!(
            "{:cell_width$}",
            clipped(&format_gauge(gauge, gauge_width), cell_width)
        )
    };
    let rows = gauges
        .chunks(gauges_per_row)
        .map(|row| Line::plain(row.iter().map(format_cell).collect::<String>()));
    Section {
        heading: "BUDGETS (# in use, - peak, ! refusals)".into(),
        rows: rows.collect(),
    }
}

/// Formats a gauge such as `egress.connections [###--   ] 12/64 +3 !1`, where `+` counts waiters
/// and `!` counts hits.
fn format_gauge(gauge: &LimitGauge, width: usize) -> String {
    let format_amount = |amount: u64| match Limit::find(&gauge.id) {
        Some(limit) if limit.row().kind.unit() == Unit::Bytes => format_bytes(amount),
        Some(limit) if amount > 0 => limit.quantity(amount).to_string(),
        _ => amount.to_string(),
    };
    let mut numbers = format!(
        "{}/{}",
        format_amount(gauge.in_use),
        format_amount(gauge.value)
    );
    if gauge.waiting > 0 {
        numbers += &format!(" +{}", format_count(gauge.waiting));
    }
    if gauge.hits > 0 {
        numbers += &format!(" !{}", format_count(gauge.hits));
    }

    let bar_width = if width < FULL_GAUGE_WIDTH { 5 } else { 12 };
    let in_use = scale(gauge.in_use, gauge, bar_width);
    let peak = scale(gauge.peak, gauge, bar_width);
    let bar = "#".repeat(in_use) + &"-".repeat(peak.saturating_sub(in_use));

    let id_width = width
        .saturating_sub(bar_width + GAUGE_RESERVED_WIDTH)
        .min(MAX_GAUGE_ID_WIDTH);
    format!(
        "{:id_width$} [{bar:bar_width$}] {numbers}",
        clipped(&gauge.id, id_width)
    )
}

/// Scales `amount` so that the limit's value becomes `full_scale`. It rounds up, so only zero gives
/// zero.
fn scale(amount: u64, gauge: &LimitGauge, full_scale: usize) -> usize {
    let scaled = amount
        .saturating_mul(full_scale as u64)
        .div_ceil(gauge.value.max(1));
    usize::try_from(scaled)
        .unwrap_or(full_scale)
        .min(full_scale)
}

/// Shortens a host name to `width` by dropping its start, since the end of a name is what
/// identifies it.
fn clip_start(text: &str, width: usize) -> String {
    const ELLIPSIS: &str = "...";
    let text = escape_to_ascii(text);
    if text.len() <= width {
        return text;
    }
    format!(
        "{ELLIPSIS}{}",
        &text[text.len() - width.saturating_sub(ELLIPSIS.len())..]
    )
}

/// Formats a duration in the largest unit of which it has at least two.
fn format_seconds(seconds: u64) -> String {
    const MINUTE: u64 = 60;
    const HOUR: u64 = 60 * MINUTE;
    const DAY: u64 = 24 * HOUR;
    for (unit, suffix) in [(DAY, 'd'), (HOUR, 'h'), (MINUTE, 'm')] {
        if seconds >= 2 * unit {
            return format!("{}{suffix}", seconds / unit);
        }
    }
    format!("{seconds}s")
}

/// Formats a count in about five columns.
fn format_count(count: u64) -> String {
    match count {
        ..100_000 => count.to_string(),
        100_000..10_000_000 => format!("{}k", count / 1000),
        _ => format!("{}M", count / 1_000_000),
    }
}

fn format_bytes(bytes: u64) -> String {
    const KIB: u64 = 1024;
    const MIB: u64 = 1024 * KIB;
    match bytes {
        ..KIB => bytes.to_string(),
        KIB..MIB => format!("{}KiB", bytes / KIB),
        _ => format!("{}MiB", bytes / MIB),
    }
}
