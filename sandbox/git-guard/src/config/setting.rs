//! This module defines the names and values of git's settings.

use std::collections::BTreeMap;
use std::fmt;

/// A setting's full name, such as `remote.origin.url`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// The section, in lower case.
    pub section: String,
    /// The subsection, which is the quoted text after the section.
    pub subsection: Option<Vec<u8>>,
    /// The name within the section, in lower case.
    pub name: String,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subsection {
            Some(middle) => write!(
                f,
                "{}.{}.{}",
                self.section,
                String::from_utf8_lossy(middle),
                self.name
            ),
            None => write!(f, "{}.{}", self.section, self.name),
        }
    }
}

/// One value of a setting. It is `None` if the line has no `=`, which git reads as true.
pub type Value = Option<Vec<u8>>;

/// The values of each setting, in the file's order.
pub type Settings = BTreeMap<Key, Vec<Value>>;

/// One line of a file, which gives a setting one value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The setting's name.
    pub key: Key,
    /// The value that the line gives it.
    pub value: Value,
}
