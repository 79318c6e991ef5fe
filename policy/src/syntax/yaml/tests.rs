//! These tests cover the parts of the YAML reader that other crates use and that loading a policy
//! does not reach.

use super::tree::NodeRecord;
use super::{YamlDocument, YamlErrorKind, YamlOptions};

fn parse(text: &str) -> YamlDocument<'_> {
    YamlDocument::parse(text, &YamlOptions::UNRESTRICTED).unwrap()
}

#[test]
fn an_extent_ends_at_the_last_word_or_bracket() {
    let text = "a: &x [1, 2 ] # one\nb: *x\nc:\nd:\n  e: é  # two\n  f:\n# three\n";
    let document = parse(text);
    let values: Vec<_> = document
        .root()
        .unwrap()
        .pairs()
        .map(|(_, value)| value)
        .collect();

    // An alias covers only its own text, and an omitted value covers nothing. The map under `d`
    // therefore ends at the key `f`.
    let written: Vec<_> = values.iter().map(|value| &text[value.extent()]).collect();
    assert_eq!(written, ["[1, 2 ]", "*x", "", "e: é  # two\n  f"]);
    // A node is shared if it has an anchor, as the first does, or is an alias, as the second is.
    let shared: Vec<_> = values.iter().map(|value| value.is_shared()).collect();
    assert_eq!(shared, [true, true, false, false]);
}

#[test]
fn unrestricted_options_accept_tags_and_several_documents() {
    let document = parse("a: !env b\n---\n[c]\n");
    let children = document.roots().flat_map(|root| root.children());
    assert_eq!(
        children
            .filter_map(|node| node.scalar())
            .collect::<Vec<_>>(),
        ["a", "b", "c"]
    );
}

#[test]
fn a_nul_is_rejected_even_in_a_comment() {
    let error = YamlDocument::parse("a: b\n# \0\nc: d", &YamlOptions::UNRESTRICTED)
        .err()
        .unwrap();
    assert!(matches!(error.kind, YamlErrorKind::Nul));
    assert_eq!((error.line, error.offset), (2, 7));
}

#[test]
fn a_node_takes_24_bytes() {
    // A policy may have three million nodes, so this size decides how much memory a load takes.
    assert_eq!(size_of::<NodeRecord>(), 24);
}
