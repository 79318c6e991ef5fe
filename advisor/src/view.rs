//! A snapshot laid out for a terminal of any size. Every line is printable ASCII, and no wider than the terminal.

use std::cmp::Reverse;

use weir_limits::Limit;
use weir_text::escape_to_ascii;

use crate::operator::{LimitGauge, StatusSnapshot};
use crate::text::{clipped, counted};

/// The width from which a gauge has room for its whole id.
const GAUGE_COLUMNS: usize = 66;

/// One line of the view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// What it says.
    pub text: String,
    /// How it stands out.
    pub tone: Tone,
}

/// How a line stands out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    /// Not at all.
    Plain,
    /// The top of a section.
    Heading,
    /// Something waits for the operator.
    Urgent,
}

struct Section {
    heading: String,
    rows: Vec<Line>,
}

fn line(text: impl Into<String>) -> Line {
    Line { text: text.into(), tone: Tone::Plain }
}

/// At most `height` lines. The question whose id is `selected` is shown in full, before anything else gets room.
pub fn view(snapshot: &StatusSnapshot, (width, height): (usize, usize), selected: Option<&str>) -> Vec<Line> {
    let StatusSnapshot { id, command, mode, seconds, proposals, .. } = snapshot;
    let title = [&format!("weir {id}"), &format!("up {}", age(*seconds)), mode, command];
    let title: Vec<_> = title.into_iter().filter(|part| !part.is_empty()).map(String::as_str).collect();
    let mut lines = vec![Line { text: title.join("  "), tone: Tone::Heading }];
    if *proposals > 0 {
        let text = format!("{} waiting: weir proposals ls", counted(*proposals, "proposal"));
        lines.push(Line { text, tone: Tone::Urgent });
    }
    let mut sections = vec![destinations(snapshot, width), denials(snapshot, width), gauges(snapshot, width)];
    let asks = !snapshot.questions.is_empty();
    if asks {
        sections.insert(0, questions(snapshot, width, selected));
    }

    // Rows are dealt out in turn, so that a long section leaves room for the others.
    let gap = usize::from(height >= 20);
    let mut left = height.saturating_sub(lines.len() + sections.len() * (1 + gap));
    let mut shares = vec![0; sections.len()];
    if asks && selected.is_some() {
        shares[0] = sections[0].rows.len().min(height.saturating_sub(lines.len() + 1 + gap));
        left = left.saturating_sub(shares[0]);
    }
    for round in 0..sections.iter().map(|section| section.rows.len()).max().unwrap_or(0) {
        for (share, section) in shares.iter_mut().zip(&sections) {
            if left > 0 && *share == round && round < section.rows.len() {
                (*share, left) = (*share + 1, left - 1);
            }
        }
    }
    for (Section { heading, mut rows }, share) in sections.into_iter().zip(shares) {
        lines.extend(std::iter::repeat_n(line(""), gap));
        lines.push(Line { text: heading, tone: Tone::Heading });
        if rows.len() > share && share > 1 {
            rows[share - 1] = line(format!("({} more lines)", rows.len() - share + 1));
        }
        lines.extend(rows.into_iter().take(share));
    }
    lines.truncate(height);
    lines.into_iter().map(|Line { text, tone }| Line { text: clipped(text.trim_end(), width), tone }).collect()
}

fn questions(snapshot: &StatusSnapshot, width: usize, selected: Option<&str>) -> Section {
    let (mut chosen, mut others) = (Vec::new(), Vec::new());
    for question in &snapshot.questions {
        let summary = format!("{} {:>4} {}", question.id, age(question.seconds_left), question.asked);
        if selected == Some(&question.id) {
            let first =
                wrapped(&format!("> {summary}"), width).into_iter().map(|text| Line { text, tone: Tone::Urgent });
            let details = question.details().into_iter().flat_map(|detail| wrapped(&format!("  {detail}"), width));
            chosen = first.chain(details.map(line)).collect();
        } else {
            others.push(Line { text: format!("  {summary}"), tone: Tone::Urgent });
        }
    }
    chosen.append(&mut others);
    Section { heading: format!("QUESTIONS ({})", snapshot.questions.len()), rows: chosen }
}

fn destinations(snapshot: &StatusSnapshot, width: usize) -> Section {
    let (titles, each) = match width {
        ..60 => (&["OK", "DENY"][..], 6),
        _ => (&["ALLOWED", "DENIED", "FAILED", "CONNS"][..], 8),
    };
    let longest = snapshot.destinations.iter().map(|(to, _)| to.len()).max().unwrap_or(0).max(28);
    let room = width.saturating_sub(titles.len() * each).min(longest);
    let row = |name: &str, cells: Vec<String>| {
        let cells: String = cells.iter().take(titles.len()).map(|cell| format!("{cell:>each$}")).collect();
        format!("{:room$}{cells}", tail(name, room))
    };
    let rows = snapshot.destinations.iter().map(|(to, counts)| {
        line(row(to, [counts.allowed, counts.denied, counts.failed, counts.connections].map(short).into()))
    });
    Section { heading: row("DESTINATIONS", titles.iter().map(ToString::to_string).collect()), rows: rows.collect() }
}

fn denials(snapshot: &StatusSnapshot, width: usize) -> Section {
    let runs = snapshot.denials.chunk_by(|a, b| (&a.what, &a.program, &a.why) == (&b.what, &b.program, &b.why));
    let rows = runs.map(|run| {
        let (denied, times) = (&run[0], if run.len() > 1 { format!(" x{}", run.len()) } else { String::new() });
        let what = clipped(&denied.what, if width < 80 { width.saturating_sub(5 + times.len()) } else { width / 2 });
        let program = clipped(denied.program.rsplit('/').next().unwrap_or_default(), 24);
        let rest = if width < 80 { String::new() } else { format!("  {program}: {}", denied.why) };
        line(format!("{:>4} {what}{times}{}", age(denied.seconds), rest.replacen("  : ", "  ", 1)))
    });
    Section { heading: "DENIALS".into(), rows: rows.collect() }
}

fn gauges(snapshot: &StatusSnapshot, width: usize) -> Section {
    let mut gauges: Vec<_> = snapshot.gauges.iter().collect();
    gauges
        .sort_by_key(|gauge| Reverse((gauge.hits > 0, part(gauge.in_use, gauge, 1000), part(gauge.peak, gauge, 1000))));
    let columns = (width / (GAUGE_COLUMNS + 2)).clamp(1, 3);
    let each = (width / columns).min(GAUGE_COLUMNS + 14);
    let cell = |gauge: &&LimitGauge| format!("{:each$}", clipped(&draw(gauge, each - (columns - 1).min(1) * 2), each));
    let rows = gauges.chunks(columns).map(|row| line(row.iter().map(cell).collect::<String>()));
    Section { heading: "BUDGETS (# in use, - peak, ! refusals)".into(), rows: rows.collect() }
}

fn draw(gauge: &LimitGauge, width: usize) -> String {
    let figure = |value: u64| match Limit::find(&gauge.id) {
        Some(limit) if limit.row().kind.unit() == weir_limits::Unit::Bytes => bytes(value),
        Some(limit) if value > 0 => limit.quantity(value).to_string(),
        _ => value.to_string(),
    };
    let mut numbers = format!("{}/{}", figure(gauge.in_use), figure(gauge.figure));
    for (sign, count) in [(" +", gauge.waiting), (" !", gauge.hits)] {
        numbers.extend((count > 0).then(|| format!("{sign}{}", short(count))));
    }
    let cells = if width < GAUGE_COLUMNS { 5 } else { 12 };
    let name = width.saturating_sub(cells + 4 + 12).min(32);
    let used = part(gauge.in_use, gauge, cells);
    let bar = format!("{}{}", "#".repeat(used), "-".repeat(part(gauge.peak, gauge, cells).saturating_sub(used)));
    format!("{:name$} [{bar:cells$}] {numbers}", clipped(&gauge.id, name))
}

/// How many of `cells` this amount fills. Anything fills one.
fn part(amount: u64, gauge: &LimitGauge, cells: usize) -> usize {
    let filled = amount.saturating_mul(cells as u64).div_ceil(gauge.figure.max(1));
    usize::try_from(filled).unwrap_or(cells).min(cells)
}

/// A host is known by its end.
fn tail(text: &str, width: usize) -> String {
    let text = escape_to_ascii(text);
    if text.len() <= width { text } else { format!("...{}", &text[text.len() - width.saturating_sub(3)..]) }
}

/// In lines of `width`, each after the first indented, so that none can pass for a line of weir's own.
pub fn wrapped(text: &str, width: usize) -> Vec<String> {
    let (mut rest, mut lines) = (escape_to_ascii(text), Vec::new());
    let width = width.max(12);
    while rest.len() > width {
        let cut = rest[..=width].rfind(' ').filter(|space| *space > width / 2).unwrap_or(width);
        let next = format!("    {}", rest[cut..].trim_start());
        rest.truncate(cut);
        lines.push(std::mem::replace(&mut rest, next));
    }
    lines.push(rest);
    lines
}

fn age(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

fn short(count: u64) -> String {
    match count {
        ..100_000 => count.to_string(),
        100_000..10_000_000 => format!("{}k", count / 1000),
        _ => format!("{}M", count / 1_000_000),
    }
}

fn bytes(count: u64) -> String {
    match count {
        ..1024 => count.to_string(),
        1024..1_048_576 => format!("{}KiB", count >> 10),
        _ => format!("{}MiB", count >> 20),
    }
}
