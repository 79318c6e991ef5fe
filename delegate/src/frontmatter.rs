//! The YAML at the top of a `SKILL.md`.

use std::collections::HashMap;

use granit_parser::{Event, Parser};

/// The scalars under each key, lists flattened. A nested key is written `outer.inner`.
#[derive(Default)]
pub(crate) struct Frontmatter(HashMap<String, Vec<String>>);

/// A map, with the key whose value is being read, or a list.
enum Open {
    Map(Option<String>),
    List,
}

impl Frontmatter {
    /// Gives the rest of the file too.
    pub(crate) fn split(text: &str) -> Result<(Self, &str), String> {
        let text = text.trim_start_matches('\u{feff}');
        let mut lines = text.split_inclusive('\n').scan(0, |end, line| {
            *end += line.len();
            Some((*end - line.len(), *end, line.trim_end() == "---"))
        });
        let Some((.., true)) = lines.next() else { return Err("it must start with a line of `---`".into()) };
        let (end, body, _) = lines.find(|(.., rule)| *rule).ok_or("its front matter has no closing `---`")?;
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
                        Event::Scalar { value, .. } => values.0.entry(path(&open)).or_default().push(value.into()),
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

fn path(open: &[Open]) -> String {
    let keys = open.iter().filter_map(|open| if let Open::Map(key) = open { key.as_deref() } else { None });
    keys.collect::<Vec<_>>().join(".")
}
