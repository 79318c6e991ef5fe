//! Writing YAML. Whatever a text holds, it comes out as one scalar on one line.

use std::fmt::Write;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Item {
    Text(String),
    /// A number or a boolean.
    Bare(String),
    List(Vec<Item>),
    Map(Vec<(String, Item)>),
}

impl Item {
    pub(crate) fn texts(texts: &[String]) -> Self {
        Self::List(texts.iter().cloned().map(Self::Text).collect())
    }

    pub(crate) fn pair(key: &str, value: Self) -> Self {
        Self::Map(vec![(key.into(), value)])
    }

    /// On one line. With `json`, every text is quoted, so that a policy that was written as JSON stays JSON.
    pub(crate) fn flow(&self, json: bool) -> String {
        match self {
            Self::Text(text) => scalar(text, json),
            Self::Bare(word) => word.clone(),
            Self::List(items) => {
                format!("[{}]", items.iter().map(|item| item.flow(json)).collect::<Vec<_>>().join(", "))
            }
            Self::Map(_) => format!("{{ {} }}", self.members(json)),
        }
    }

    /// The pairs of a map, without its braces.
    pub(crate) fn members(&self, json: bool) -> String {
        let Self::Map(pairs) = self else { return self.flow(json) };
        let pairs = pairs.iter().map(|(key, value)| format!("{}: {}", scalar(key, json), value.flow(json)));
        pairs.collect::<Vec<_>>().join(", ")
    }

    /// As a person would write it: lists of maps, and what holds them, take a line for each part.
    pub(crate) fn block(&self) -> Vec<String> {
        let under = |first: &'static str, item: &Self| {
            let lines = item.block().into_iter().enumerate();
            lines.map(move |(place, line)| format!("{}{line}", if place == 0 { first } else { "  " }))
        };
        let pair = |(key, value): &(String, Self)| match value.is_tall() {
            true => [format!("{}:", scalar(key, false))].into_iter().chain(under("  ", value)).collect(),
            false => vec![format!("{}: {}", scalar(key, false), value.flow(false))],
        };
        match self {
            Self::List(items) => items.iter().flat_map(|item| under("- ", item)).collect(),
            Self::Map(pairs) => pairs.iter().flat_map(pair).collect(),
            _ => vec![self.flow(false)],
        }
    }

    fn is_tall(&self) -> bool {
        match self {
            Self::List(items) => items.iter().any(|item| matches!(item, Self::Map(_))),
            Self::Map(pairs) => pairs.iter().any(|(_, value)| value.is_tall()),
            _ => false,
        }
    }
}

fn scalar(text: &str, always_quoted: bool) -> String {
    const WORDS: [&str; 12] = ["null", "true", "false", "yes", "no", "on", "off", "y", "n", "nan", "inf", "infinity"];
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_./-".contains(c))
        && !WORDS.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_plain && !always_quoted {
        return text.into();
    }
    let mut quoted = String::from('"');
    for character in text.chars() {
        let _ = match character {
            '"' | '\\' => write!(quoted, "\\{character}"),
            ' '..='~' => write!(quoted, "{character}"),
            ..='\u{ffff}' => write!(quoted, "\\u{:04x}", u32::from(character)),
            _ => write!(quoted, "\\U{:08x}", u32::from(character)),
        };
    }
    quoted + "\""
}
