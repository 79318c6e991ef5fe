//! The JSON Schema of a policy, for editors. It knows keys and types; only loading checks how they go together.

use serde_json::{Map, Value, json};
use weir_limits::{Limit, SetBy, Unit};

use crate::syntax::keys::{self, Key, Type};

/// The schema of a policy file.
pub fn policy_schema() -> Value {
    let mut schema = object(keys::POLICY);
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = "weir policy".into();
    schema
}

/// The schema of a table of limits, with the rows that may be set by any of `setters`.
pub fn limits_schema(setters: &[SetBy]) -> Value {
    let property = |limit: Limit| {
        let row = limit.row();
        let [floor, default, ceiling] = [row.floor, row.default, row.ceiling].map(|value| limit.quantity(value));
        let about = format!("{}. From {floor} to {ceiling}, and {default} by default", row.resource);
        let mut schema = json!({ "description": about, "type": "string" });
        if row.kind.unit() != Unit::Milliseconds {
            schema["type"] = json!(["integer", "string"]);
            (schema["minimum"], schema["maximum"]) = (row.floor.into(), row.ceiling.into());
        }
        (row.id.to_owned(), schema)
    };
    let properties: Map<_, _> =
        Limit::all().filter(|limit| setters.contains(&limit.row().set_by)).map(property).collect();
    json!({ "type": "object", "additionalProperties": false, "properties": properties })
}

fn object(keys: &[Key]) -> Value {
    let property = |key: &Key| {
        let mut schema = value(&key.value);
        schema["description"] = key.about.into();
        (key.name.to_owned(), schema)
    };
    let properties: Map<_, _> = keys.iter().map(property).collect();
    let required: Vec<_> = keys.iter().filter(|key| key.required).map(|key| key.name).collect();
    json!({ "type": "object", "additionalProperties": false, "properties": properties, "required": required })
}

fn value(of: &Type) -> Value {
    match of {
        Type::Text => json!({ "type": "string" }),
        Type::Flag => json!({ "type": "boolean" }),
        Type::Number(least, most) => json!({ "type": "integer", "minimum": least, "maximum": most }),
        Type::Size => json!({ "type": ["integer", "string"], "minimum": 0 }),
        Type::Word(words) => json!({ "enum": words }),
        Type::Matcher => json!({ "anyOf": [{ "type": ["string", "number", "boolean"] }, object(keys::ANY)] }),
        Type::List(item) => json!({ "type": ["array", "null"], "items": value(item) }),
        Type::Map(keys) => object(keys),
        Type::Named(item) => json!({ "type": ["object", "null"], "additionalProperties": value(item) }),
        Type::Limits => limits_schema(&[SetBy::Policy]),
        Type::Id => json!({ "type": ["integer", "string"], "minimum": 1, "pattern": "^(sandbox|[1-9][0-9]*)$" }),
        Type::Any => json!({}),
    }
}
