//! This module writes settings in the syntax of git's configuration file, quoting and escaping them
//! as needed.

use super::setting::{Entry, Key};

/// Returns the text of a file that has these entries, in this order.
pub fn write(entries: &[Entry]) -> Vec<u8> {
    let mut out = Vec::new();
    let mut previous: Option<&Key> = None;
    for Entry { key, value } in entries {
        if previous.is_none_or(|previous| {
            previous.section != key.section || previous.subsection != key.subsection
        }) {
            write_header(&mut out, key);
        }
        write_line(&mut out, &key.name, value.as_deref());
        previous = Some(key);
    }
    out
}

/// Appends a line break, unless `out` is empty or already ends with one.
pub(super) fn end_line(out: &mut Vec<u8>) {
    if out.last().is_some_and(|last| *last != b'\n') {
        out.push(b'\n');
    }
}

/// Appends the header of the section that `key` is in.
pub(super) fn write_header(out: &mut Vec<u8>, key: &Key) {
    let subsection = key
        .subsection
        .as_ref()
        .map(|name| [&b" \""[..], &escaped(name, Part::Subsection), b"\""].concat());
    out.extend(
        [
            b"[",
            key.section.as_bytes(),
            &subsection.unwrap_or_default(),
            b"]\n",
        ]
        .concat(),
    );
}

/// Appends one setting.
pub(super) fn write_line(out: &mut Vec<u8>, name: &str, value: Option<&[u8]>) {
    out.extend([b"\t", name.as_bytes()].concat());
    if let Some(value) = value {
        let is_plain = value
            .iter()
            .all(|byte| byte.is_ascii_graphic() && !b"#;".contains(byte));
        let quote: &[u8] = if is_plain { b"" } else { b"\"" };
        out.extend([b" = ", quote, &escaped(value, Part::Value), quote].concat());
    }
    out.push(b'\n');
}

/// The two parts of a file that have escapes. Only a value has one for a line break.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Subsection,
    Value,
}

fn escaped(text: &[u8], part: Part) -> Vec<u8> {
    let mut out = Vec::new();
    for &byte in text {
        match byte {
            b'"' | b'\\' => out.extend([b'\\', byte]),
            b'\n' if part == Part::Value => out.extend(b"\\n"),
            _ => out.push(byte),
        }
    }
    out
}
