//! This module generates the JSON Schema of a policy, for editors.
//!
//! The schema describes only keys and types. Rules about which keys go together are checked when
//! the policy is loaded.

use serde_json::{Map, Value, json};
use weir_limits::{Limit, SetBy, Unit};

use super::keys::{self, Key, ValueType};

/// Returns the JSON Schema of a policy file.
pub fn policy_schema() -> Value {
    let mut schema = object_schema(keys::POLICY);
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = "weir policy".into();
    schema
}

/// Returns the JSON Schema of a `limits` section, with the limits that any of `setters` may set.
pub fn limits_schema(setters: &[SetBy]) -> Value {
    let limits = Limit::all().filter(|limit| setters.contains(&limit.row().set_by));
    let properties: Map<_, _> = limits
        .map(|limit| (limit.id().to_owned(), limit_schema(limit)))
        .collect();
    json!({ "type": "object", "additionalProperties": false, "properties": properties })
}

fn limit_schema(limit: Limit) -> Value {
    let row = limit.row();
    let description = format!(
        "{}. From {} to {}, and {} by default",
        row.resource,
        limit.quantity(row.floor),
        limit.quantity(row.ceiling),
        limit.quantity(row.default),
    );
    let mut schema = json!({ "description": description, "type": "string" });

    // A duration needs its unit, but a count or a size may be a bare number.
    if row.kind.unit() != Unit::Milliseconds {
        schema["type"] = json!(["integer", "string"]);
        schema["minimum"] = row.floor.into();
        schema["maximum"] = row.ceiling.into();
    }
    schema
}

fn object_schema(keys: &[Key]) -> Value {
    let mut properties = Map::new();
    for key in keys {
        let mut schema = value_schema(&key.value_type);
        schema["description"] = key.description.into();
        properties.insert(key.name.to_owned(), schema);
    }
    let required: Vec<_> = keys
        .iter()
        .filter(|key| key.is_required)
        .map(|key| key.name)
        .collect();
    json!({ "type": "object", "additionalProperties": false, "properties": properties, "required": required })
}

fn value_schema(value_type: &ValueType) -> Value {
    match value_type {
        ValueType::Text => json!({ "type": "string" }),
        ValueType::Boolean => json!({ "type": "boolean" }),
        ValueType::Number { min, max } => {
            json!({ "type": "integer", "minimum": min, "maximum": max })
        }
        ValueType::Size => json!({ "type": ["integer", "string"], "minimum": 0 }),
        ValueType::Keyword(keywords) => json!({ "enum": keywords }),
        ValueType::Matcher => {
            let pattern = json!({ "type": ["string", "number", "boolean"] });
            json!({ "anyOf": [pattern, object_schema(keys::ANY)] })
        }
        ValueType::List(item) => json!({ "type": ["array", "null"], "items": value_schema(item) }),
        ValueType::Object(keys) => object_schema(keys),
        ValueType::Map(value) => {
            json!({ "type": ["object", "null"], "additionalProperties": value_schema(value) })
        }
        ValueType::Limits => limits_schema(&[SetBy::Policy]),
        ValueType::UserOrGroup => {
            json!({ "type": ["integer", "string"], "minimum": 1, "pattern": "^(sandbox|[1-9][0-9]*)$" })
        }
        ValueType::Any => json!({}),
    }
}
