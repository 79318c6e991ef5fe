//! This module shows the questions of `weir run --ask` on the terminal that the sandbox is using,
//! and reads the answers.
//!
//! The sandbox must not be able to fake a question or an answer. So its output is paused and it
//! gets no input while a question is on the screen, and each question carries a random mark that
//! the sandbox never sees. The sandbox may also have sent the terminal queries, whose replies
//! arrive as if they were typed. So an answer must repeat a random code that is generated only
//! after the sandbox has lost the terminal.

use std::collections::HashSet;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};
use tokio::runtime::Handle;
use weir_advisor::{Advisor, Answer, Question};
use weir_native::Console;
use weir_text::escape_to_ascii;

use crate::error::CliError;
use crate::output::{note, print};
use crate::terminal::{ESCAPE, edit_line, terminal_size, wrap_text};

/// How often the question on the screen is checked for an answer from elsewhere.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The number of invalid answers after which a question is left for `weir top` or `weir answer`.
const MAX_ATTEMPTS: usize = 3;
const MARK_LETTERS: usize = 5;
const INPUT_PROMPT: &str = "> ";

/// The control sequences that undo anything with which the sandbox could hide or misplace the
/// question.
const RESET_TERMINAL: &str = concat!(
    "\x18\x1b\\",                // End any unfinished control sequence or string.
    "\x1b[?2026l",               // Turn off synchronised output.
    "\x1b7\x1b[?69l\x1b[r\x1b8", // Clear the margins, without moving the cursor.
    "\x1b[4l\x1b[?7h",           // Turn off insert mode, and turn on line wrapping.
    "\x1b[0m",                   // Reset the colours.
    "\x1b(B\x0f",                // Select the ASCII character set.
    "\x1b[?25h",                 // Show the cursor.
    "\x1b[>0u",                  // Push the standard encoding of keys.
);
/// The control sequence that restores the sandbox's encoding of keys.
const RESTORE_TERMINAL: &str = "\x1b[<u";
const ERASE_TO_END_OF_SCREEN: &str = "\x1b[J";
const ERASE_TO_END_OF_LINE: &str = "\x1b[K";
const BOLD: &str = "\x1b[1m";
const NORMAL: &str = "\x1b[0m";

/// Shows each pending question to the person who started the run.
pub(crate) struct Prompter {
    /// Random letters that are shown before the sandbox starts, and then on every genuine question.
    mark: String,
}

impl Prompter {
    /// Generates the mark and tells the user how to answer. `has_console` says that weir can take
    /// over the terminal.
    pub(crate) fn prepare(has_console: bool) -> Result<Self, CliError> {
        let letters =
            random_bytes::<MARK_LETTERS>().map_err(CliError::cannot("draw a random number"))?;
        let mark: String = letters
            .iter()
            .map(|byte| char::from(b'A' + byte % 26))
            .collect();

        note("--ask holds each request that no rule allows, until you answer");
        if has_console
            && io::stdin().is_terminal()
            && io::stdout().is_terminal()
            && io::stderr().is_terminal()
        {
            note(format_args!(
                "questions on this terminal carry the mark [{mark}]; any other is the \
                 sandbox's"
            ));
        } else {
            note("answer from another terminal, with `weir top` or `weir answer`");
        }
        Ok(Self { mark })
    }

    /// Shows the questions one at a time, oldest first. It never returns.
    pub(crate) async fn serve(&self, advisor: &Arc<Advisor>) -> ! {
        let mut changes = advisor.changes();
        let mut seen = HashSet::new();
        loop {
            let waiting = advisor.questions();
            seen.retain(|id| waiting.iter().any(|question| question.id == *id));
            let Some(question) = waiting
                .into_iter()
                .find(|question| seen.insert(question.id.clone()))
            else {
                let _ = changes.changed().await;
                continue;
            };
            let prompt = Prompt {
                advisor: Arc::clone(advisor),
                runtime: Handle::current(),
                mark: self.mark.clone(),
                question,
            };
            let result = tokio::task::spawn_blocking(move || prompt.run()).await;
            let ended_normally = result.is_ok_and(|prompt_result| prompt_result.is_ok());
            // Ctrl-C ends a prompt with an error. It is meant for the command, so the other pending
            // questions are skipped.
            if !ended_normally {
                seen.extend(advisor.questions().into_iter().map(|question| question.id));
            }
        }
    }
}

/// One question on the terminal. Its methods block, so it runs on a thread of its own.
struct Prompt {
    advisor: Arc<Advisor>,
    runtime: Handle,
    mark: String,
    question: Question,
}

impl Prompt {
    /// Takes over the terminal, shows the question, reads the answer, and gives the terminal back.
    fn run(&self) -> io::Result<()> {
        let Question {
            id, request: asked, ..
        } = &self.question;
        let Some(console) = Console::acquire() else {
            let newline = if io::stderr().is_terminal() {
                "\r\n"
            } else {
                "\n"
            };
            print(
                io::stderr(),
                &format!("weir: holding {asked}; see `weir answer` (question {id}){newline}"),
            );
            return Ok(());
        };

        console.write(&format!(
            "{RESET_TERMINAL}\r\n{ERASE_TO_END_OF_SCREEN}{BOLD}"
        ));
        write_wrapped(
            &console,
            &format!("weir asks [{}]: allow {asked}?", self.mark),
        );
        console.write(NORMAL);
        for line in self.question.details() {
            write_wrapped(&console, &format!("  {line}"));
        }

        let result = self.read_answer(&console);
        let message = match &result {
            Ok(Some(message)) => message.clone(),
            Ok(None) | Err(_) => format!("question {id} is left to `weir top` or `weir answer`"),
        };
        console.write("\r\n");
        write_wrapped(&console, &format!("weir: {message}"));
        console.write(RESTORE_TERMINAL);
        result?;
        Ok(())
    }

    /// Reads and applies an answer. Returns a message about the outcome, or `None` if the question
    /// is still pending.
    fn read_answer(&self, console: &Console) -> io::Result<Option<String>> {
        for _ in 0..MAX_ATTEMPTS {
            let code = format!("{:04}", u32::from_le_bytes(random_bytes()?) % 10_000);
            let instructions = format!(
                "Type o{code} for once, a{code} for always, or n{code} and a reason, then \
                 Enter."
            );
            write_wrapped(console, &instructions);
            let Some(line) = self.read_line(console)? else {
                return Ok(Some(
                    "that was answered elsewhere, or has stopped waiting".into(),
                ));
            };

            let error_message = match parse_answer(&line, &code) {
                None => "that is none of the three".into(),
                Some(answer) => match self
                    .runtime
                    .block_on(self.advisor.answer(&self.question.id, answer))
                {
                    Ok(message) => return Ok(Some(message)),
                    Err(error) => error.to_string(),
                },
            };
            console.write("\r\n");
            for line in error_message.lines() {
                write_wrapped(console, &format!("weir: {line}"));
            }
        }
        Ok(None)
    }

    /// Reads one line that is not blank, echoing it as it is typed. Returns `None` if the question
    /// goes away first.
    fn read_line(&self, console: &Console) -> io::Result<Option<String>> {
        let mut typed = Vec::new();
        console.write(INPUT_PROMPT);
        while self
            .advisor
            .questions()
            .iter()
            .any(|question| question.id == self.question.id)
        {
            // A terminal's replies to queries start with an escape, and nothing that is typed here
            // needs one.
            let keys = console.read(POLL_INTERVAL)?;
            if keys.is_empty() || keys.contains(&ESCAPE) {
                continue;
            }
            let enter = keys.iter().position(|key| matches!(key, b'\r' | b'\n'));
            for key in &keys[..enter.unwrap_or(keys.len())] {
                edit_line(&mut typed, *key);
            }

            // Only the end of a long line is shown, with one column left for the cursor.
            let line = String::from_utf8_lossy(&typed);
            let escaped = escape_to_ascii(&line);
            let max_columns = terminal_size().width.saturating_sub(INPUT_PROMPT.len() + 1);
            let visible = &escaped[escaped.len().saturating_sub(max_columns)..];
            console.write(&format!("\r{INPUT_PROMPT}{visible}{ERASE_TO_END_OF_LINE}"));
            if enter.is_some() && !line.trim().is_empty() {
                return Ok(Some(line.into_owned()));
            }
        }
        Ok(None)
    }
}

fn write_wrapped(console: &Console, text: &str) {
    for line in wrap_text(text, terminal_size().width) {
        console.write(&format!("{line}\r\n"));
    }
}

/// Parses `oCODE` (once), `aCODE` (always) or `nCODE REASON` (no). Returns `None` for anything
/// else.
fn parse_answer(line: &str, code: &str) -> Option<Answer> {
    let (word, reason) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
    match (word.strip_suffix(code)?, reason.trim()) {
        ("o", "") => Some(Answer::Once),
        ("a", "") => Some(Answer::Always),
        ("n", reason) => Some(Answer::No(reason.into())),
        _ => None,
    }
}

fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}
