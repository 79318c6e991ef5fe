//! A list, as columns for people or as JSON. Its text came over the network, so a terminal gets no control characters.

use std::io;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::output::{format_age, print, print_json};

/// Prints `rows`, which are objects. Without `json` it shows `columns`, where a time is shown as an age.
pub(super) fn print_table(rows: Vec<Value>, columns: &[&str], json: bool) {
    if json {
        return print_json(&rows.into());
    }
    let heading = columns.iter().map(|column| column.replace('_', " ").to_uppercase()).collect();
    let cells = rows.iter().map(|row| columns.iter().map(|column| format_cell(column, &row[column])).collect());
    let lines: Vec<Vec<String>> = [heading].into_iter().chain(cells).collect();
    let widest = |at: usize| lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..columns.len()).map(widest).collect();
    let pad = |line: &Vec<String>| -> String {
        let padded: String = line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", padded.trim_end())
    };
    print(io::stdout(), &lines.iter().map(pad).collect::<String>());
}

/// A time as JSON gives it: seconds since 1970.
pub(super) fn unix_seconds(millis: u64) -> u64 {
    millis / 1000
}

fn format_cell(column: &str, value: &Value) -> String {
    match (column, value) {
        ("created" | "seen" | "time", Value::Number(seconds)) => {
            let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.as_u64().unwrap_or(0)));
            time.map(|time| format!("{} ago", format_age(time))).unwrap_or_default()
        }
        (_, Value::String(text)) if !text.is_empty() => {
            text.lines().next().unwrap_or_default().replace(char::is_control, "\u{fffd}")
        }
        (_, Value::Null | Value::String(_)) => "-".into(),
        (_, other) => other.to_string(),
    }
}
