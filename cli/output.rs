//! Writing to standard output and standard error.

use std::io::{self, IsTerminal, Write};
use std::time::SystemTime;

use serde_json::Value;

/// A reader that has gone, as `head` does, changes neither the answer nor the exit status.
pub(crate) fn print(mut to: impl Write, text: &str) {
    let _ = to.write_all(text.as_bytes()).and_then(|()| to.flush());
}

/// One line on standard error, under weir's name.
pub(crate) fn note(text: impl std::fmt::Display) {
    print(io::stderr(), &format!("weir: {text}\n"));
}

/// Byte for byte, except to a terminal, which must not take a sandbox's text for commands.
pub(crate) fn untrusted(mut to: impl Write + IsTerminal, bytes: &[u8]) -> io::Result<()> {
    if !to.is_terminal() {
        return to.write_all(bytes).and_then(|()| to.flush());
    }
    let mut shown = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        match character {
            _ if weir_text::is_obeyed(character) => shown.extend(format!("\\u{:04x}", u32::from(character)).chars()),
            _ => shown.push(character),
        }
    }
    to.write_all(shown.as_bytes()).and_then(|()| to.flush())
}

pub(crate) fn emit(value: &Value) {
    let _ = untrusted(io::stdout(), format!("{value:#}\n").as_bytes());
}

pub(crate) fn age(since: SystemTime) -> String {
    match since.elapsed().unwrap_or_default().as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..86_400 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
