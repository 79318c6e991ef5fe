//! Generates the manual's page `docs/limits.md` from the table.

use crate::settings::Settings;
use crate::table::{Limit, MIB, SetBy};

const INTRODUCTION: &str = include_str!("manual_page.md");

/// Returns the Markdown of the manual's page on limits.
pub fn manual_page() -> String {
    let defaults = Settings::default();
    let mut lines = vec![
        INTRODUCTION.to_owned(),
        "| Term | MiB by default |\n|---|--:|".to_owned(),
    ];
    lines.extend(
        defaults
            .memory()
            .iter()
            .map(|term| format!("| `{}` | {} |", term.name, term.bytes.div_ceil(MIB))),
    );
    lines.push(format!(
        "| Sum | {} |",
        defaults.worst_case_memory_bytes().div_ceil(MIB)
    ));

    let mut limits: Vec<Limit> = Limit::all().collect();
    limits.sort_by_key(|limit| area(*limit));
    for rows in limits.chunk_by(|a, b| area(*a) == area(*b)) {
        lines.push(format!("\n## {}\n", area(rows[0])));
        lines.push("| Id | Default | What can grow or wait | Owner | Scope | Who may set it | Past it | Test |".into());
        lines.push("|---|--:|---|---|---|---|---|---|".into());
        lines.extend(rows.iter().copied().map(table_row));
    }
    lines.join("\n") + "\n"
}

/// Returns the first part of the limit's id, which names its section of the page.
fn area(limit: Limit) -> &'static str {
    limit.id().split('.').next().unwrap_or_default()
}

fn table_row(limit: Limit) -> String {
    let row = limit.row();
    let range = format!(
        "{} to {}",
        limit.quantity(row.floor),
        limit.quantity(row.ceiling)
    );
    let set_by = match row.set_by {
        SetBy::Platform => "fixed".to_owned(),
        SetBy::Operator => format!("operator, {range}"),
        SetBy::Policy => format!("operator or policy, {range}"),
    };
    let default = limit.quantity(row.default);
    let scope = row.scope.name();
    let cells = format!(
        "{} | `{}` | {scope} | {set_by} | {}",
        row.resource, row.owner, row.on_exceeded
    );
    format!("| `{}` | {default} | {cells} | `{}` |", row.id, row.test)
}
