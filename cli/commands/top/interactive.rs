//! This module runs the full-screen mode of `weir top`: it refreshes the status, handles keys, and
//! draws the screen.
//!
//! The keys answer *questions*, which are the requests that `weir run --ask` has paused for the
//! user's decision.

use std::io;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::MissedTickBehavior;
use weir_advisor::{Answer, OperatorRequest, OperatorResponse, StatusSnapshot};
use weir_daemon::operator::SupervisorClient;
use weir_text::escape_to_ascii;

use super::view::{self, Line, LineStyle};
use crate::output::print;
use crate::terminal::{AlternateScreen, CTRL_C, ESCAPE, TerminalSize, edit_line, terminal_size};

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

/// The state of the full-screen view.
pub(super) struct InteractiveView {
    client: SupervisorClient,
    snapshot: StatusSnapshot,
    /// The id of the selected question. Only a key press selects one, so an answer can never go to
    /// a new question that has just taken the place of the one that the user was reading.
    selected: Option<String>,
    /// The reason for a denial, while it is being typed.
    reason: Option<Vec<u8>>,
    /// The outcome of the last answer, or the last error. It is shown in the footer until the next
    /// key press.
    status_message: String,
}

/// What to do after a key press.
#[derive(PartialEq)]
enum Next {
    Continue,
    Quit,
}

/// The direction in which the selection moves through the questions.
#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Up,
    Down,
}

impl InteractiveView {
    pub(super) fn new(client: SupervisorClient, snapshot: StatusSnapshot) -> Self {
        Self {
            client,
            snapshot,
            selected: None,
            reason: None,
            status_message: String::new(),
        }
    }

    /// Runs until the user quits or the supervisor exits. In the second case it returns a message
    /// to print.
    pub(super) async fn run(mut self) -> io::Result<Option<String>> {
        let mut resize = signal(SignalKind::window_change())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let _screen = AlternateScreen::enter()?;
        let mut keyboard = tokio::io::stdin();
        let mut input = [0; 256];
        let mut refresh = tokio::time::interval(REFRESH_INTERVAL);
        refresh.set_missed_tick_behavior(MissedTickBehavior::Delay);

        loop {
            tokio::select! {
                length = keyboard.read(&mut input) => {
                    if self.handle_input(&input[..length?]) == Next::Quit {
                        return Ok(None);
                    }
                }
                _ = refresh.tick() => {
                    if self.refresh() == Next::Quit {
                        return Ok(Some(format!("supervisor {} has ended", self.client.id)));
                    }
                }
                _ = resize.recv() => {}
                _ = terminate.recv() => return Ok(None),
                _ = interrupt.recv() => return Ok(None),
            }
            self.draw();
        }
    }

    /// Fetches the supervisor's status. Returns [`Next::Quit`] if the supervisor has exited.
    fn refresh(&mut self) -> Next {
        match self.client.call(&OperatorRequest::Status) {
            Ok(None) => return Next::Quit,
            Ok(Some(OperatorResponse::Status(snapshot))) => self.snapshot = *snapshot,
            Ok(Some(OperatorResponse::Failed(reason))) => self.status_message = reason,
            Ok(Some(_)) => {}
            Err(error) => self.status_message = format!("the supervisor does not answer: {error}"),
        }
        Next::Continue
    }

    /// Handles the bytes from one read of the keyboard, which are either an escape sequence or
    /// ordinary keys.
    fn handle_input(&mut self, input: &[u8]) -> Next {
        self.status_message.clear();
        match input {
            // The terminal has been closed.
            [] => return Next::Quit,
            [ESCAPE] => {
                self.selected = None;
                self.reason = None;
            }
            // These are the up and down arrows, in both of the encodings that terminals use.
            [ESCAPE, b'[' | b'O', b'A'] if self.reason.is_none() => {
                self.move_selection(Direction::Up)
            }
            [ESCAPE, b'[' | b'O', b'B'] if self.reason.is_none() => {
                self.move_selection(Direction::Down)
            }
            [ESCAPE, ..] => {}
            keys => {
                for key in keys {
                    if self.handle_key(*key) == Next::Quit {
                        return Next::Quit;
                    }
                }
            }
        }
        Next::Continue
    }

    fn handle_key(&mut self, key: u8) -> Next {
        match (key, &mut self.reason) {
            (CTRL_C, _) | (b'q', None) => return Next::Quit,
            (b'\r' | b'\n', Some(typed)) => {
                let reason = String::from_utf8_lossy(typed).into_owned();
                self.answer_selected(Answer::No(reason));
            }
            (_, Some(typed)) => edit_line(typed, key),
            (b'\t' | b'j', None) => self.move_selection(Direction::Down),
            (b'k', None) => self.move_selection(Direction::Up),
            (b'o', None) => self.answer_selected(Answer::Once),
            (b'a', None) => self.answer_selected(Answer::Always),
            (b'n', None) if self.selected.is_some() => self.reason = Some(Vec::new()),
            _ => {}
        }
        Next::Continue
    }

    /// Selects the next or the previous question, wrapping around. If none is selected, it selects
    /// the first.
    fn move_selection(&mut self, direction: Direction) {
        let questions = &self.snapshot.questions;
        let next_index = match questions
            .iter()
            .position(|question| Some(&question.id) == self.selected.as_ref())
        {
            None => 0,
            Some(index) if direction == Direction::Down => (index + 1) % questions.len(),
            Some(index) => (index + questions.len() - 1) % questions.len(),
        };
        self.selected = questions
            .get(next_index)
            .map(|question| question.id.clone());
    }

    fn answer_selected(&mut self, answer: Answer) {
        self.reason = None;
        let Some(id) = self.selected.take() else {
            return;
        };
        self.status_message = match self.client.call(&OperatorRequest::Answer {
            id: id.clone(),
            answer,
        }) {
            Ok(Some(OperatorResponse::Done(message))) => {
                self.snapshot.questions.retain(|question| question.id != id);
                format!("{id} {message}")
            }
            Ok(Some(OperatorResponse::Failed(reason))) => reason,
            Ok(_) => String::new(),
            Err(error) => error.to_string(),
        };
    }

    fn draw(&self) {
        let TerminalSize { width, height } = terminal_size();
        let is_pending = |id: &&str| {
            self.snapshot
                .questions
                .iter()
                .any(|question| question.id == *id)
        };
        let selected = self.selected.as_deref().filter(is_pending);

        let body_height = height - 1;
        let mut lines = view::render(
            &self.snapshot,
            TerminalSize {
                width,
                height: body_height,
            },
            selected,
        );
        lines.resize(body_height, Line::plain(""));
        lines.push(Line::heading(self.footer(selected.is_some(), width)));

        let mut screen = String::new();
        for (row, Line { text, style }) in (1..).zip(&lines) {
            // This moves the cursor to the start of the row, and writes the text in its style.
            screen += &format!("\x1b[{row};1H\x1b[{}m{text}\x1b[0m", sgr_parameters(*style));
            // The rest of the row is erased, unless the text fills the row. Erasing would then
            // remove its last character.
            if text.len() < width {
                screen += "\x1b[K";
            }
        }
        print(io::stdout(), &screen);
    }

    /// Returns the bottom line: the reason that is being typed, the last outcome, or the keys that
    /// can be used.
    fn footer(&self, has_selection: bool, width: usize) -> String {
        let text = match &self.reason {
            Some(typed) => format!("reason, then Enter: {}", String::from_utf8_lossy(typed)),
            None if !self.status_message.is_empty() => self.status_message.clone(),
            None if has_selection => "o once  a always  n no  Tab next".into(),
            None if !self.snapshot.questions.is_empty() => "Tab picks a question  q quits".into(),
            None => "q quits".into(),
        };
        let mut footer = escape_to_ascii(&text);
        // While the user is typing, the end of a long line is the part to show.
        if self.reason.is_some() {
            footer.drain(..footer.len().saturating_sub(width));
        }
        footer.truncate(width);
        footer
    }
}

/// Returns the parameters of the SGR (select graphic rendition) control sequence for a style.
fn sgr_parameters(style: LineStyle) -> &'static str {
    const NORMAL: &str = "0";
    const BOLD: &str = "1";
    const REVERSE: &str = "7";
    const BOLD_YELLOW: &str = "1;33";
    match style {
        LineStyle::Plain => NORMAL,
        LineStyle::Heading => BOLD,
        LineStyle::Urgent
            if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) =>
        {
            REVERSE
        }
        LineStyle::Urgent => BOLD_YELLOW,
    }
}
