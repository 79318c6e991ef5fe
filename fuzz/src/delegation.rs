//! A tool's result, and a skill's front matter. The modules are compiled here from their source, since their crate
//! would bring a database and a TLS stack into the instrumented build.

#[path = "../../control/delegate/src/skills/front_matter.rs"]
mod frontmatter;
#[path = "../../control/delegate/src/json_rows.rs"]
mod rows;

use self::frontmatter::FrontMatter;
use self::rows::JsonRows;

/// However it is cut, what is kept is whole JSON with the first rows, under the same key.
pub(crate) fn result(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let Some(found) = JsonRows::find(&text, usize::MAX) else { return };
    assert_eq!(found.kept.len(), found.count);
    assert_eq!(JsonRows::find(&text, 0).unwrap().count, found.count);
    for bytes in [16, 16 + text.len() / 2, 16 + text.len()] {
        let cut = found.to_json_within(bytes);
        let kept = JsonRows::find(&cut, usize::MAX).unwrap();
        assert!(cut.len() <= bytes && kept.key == found.key);
        assert!(kept.kept.iter().zip(&found.kept).all(|(kept, row)| kept.get() == row.get()));
        assert!(bytes < text.len() + 16 || kept.count == found.count);
    }
}

pub(crate) fn skill(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok((front, body)) = FrontMatter::split(&text, &crate::LIMITS) {
        assert!(text.trim_end().ends_with(body));
        assert!(front.get(&["name", "allowed-tools", "metadata.version"]).iter().all(|value| !value.is_empty()));
    }
}
