//! This module defines what every kind of tool has: a description for the model, arguments, and an
//! output.

use serde_json::{Map, Value, json};

use crate::error::Error;

/// The arguments of a tool call.
pub(crate) type Arguments = Map<String, Value>;

/// The result of a tool call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Output {
    /// The text for a model to read. It comes from a sandbox or a tool server, and must not be
    /// trusted.
    pub text: String,
    /// Whether the text describes an error, such as an exception in the code that was run.
    pub failed: bool,
}

impl Output {
    pub(crate) fn ok(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            failed: false,
        }
    }

    pub(crate) fn error(cause: impl ToString) -> Self {
        Self {
            text: cause.to_string(),
            failed: true,
        }
    }
}

/// The description of a tool that a model is given.
#[derive(Clone, Debug)]
pub(crate) struct ToolSpec {
    pub(crate) name: String,
    pub(crate) description: String,
    /// The JSON Schema of the tool's arguments.
    pub(crate) schema: Value,
}

impl ToolSpec {
    /// Describes one of weir's own tools.
    pub(crate) fn new(name: &str, description: &str, parameters: &[Parameter]) -> Self {
        let mut properties = Map::new();
        let mut required = Vec::new();
        for parameter in parameters {
            properties.insert(parameter.name.into(), parameter.schema());
            if parameter.required {
                required.push(parameter.name);
            }
        }
        let schema = json!({"type": "object", "properties": properties, "required": required});
        Self {
            name: name.into(),
            description: description.into(),
            schema,
        }
    }
}

/// One parameter of one of weir's own tools.
#[derive(Clone, Copy)]
pub(crate) struct Parameter {
    name: &'static str,
    description: &'static str,
    value_type: ValueType,
    required: bool,
}

#[derive(Clone, Copy)]
enum ValueType {
    String,
    StringList,
    Object,
}

impl Parameter {
    pub(crate) const fn string(name: &'static str, description: &'static str) -> Self {
        Self {
            name,
            description,
            value_type: ValueType::String,
            required: true,
        }
    }

    pub(crate) const fn optional_string(name: &'static str, description: &'static str) -> Self {
        Self {
            name,
            description,
            value_type: ValueType::String,
            required: false,
        }
    }

    pub(crate) const fn optional_list(name: &'static str, description: &'static str) -> Self {
        Self {
            name,
            description,
            value_type: ValueType::StringList,
            required: false,
        }
    }

    pub(crate) const fn optional_object(name: &'static str, description: &'static str) -> Self {
        Self {
            name,
            description,
            value_type: ValueType::Object,
            required: false,
        }
    }

    fn schema(self) -> Value {
        let mut schema = match self.value_type {
            ValueType::String => json!({"type": "string"}),
            ValueType::StringList => json!({"type": "array", "items": {"type": "string"}}),
            ValueType::Object => json!({"type": "object"}),
        };
        schema["description"] = self.description.into();
        schema
    }
}

/// Returns a string argument, and fails if it is missing or has another type.
pub(crate) fn required_string<'a>(arguments: &'a Arguments, key: &str) -> Result<&'a str, Error> {
    optional_string(arguments, key)?.ok_or_else(|| Error::Arguments(format!("`{key}` is missing")))
}

/// Returns a string argument, or `None` if it is missing or null.
pub(crate) fn optional_string<'a>(
    arguments: &'a Arguments,
    key: &str,
) -> Result<Option<&'a str>, Error> {
    match arguments.get(key) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(_) => Err(Error::Arguments(format!("`{key}` must be a string"))),
    }
}

/// Returns an argument that is a list of strings. The list is empty if the argument is missing or
/// null.
pub(crate) fn string_list(arguments: &Arguments, key: &str) -> Result<Vec<String>, Error> {
    match arguments.get(key) {
        None | Some(Value::Null) => Ok(Vec::new()),
        Some(value) => serde_json::from_value(value.clone())
            .map_err(|_| Error::Arguments(format!("`{key}` must be a list of strings"))),
    }
}
