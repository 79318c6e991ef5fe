//! These helpers read values from the YAML tree of a policy that is being edited.
//!
//! The policy is known to load, so a key that is missing or has the wrong type simply reads as
//! empty.

use weir_policy::yaml::YamlNode;

/// Adds lookups by key to a YAML node.
pub(super) trait NodeLookup<'a>: Copy {
    /// Returns the key `name` of a map, and its value.
    fn pair(self, name: &str) -> Option<(YamlNode<'a>, YamlNode<'a>)>;

    /// Returns the trimmed text of a scalar. It is empty for null, a list or a map.
    fn text(self) -> &'a str;

    /// Returns the value of the key `name`.
    fn get(self, name: &str) -> Option<YamlNode<'a>> {
        self.pair(name).map(|(_, value)| value)
    }

    /// Returns the text under the key `name`.
    fn text_of(self, name: &str) -> &'a str {
        self.get(name).map_or("", NodeLookup::text)
    }

    /// Returns the text under the key `name` in lower case, since a policy may spell keywords in
    /// any case.
    fn keyword_of(self, name: &str) -> String {
        self.text_of(name).to_ascii_lowercase()
    }

    /// Returns the items of the list under the key `name`.
    fn items_of(self, name: &str) -> Vec<YamlNode<'a>> {
        self.get(name)
            .into_iter()
            .flat_map(YamlNode::items)
            .collect()
    }
}

impl<'a> NodeLookup<'a> for YamlNode<'a> {
    fn pair(self, name: &str) -> Option<(Self, Self)> {
        self.pairs().find(|(key, _)| key.text() == name)
    }

    fn text(self) -> &'a str {
        if self.is_null() {
            ""
        } else {
            self.scalar().unwrap_or_default().trim()
        }
    }
}
