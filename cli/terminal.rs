//! A terminal that is read key by key.

use std::io;

use rustix::termios::{self, OptionalActions, Termios};

use crate::output::print;

const MAX_LINE_BYTES: usize = 500;

/// The terminal, raw and on its second screen until this is dropped.
pub(crate) struct AlternateScreen(Termios);

/// One key of a line that is being typed.
pub(crate) fn edit_line(typed: &mut Vec<u8>, key: u8) {
    match key {
        8 | 127 => while typed.pop().is_some_and(|byte| byte & 0xc0 == 0x80) {},
        0x15 => typed.clear(),
        b' '.. if typed.len() < MAX_LINE_BYTES => typed.push(key),
        _ => {}
    }
}

/// Columns and rows.
pub(crate) fn terminal_size() -> (usize, usize) {
    let size = termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
    size.map_or((100, 24), |size| (size.ws_col.into(), size.ws_row.into()))
}

impl AlternateScreen {
    pub(crate) fn enter() -> io::Result<Self> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Flush, &raw)?;
        print(io::stdout(), "\x1b[?1049h\x1b[?25l");
        Ok(Self(saved))
    }
}

impl Drop for AlternateScreen {
    fn drop(&mut self) {
        print(io::stdout(), "\x1b[?25h\x1b[?1049l");
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
