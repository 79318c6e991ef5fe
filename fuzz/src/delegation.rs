//! These fuzz targets cover delegation's two parsers: the one that finds rows in a tool's result,
//! and the one for a skill's front matter.
//!
//! Both are compiled here from their source files, because depending on `weir-delegate` would bring
//! a database into the instrumented build.

#[path = "../../control/delegate/src/skills/front_matter.rs"]
mod front_matter;
#[path = "../../control/delegate/src/json_rows.rs"]
mod json_rows;

use self::front_matter::FrontMatter;
use self::json_rows::JsonRows;

/// An empty list under the longest key, `{"results":[]}`, fits in this many bytes.
const ENVELOPE_BYTES: usize = 16;

/// Checks that truncating rows to any size gives valid JSON that has the first rows, under the same
/// key.
pub(crate) fn result(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let Some(original) = JsonRows::find(&text, usize::MAX) else {
        return;
    };
    assert_eq!(original.kept.len(), original.count);
    assert_eq!(JsonRows::count_in(&text), Some(original.count));

    for row_bytes in [0, text.len() / 2, text.len()] {
        let max_bytes = ENVELOPE_BYTES + row_bytes;
        let json = original.to_json_within(max_bytes);
        assert!(json.len() <= max_bytes);

        let truncated = JsonRows::find(&json, usize::MAX).unwrap();
        assert_eq!(truncated.key, original.key);
        assert!(
            truncated
                .kept
                .iter()
                .zip(&original.kept)
                .all(|(kept, row)| kept.get() == row.get())
        );
        if row_bytes == text.len() {
            assert_eq!(truncated.count, original.count);
        }
    }
}

/// Checks that the text after the front matter is a suffix of the input, and that no value is
/// empty.
pub(crate) fn skill(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok((front_matter, body)) = FrontMatter::split(&text, &crate::LIMITS) {
        assert!(text.trim_end().ends_with(body));
        let values = front_matter.values(&["name", "allowed-tools", "metadata.version"]);
        assert!(values.iter().all(|value| !value.is_empty()));
    }
}
