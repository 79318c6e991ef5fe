//! This module decides, from the start of a terminal control string, whether the string asks for
//! the clipboard or a file.

/// The kinds of control string that can carry such a request.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StringKind {
    /// An operating system command, `ESC ]`.
    Osc,
    /// A device control string, `ESC P`.
    Dcs,
    /// An application program command, `ESC _`.
    Apc,
}

/// What the filter does with a control string.
#[derive(PartialEq)]
pub(super) enum FilterAction {
    Pass,
    Drop,
    /// More of the string is needed to decide.
    NeedMore,
}

impl StringKind {
    /// Returns the kind of string that an 8-bit (C1) introducer begins.
    pub(super) fn from_c1(byte: u8) -> Option<StringKind> {
        match byte {
            0x90 => Some(StringKind::Dcs),
            0x9d => Some(StringKind::Osc),
            0x9f => Some(StringKind::Apc),
            _ => None,
        }
    }

    /// Classifies a string that has ended, from all of its content.
    pub(super) fn classify_whole(self, content: &[u8]) -> FilterAction {
        let has_ended = true;
        self.classify(content, has_ended)
    }

    /// Classifies a string that may go on, from its start.
    pub(super) fn classify_start(self, header: &[u8]) -> FilterAction {
        let has_ended = false;
        self.classify(header, has_ended)
    }

    fn classify(self, header: &[u8], has_ended: bool) -> FilterAction {
        match self {
            StringKind::Osc => classify_osc(header, has_ended),
            // These are kitty's remote control, and its requests to edit a file or to run ssh.
            StringKind::Dcs => drop_prefix(header, b"@kitty-", has_ended),
            // kitty's images may name a file for the terminal to read, in place of direct data.
            StringKind::Apc => match header.strip_prefix(b"G") {
                Some(keys) => {
                    classify_by_key(keys, b',', b"t=", has_ended, |medium| medium == b"d")
                }
                None => FilterAction::Pass,
            },
        }
    }
}

fn classify_osc(header: &[u8], has_ended: bool) -> FilterAction {
    // Some terminals read the number as leniently as `atoi` does.
    let padding = header
        .iter()
        .take_while(|byte| matches!(byte, b' ' | b'+' | b'-'))
        .count();
    let header = &header[padding..];
    let (digits, rest) = header.split_at(
        header
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count(),
    );
    if rest.is_empty() {
        return if has_ended {
            FilterAction::Pass
        } else {
            FilterAction::NeedMore
        };
    }
    if digits.is_empty() {
        return FilterAction::Pass;
    }

    // A larger number could wrap round to one of those below.
    let number = str::from_utf8(digits)
        .ok()
        .and_then(|digits| digits.parse::<u16>().ok());
    let (Some(number), Some(arguments)) = (number, rest.strip_prefix(b";")) else {
        return FilterAction::Drop;
    };
    match number {
        52 => classify_clipboard(arguments, has_ended),
        // This is iTerm2's request for a file, under its old number and its new one.
        50 | 1337 => drop_prefix(arguments, b"RequestUpload", has_ended),
        // This is kitty's file transfer.
        5113 => FilterAction::Drop,
        // This is kitty's own clipboard protocol.
        5522 => classify_by_key(arguments, b':', b"type=", has_ended, |kind| {
            matches!(kind, b"write" | b"wdata" | b"walias")
        }),
        _ => FilterAction::Pass,
    }
}

/// Classifies OSC 52. It names its selections, and then has base64 to copy, `!` or nothing to
/// clear, or `?` to read.
fn classify_clipboard(arguments: &[u8], has_ended: bool) -> FilterAction {
    let selections = arguments
        .iter()
        .take_while(|byte| byte.is_ascii_alphanumeric())
        .count();
    match arguments[selections..] {
        [] | [b';'] if !has_ended => FilterAction::NeedMore,
        [b';'] => FilterAction::Pass,
        [b';', first, ..]
            if first.is_ascii_alphanumeric() || matches!(first, b'+' | b'/' | b'=' | b'!') =>
        {
            FilterAction::Pass
        }
        _ => FilterAction::Drop,
    }
}

/// Drops a string that begins with `prefix`, ignoring case.
fn drop_prefix(header: &[u8], prefix: &[u8], has_ended: bool) -> FilterAction {
    if !header
        .iter()
        .zip(prefix)
        .all(|(byte, expected)| byte.eq_ignore_ascii_case(expected))
    {
        FilterAction::Pass
    } else if header.len() >= prefix.len() {
        FilterAction::Drop
    } else if has_ended {
        FilterAction::Pass
    } else {
        FilterAction::NeedMore
    }
}

/// Classifies a list of `key=value` pairs that ends at a semicolon. It passes only if every value
/// of `key` is harmless.
fn classify_by_key(
    header: &[u8],
    separator: u8,
    key: &[u8],
    has_ended: bool,
    is_harmless: fn(&[u8]) -> bool,
) -> FilterAction {
    let pairs = match header.strip_suffix(b";") {
        Some(pairs) => pairs,
        None if has_ended => header,
        None => return FilterAction::NeedMore,
    };
    let mut values = pairs
        .split(|byte| *byte == separator)
        .filter_map(|pair| pair.strip_prefix(key));
    if pairs.iter().all(u8::is_ascii_graphic) && values.all(is_harmless) {
        FilterAction::Pass
    } else {
        FilterAction::Drop
    }
}
