//! This module has the terminal handling that `weir top` and `weir run --ask` share: size, line
//! editing and wrapping.

use std::io;

use rustix::termios::{self, OptionalActions, Termios};
use weir_text::escape_to_ascii;

use crate::output::print;

/// The byte that the Escape key sends, which also starts every control sequence.
pub(crate) const ESCAPE: u8 = 0x1b;
/// The byte that Ctrl-C sends in raw mode.
pub(crate) const CTRL_C: u8 = 0x03;
const CTRL_U: u8 = 0x15;
const BACKSPACE: u8 = 0x08;
const DELETE: u8 = 0x7f;

const ENTER_ALTERNATE_SCREEN_AND_HIDE_CURSOR: &str = "\x1b[?1049h\x1b[?25l";
const SHOW_CURSOR_AND_LEAVE_ALTERNATE_SCREEN: &str = "\x1b[?25h\x1b[?1049l";

/// The longest line that can be typed.
const MAX_LINE_BYTES: usize = 500;
/// The narrowest width to which text is wrapped. It leaves space for text after a continuation
/// line's indent.
const MIN_WRAP_WIDTH: usize = 12;

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TerminalSize {
    pub(crate) width: usize,
    pub(crate) height: usize,
}

/// Returns the size of the terminal on standard output, or a default size if there is no terminal.
pub(crate) fn terminal_size() -> TerminalSize {
    match termios::tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_col > 0 && size.ws_row > 0 => TerminalSize {
            width: size.ws_col.into(),
            height: size.ws_row.into(),
        },
        _ => TerminalSize {
            width: 100,
            height: 24,
        },
    }
}

/// Applies one input byte to a line that is being typed. Backspace deletes a character, and Ctrl-U
/// clears the line.
pub(crate) fn edit_line(line: &mut Vec<u8>, key: u8) {
    let is_utf8_continuation = |byte: u8| byte & 0xc0 == 0x80;
    match key {
        // This removes bytes up to and including the first byte of the last character.
        BACKSPACE | DELETE => while line.pop().is_some_and(is_utf8_continuation) {},
        CTRL_U => line.clear(),
        b' '.. if line.len() < MAX_LINE_BYTES => line.push(key),
        _ => {}
    }
}

/// Escapes `text` to printable ASCII, and wraps it to lines of at most `width` columns.
///
/// Every line after the first is indented, so that text from a sandbox cannot pass for a line that
/// weir wrote.
pub(crate) fn wrap_text(text: &str, width: usize) -> Vec<String> {
    let width = width.max(MIN_WRAP_WIDTH);
    let mut rest = escape_to_ascii(text);
    let mut lines = Vec::new();
    while rest.len() > width {
        let break_at = match rest[..=width].rfind(' ') {
            Some(space) if space > width / 2 => space,
            _ => width,
        };
        lines.push(rest[..break_at].to_owned());
        rest = format!("    {}", rest[break_at..].trim_start());
    }
    lines.push(rest);
    lines
}

/// A guard that keeps the terminal in raw mode and on its alternate screen. Dropping it restores
/// the saved modes.
pub(crate) struct AlternateScreen(Termios);

impl AlternateScreen {
    /// Saves the terminal's modes, and switches to raw mode and the alternate screen.
    pub(crate) fn enter() -> io::Result<Self> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Flush, &raw)?;
        print(io::stdout(), ENTER_ALTERNATE_SCREEN_AND_HIDE_CURSOR);
        Ok(Self(saved))
    }
}

impl Drop for AlternateScreen {
    fn drop(&mut self) {
        print(io::stdout(), SHOW_CURSOR_AND_LEAVE_ALTERNATE_SCREEN);
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
