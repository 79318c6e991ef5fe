//! What a model gets in place of a large result: its shape, which is what code against the file needs.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use weir_limits::Limits;
use weir_limits::delegate::{
    PREVIEW_BYTES, RECEIPT_COLUMNS, RECEIPT_EXAMPLE_CHARS, RECEIPT_PROFILE_ROWS, RECEIPT_SAMPLE,
};

use crate::json_rows::JsonRows;
use crate::text::{ellipsize, prefix};

/// In the order in which a reader needs it.
#[derive(Serialize)]
pub(crate) struct Receipt {
    status: &'static str,
    pub(crate) saved_to: String,
    bytes: usize,
    /// Why the file holds less than the tool returned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) incomplete: Option<String>,
    #[serde(flatten)]
    shape: Value,
    next_step: String,
}

type Row<'a> = BTreeMap<String, &'a RawValue>;

impl Receipt {
    /// Describes `text`, the content of the file at `path`.
    pub(crate) fn new(path: &str, text: &str, limits: &Limits) -> Self {
        let keep = limits.size(RECEIPT_PROFILE_ROWS).max(limits.size(RECEIPT_SAMPLE));
        let (shape, code) = match JsonRows::find(text, keep) {
            Some(rows) => {
                let key = rows.key.map(|key| format!("['{key}']")).unwrap_or_default();
                (table_shape(&rows, limits), format!("import json; rows = json.load(open('{path}')){key}"))
            }
            None => (text_shape(text, limits), format!("text = open('{path}').read()")),
        };
        let next_step = format!("Do not fetch this again. Work on it with run_python: {code}");
        Self {
            status: "too_large_to_return",
            saved_to: path.into(),
            bytes: text.len(),
            incomplete: None,
            shape,
            next_step,
        }
    }

    /// What the file holds, for the ledger.
    pub(crate) fn summary(&self) -> String {
        let Some(rows) = self.shape.get("rows") else { return format!("{} bytes of text", self.bytes) };
        let at = self.shape["rows_at"].as_str().map(|key| format!(" under \"{key}\"")).unwrap_or_default();
        let names = self.shape["columns"].as_object().map(|columns| columns.keys().cloned().collect::<Vec<_>>());
        format!("{rows} JSON rows{at}{}", names.map(|names| format!(" with {}", names.join(", "))).unwrap_or_default())
    }
}

fn text_shape(text: &str, limits: &Limits) -> Value {
    json!({"lines": text.lines().count(), "head": prefix(text, limits.size(PREVIEW_BYTES))})
}

fn table_shape(rows: &JsonRows<'_>, limits: &Limits) -> Value {
    let mut shape = json!({"rows": rows.count, "rows_at": rows.key});
    let chars = limits.size(RECEIPT_EXAMPLE_CHARS);
    let profiled = rows.kept.iter().take(limits.size(RECEIPT_PROFILE_ROWS));
    let Ok(objects) = profiled.map(|row| serde_json::from_str(row.get())).collect::<Result<Vec<Row<'_>>, _>>() else {
        let sample = |row: &&RawValue| match ellipsize(row.get(), chars) {
            whole if whole == row.get() => serde_json::from_str(&whole).unwrap_or(Value::String(whole)),
            start => Value::String(start),
        };
        shape["sample"] = rows.kept.iter().take(limits.size(RECEIPT_SAMPLE)).map(sample).collect();
        return shape;
    };
    let (names, max_columns) =
        (objects.iter().flat_map(Row::keys).collect::<BTreeSet<_>>(), limits.size(RECEIPT_COLUMNS));
    shape["columns"] = names
        .iter()
        .take(max_columns)
        .map(|name| (ellipsize(name, chars), describe_column(&objects, name, chars)))
        .collect();
    if names.len() > max_columns {
        shape["more_columns"] = (names.len() - max_columns).into();
    }
    shape
}

/// Every type that the column has in `rows`, in Python's words, and one value as it was written.
fn describe_column(rows: &[Row<'_>], name: &str, chars: usize) -> String {
    let values = || rows.iter().map(|row| row.get(name).map(|value| value.get()));
    let order = ["str", "int", "float", "bool", "list", "dict", "null", "missing"];
    let types: Vec<_> = order.into_iter().filter(|name| values().any(|value| python_type(value) == *name)).collect();
    let example = values().flatten().find(|value| *value != "null");
    types.join("|") + &example.map(|value| format!(" = {}", ellipsize(value, chars))).unwrap_or_default()
}

fn python_type(json: Option<&str>) -> &'static str {
    let Some(json) = json else { return "missing" };
    match json.as_bytes().first() {
        Some(b'"') => "str",
        Some(b'[') => "list",
        Some(b'{') => "dict",
        Some(b't' | b'f') => "bool",
        Some(b'n') => "null",
        _ if json.contains(['.', 'e', 'E']) => "float",
        _ => "int",
    }
}
