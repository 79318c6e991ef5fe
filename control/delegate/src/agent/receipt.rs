//! This module builds the *receipt* that a model gets in place of a result that was saved to a
//! file.
//!
//! A receipt gives the file's path and the shape of its content, which is what the model needs in
//! order to write code against it.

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

/// Every serialised receipt starts with this, followed by its path.
const JSON_PREFIX: &str = r#"{"status":"too_large_to_return","saved_to":""#;
/// A real receipt's path is shorter than this.
const MAX_PATH_BYTES: usize = 128;
/// A column's types are listed in this order.
const TYPE_ORDER: [&str; 8] = [
    "str", "int", "float", "bool", "list", "dict", "null", "missing",
];

/// The description of a saved result. It is sent to the model as JSON, with the fields in the order
/// in which a reader needs them.
#[derive(Serialize)]
pub(crate) struct Receipt {
    status: &'static str,
    /// The file's path in the sandbox.
    pub(super) saved_to: String,
    bytes: usize,
    /// The reason why the file holds less than the tool returned, if it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) incomplete: Option<String>,
    /// An object with `rows` and either `columns` or `sample` for JSON rows, or with `lines` and
    /// `head` for other text.
    #[serde(flatten)]
    shape: Value,
    next_step: String,
}

/// A row that is a JSON object, with its values unparsed.
type ObjectRow<'a> = BTreeMap<String, &'a RawValue>;

impl Receipt {
    /// Describes `text`, which has been saved at `path`.
    pub(crate) fn new(path: &str, text: &str, limits: &Limits) -> Self {
        let rows_needed = limits
            .size(RECEIPT_PROFILE_ROWS)
            .max(limits.size(RECEIPT_SAMPLE));
        let rows = JsonRows::find(text, rows_needed);
        let shape = match &rows {
            Some(rows) => table_shape(rows, limits),
            None => text_shape(text, limits),
        };
        let loading_code = match rows.map(|rows| rows.key) {
            Some(Some(key)) => format!("import json; rows = json.load(open('{path}'))['{key}']"),
            Some(None) => format!("import json; rows = json.load(open('{path}'))"),
            None => format!("text = open('{path}').read()"),
        };
        Self {
            status: "too_large_to_return",
            saved_to: path.into(),
            bytes: text.len(),
            incomplete: None,
            shape,
            next_step: format!(
                "Do not fetch this again. Work on it with run_python: {loading_code}"
            ),
        }
    }

    /// Returns a short description of the file's content, for the ledger.
    pub(super) fn summary(&self) -> String {
        let Some(row_count) = self.shape.get("rows") else {
            return format!("{} bytes of text", self.bytes);
        };
        let mut summary = format!("{row_count} JSON rows");
        if let Some(key) = self.shape["rows_at"].as_str() {
            summary += &format!(" under \"{key}\"");
        }
        if let Some(columns) = self.shape["columns"].as_object() {
            let names: Vec<_> = columns.keys().map(String::as_str).collect();
            summary += &format!(" with {}", names.join(", "));
        }
        summary
    }
}

/// Returns the path in `text` if `text` is a serialised receipt.
pub(super) fn saved_path(text: &str) -> Option<&str> {
    let (path, _) = text.strip_prefix(JSON_PREFIX)?.split_once('"')?;
    if path.len() < MAX_PATH_BYTES {
        Some(path)
    } else {
        None
    }
}

fn text_shape(text: &str, limits: &Limits) -> Value {
    json!({"lines": text.lines().count(), "head": prefix(text, limits.size(PREVIEW_BYTES))})
}

/// Describes rows by their columns if the first rows are all objects, and otherwise by a sample.
fn table_shape(rows: &JsonRows<'_>, limits: &Limits) -> Value {
    let mut shape = json!({"rows": rows.count, "rows_at": rows.key});
    let example_chars = limits.size(RECEIPT_EXAMPLE_CHARS);

    let profiled = rows.kept.iter().take(limits.size(RECEIPT_PROFILE_ROWS));
    let objects: Result<Vec<ObjectRow<'_>>, _> = profiled
        .map(|row| serde_json::from_str(row.get()))
        .collect();
    let Ok(objects) = objects else {
        let sample = rows.kept.iter().take(limits.size(RECEIPT_SAMPLE));
        shape["sample"] = sample
            .map(|row| sample_value(row.get(), example_chars))
            .collect();
        return shape;
    };

    let names: BTreeSet<_> = objects.iter().flat_map(ObjectRow::keys).collect();
    let max_columns = limits.size(RECEIPT_COLUMNS);
    let shown = names.iter().take(max_columns);
    shape["columns"] = shown
        .map(|name| {
            (
                ellipsize(name, example_chars),
                describe_column(&objects, name, example_chars),
            )
        })
        .collect();
    if names.len() > max_columns {
        shape["more_columns"] = (names.len() - max_columns).into();
    }
    shape
}

/// Returns a short row as itself, and a long row as a string that holds its start.
fn sample_value(json: &str, max_chars: usize) -> Value {
    let shortened = ellipsize(json, max_chars);
    if shortened == json
        && let Ok(value) = serde_json::from_str(json)
    {
        return value;
    }
    Value::String(shortened)
}

/// Lists every type that a column has in `rows`, followed by its first value that is not null. An
/// example is `float|null = 0.5`.
fn describe_column(rows: &[ObjectRow<'_>], name: &str, example_chars: usize) -> String {
    let values: Vec<_> = rows
        .iter()
        .map(|row| row.get(name).map(|value| value.get()))
        .collect();
    let has_type = |type_name: &&str| values.iter().any(|&value| python_type(value) == *type_name);
    let types = TYPE_ORDER
        .into_iter()
        .filter(has_type)
        .collect::<Vec<_>>()
        .join("|");
    match values.into_iter().flatten().find(|value| *value != "null") {
        Some(example) => format!("{types} = {}", ellipsize(example, example_chars)),
        None => types,
    }
}

/// Names a JSON value's type as Python would, because the model will read the file with Python.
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
