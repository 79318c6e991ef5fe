//! This module prints a list from the gateway, as aligned columns or as JSON.
//!
//! The text came over the network, so control characters are never passed to a terminal.

use std::io;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::output::{format_age, print, print_json};

/// Prints `rows`, which are JSON objects. With `as_json` it prints all their fields, and otherwise
/// only `columns`.
pub(super) fn print_table(rows: Vec<Value>, columns: &[&str], as_json: bool) {
    if as_json {
        print_json(&rows.into());
        return;
    }

    let header: Vec<_> = columns
        .iter()
        .map(|column| column.replace('_', " ").to_uppercase())
        .collect();
    let mut lines = vec![header];
    for row in &rows {
        lines.push(
            columns
                .iter()
                .map(|column| format_cell(column, &row[column]))
                .collect(),
        );
    }

    let column_width = |index: usize| {
        lines
            .iter()
            .map(|cells| cells[index].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..columns.len()).map(column_width).collect();
    let mut table = String::new();
    for cells in &lines {
        let line: String = cells
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        table += line.trim_end();
        table += "\n";
    }
    print(io::stdout(), &table);
}

/// Converts a gateway's timestamp, in milliseconds since 1970, to the seconds that the JSON output
/// uses.
pub(super) fn unix_seconds(millis: u64) -> u64 {
    millis / 1000
}

/// Formats one value for a table. A timestamp is shown as an age, and an empty value as `-`.
fn format_cell(column: &str, value: &Value) -> String {
    match (column, value) {
        ("created" | "seen" | "time", Value::Number(seconds)) => {
            let time = SystemTime::UNIX_EPOCH
                .checked_add(Duration::from_secs(seconds.as_u64().unwrap_or(0)));
            time.map(|time| format!("{} ago", format_age(time)))
                .unwrap_or_default()
        }
        (_, Value::String(text)) if !text.is_empty() => text
            .lines()
            .next()
            .unwrap_or_default()
            .replace(char::is_control, "\u{fffd}"),
        (_, Value::Null | Value::String(_)) => "-".into(),
        (_, other) => other.to_string(),
    }
}
