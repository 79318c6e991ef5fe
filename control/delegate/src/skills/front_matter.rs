//! The YAML at the top of a `SKILL.md`.

use std::collections::HashMap;

use granit_parser::{Event, Parser};
use weir_limits::Limits;
use weir_limits::delegate::FRONT_MATTER_BYTES;

/// No key that weir reads is longer or nested deeper. Others are not kept, since each value would repeat its whole path.
const KEY_BYTES: usize = 64;
const KEY_DEPTH: usize = 4;

/// The scalars under each key, lists flattened. A nested key is written `outer.inner`.
#[derive(Default)]
pub(crate) struct FrontMatter(HashMap<String, Vec<String>>);

/// A map, with the key whose value is being read, or a list.
enum Open {
    Map(Option<String>),
    List,
}

impl FrontMatter {
    /// Gives the rest of the file too.
    pub(crate) fn split<'a>(text: &'a str, limits: &Limits) -> Result<(Self, &'a str), String> {
        let text = text.trim_start_matches('\u{feff}');
        let mut lines = text.split_inclusive('\n').scan(0, |end, line| {
            *end += line.len();
            Some((*end - line.len(), *end, line.trim_end() == "---"))
        });
        let Some((.., true)) = lines.next() else { return Err("it must start with a line of `---`".into()) };
        let (end, body, _) = lines.find(|(.., rule)| *rule).ok_or("its front matter has no closing `---`")?;
        limits.check(FRONT_MATTER_BYTES, end).map_err(|limit| format!("its front matter is too large: {limit}"))?;
        Ok((Self::parse(&text[..end])?, text[body..].trim()))
    }

    fn parse(yaml: &str) -> Result<Self, String> {
        let (mut values, mut open) = (Self::default(), Vec::new());
        for event in Parser::new_from_str(yaml) {
            let (event, _) = event.map_err(|error| format!("line {}: {}", error.marker().line(), error.info()))?;
            match (event, open.last_mut()) {
                (Event::Scalar { value, .. }, Some(Open::Map(key @ None))) => *key = Some(value.into()),
                (Event::MappingStart { .. }, _) => open.push(Open::Map(None)),
                (Event::SequenceStart { .. }, _) => open.push(Open::List),
                (event, _) => {
                    match event {
                        Event::Scalar { value, .. } => {
                            if let Some(path) = path(&open) {
                                values.0.entry(path).or_default().push(value.into());
                            }
                        }
                        Event::MappingEnd { .. } | Event::SequenceEnd { .. } => drop(open.pop()),
                        Event::Alias { .. } => return Err("its front matter may not use aliases".into()),
                        _ => continue,
                    }
                    if let Some(Open::Map(key)) = open.last_mut() {
                        *key = None;
                    }
                }
            }
        }
        Ok(values)
    }

    /// Every value of these keys.
    pub(crate) fn get(&self, keys: &[&str]) -> Vec<&str> {
        let values = keys.iter().filter_map(|key| self.0.get(*key)).flatten();
        values.map(|value| value.trim()).filter(|value| !matches!(*value, "" | "~")).collect()
    }
}

fn path(open: &[Open]) -> Option<String> {
    if open.len() > KEY_DEPTH {
        return None;
    }
    let keys = open.iter().filter_map(|open| if let Open::Map(key) = open { key.as_deref() } else { None });
    let keys: Vec<_> = keys.collect();
    keys.iter().all(|key| key.len() <= KEY_BYTES).then(|| keys.join("."))
}
