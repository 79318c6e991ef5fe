//! This module writes the YAML that the advisor adds to a policy.
//!
//! Strings may come from the sandbox, so each is written as one scalar on one line, whatever it
//! contains.

use std::fmt::Write;

/// Some YAML readers take these words for something other than a string unless they are quoted.
const RESERVED_WORDS: [&str; 12] = [
    "null", "true", "false", "yes", "no", "on", "off", "y", "n", "nan", "inf", "infinity",
];

/// A YAML value that is to be written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum YamlValue {
    String(String),
    /// Holds a number or a boolean, which is written without quotes.
    Literal(String),
    List(Vec<YamlValue>),
    Map(Vec<(String, YamlValue)>),
}

/// Chooses which strings are quoted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Quoting {
    /// Quotes only the strings that need it.
    Minimal,
    /// Quotes every string, so that a policy that was written as JSON stays JSON.
    Json,
}

impl YamlValue {
    /// Creates a list of strings.
    pub(crate) fn strings(strings: &[String]) -> Self {
        Self::List(strings.iter().cloned().map(Self::String).collect())
    }

    /// Creates a map with one key.
    pub(crate) fn pair(key: &str, value: Self) -> Self {
        Self::Map(vec![(key.into(), value)])
    }

    /// Returns whether the value is an empty string, list or map.
    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Self::String(text) | Self::Literal(text) => text.is_empty(),
            Self::List(items) => items.is_empty(),
            Self::Map(pairs) => pairs.is_empty(),
        }
    }

    /// Writes the value in flow style, on one line.
    pub(crate) fn to_flow(&self, quoting: Quoting) -> String {
        let members = self.to_flow_members(quoting);
        match self {
            Self::List(_) => format!("[{members}]"),
            Self::Map(_) => format!("{{ {members} }}"),
            Self::String(_) | Self::Literal(_) => members,
        }
    }

    /// Writes the value in flow style without its outer brackets, for insertion into an existing
    /// list or map.
    pub(crate) fn to_flow_members(&self, quoting: Quoting) -> String {
        let members: Vec<String> = match self {
            Self::String(text) => return format_string(text, quoting),
            Self::Literal(text) => return text.clone(),
            Self::List(items) => items.iter().map(|item| item.to_flow(quoting)).collect(),
            Self::Map(pairs) => pairs
                .iter()
                .map(|(key, value)| format_flow_pair(key, value, quoting))
                .collect(),
        };
        members.join(", ")
    }

    /// Writes the value as lines in block style. A nested value stays on one line unless it
    /// contains a list of maps.
    pub(crate) fn to_block(&self) -> Vec<String> {
        let mut lines = Vec::new();
        match self {
            Self::List(items) => {
                for item in items {
                    lines.extend(item.to_indented_block("- "));
                }
            }
            Self::Map(pairs) => {
                for (key, value) in pairs {
                    if value.contains_list_of_maps() {
                        lines.push(format!("{}:", format_string(key, Quoting::Minimal)));
                        lines.extend(value.to_indented_block("  "));
                    } else {
                        lines.push(format_flow_pair(key, value, Quoting::Minimal));
                    }
                }
            }
            Self::String(_) | Self::Literal(_) => lines.push(self.to_flow(Quoting::Minimal)),
        }
        lines
    }

    /// Writes the value in block style, with `first_prefix` before the first line and two spaces
    /// before the others.
    fn to_indented_block(&self, first_prefix: &str) -> Vec<String> {
        let mut lines = self.to_block();
        for (index, line) in lines.iter_mut().enumerate() {
            line.insert_str(0, if index == 0 { first_prefix } else { "  " });
        }
        lines
    }

    fn contains_list_of_maps(&self) -> bool {
        match self {
            Self::List(items) => items.iter().any(|item| matches!(item, Self::Map(_))),
            Self::Map(pairs) => pairs.iter().any(|(_, value)| value.contains_list_of_maps()),
            Self::String(_) | Self::Literal(_) => false,
        }
    }
}

fn format_flow_pair(key: &str, value: &YamlValue, quoting: Quoting) -> String {
    format!(
        "{}: {}",
        format_string(key, quoting),
        value.to_flow(quoting)
    )
}

/// Writes a string as a scalar of printable ASCII.
fn format_string(text: &str, quoting: Quoting) -> String {
    let is_safe_unquoted = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_./-".contains(c))
        && !RESERVED_WORDS
            .iter()
            .any(|word| word.eq_ignore_ascii_case(text));
    if is_safe_unquoted && quoting == Quoting::Minimal {
        return text.into();
    }

    let mut quoted = String::from('"');
    for character in text.chars() {
        // Writing to a `String` cannot fail.
        let _ = match character {
            '"' | '\\' => write!(quoted, "\\{character}"),
            ' '..='~' => write!(quoted, "{character}"),
            ..='\u{ffff}' => write!(quoted, "\\u{:04x}", u32::from(character)),
            _ => write!(quoted, "\\U{:08x}", u32::from(character)),
        };
    }
    quoted + "\""
}
