//! `weir run --ask`, on its own terminal.
//!
//! The sandbox shares that terminal, so a question is put only while its output is held back and its keys are
//! withheld. It may have left queries behind, whose replies arrive as if typed. So an answer must repeat a code that
//! is drawn only after the sandbox has lost the screen.

use std::collections::HashSet;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};
use tokio::runtime::Handle;
use weir_advisor::{Advisor, Answer, Question, wrapped};
use weir_native::Console;
use weir_text::escape_to_ascii;

use crate::error::CliError;
use crate::output::{note, print};
use crate::terminal::{edit_line, terminal_size};

/// How often a question on the screen is checked for having been answered elsewhere.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Wrong codes after which a question is left to other terminals.
const MAX_ATTEMPTS: usize = 3;

/// Ends any sequence that the sandbox left open, and undoes what could hide or misplace text: synchronised output,
/// margins, insert mode, colours, other character sets, a hidden cursor and other encodings of keys.
const RESET_TERMINAL: &str =
    "\x18\x1b\\\x1b[?2026l\x1b7\x1b[?69l\x1b[r\x1b8\x1b[4l\x1b[?7h\x1b[0m\x1b(B\x0f\x1b[?25h\x1b[>0u";
const RESTORE_TERMINAL: &str = "\x1b[<u";

/// Puts questions to the person who started the run.
pub(crate) struct Prompter {
    /// Shown before the sandbox starts, and then on every real question. The sandbox never learns it.
    mark: String,
}

impl Prompter {
    /// `has_console` says that the sandbox's terminal can be taken from it.
    pub(crate) fn prepare(has_console: bool) -> Result<Self, CliError> {
        let letters = random_bytes::<5>().map_err(CliError::cannot("draw a random number"))?;
        let mark: String = letters.iter().map(|byte| char::from(b'A' + byte % 26)).collect();
        note("--ask holds each request that no rule allows, until you answer");
        if has_console && io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal() {
            note(format_args!("questions on this terminal carry the mark [{mark}]; any other is the sandbox's"));
        } else {
            note("answer from another terminal, with `weir top` or `weir answer`");
        }
        Ok(Self { mark })
    }

    /// One question at a time, the oldest first.
    pub(crate) async fn serve(&self, advisor: &Arc<Advisor>) -> ! {
        let (mut changes, mut seen) = (advisor.changes(), HashSet::new());
        loop {
            let waiting = advisor.questions();
            seen.retain(|id| waiting.iter().any(|question| question.id == *id));
            let Some(question) = waiting.into_iter().find(|question| seen.insert(question.id.clone())) else {
                let _ = changes.changed().await;
                continue;
            };
            let prompt =
                Prompt { advisor: Arc::clone(advisor), runtime: Handle::current(), mark: self.mark.clone(), question };
            // Ctrl-C is for the command, and must not be met with the next question.
            if !matches!(tokio::task::spawn_blocking(move || prompt.run()).await, Ok(Ok(()))) {
                seen.extend(advisor.questions().into_iter().map(|question| question.id));
            }
        }
    }
}

struct Prompt {
    advisor: Arc<Advisor>,
    runtime: Handle,
    mark: String,
    question: Question,
}

impl Prompt {
    fn run(&self) -> io::Result<()> {
        let Question { id, asked, .. } = &self.question;
        let Some(console) = Console::acquire() else {
            let end = if io::stderr().is_terminal() { "\r\n" } else { "\n" };
            print(io::stderr(), &format!("weir: holding {asked}; see `weir answer` (question {id}){end}"));
            return Ok(());
        };
        console.write(&format!("{RESET_TERMINAL}\r\n\x1b[J\x1b[1m"));
        write_wrapped(&console, &format!("weir asks [{}]: allow {asked}?", self.mark));
        console.write("\x1b[0m");
        self.question.details().iter().for_each(|line| write_wrapped(&console, &format!("  {line}")));
        let outcome = self.read_answer(&console);
        let unanswered = format!("question {id} is left to `weir top` or `weir answer`");
        console.write("\r\n");
        write_wrapped(
            &console,
            &format!("weir: {}", outcome.as_ref().ok().and_then(Option::as_ref).unwrap_or(&unanswered)),
        );
        console.write(RESTORE_TERMINAL);
        outcome.map(drop)
    }

    /// What came of it, or `None` if it still waits.
    fn read_answer(&self, console: &Console) -> io::Result<Option<String>> {
        for _ in 0..MAX_ATTEMPTS {
            let code = format!("{:04}", u32::from_le_bytes(random_bytes()?) % 10_000);
            write_wrapped(
                console,
                &format!("Type o{code} for once, a{code} for always, or n{code} and a reason, then Enter."),
            );
            let Some(line) = self.read_line(console)? else {
                return Ok(Some("that was answered elsewhere, or has stopped waiting".into()));
            };
            let error_message = match parse_answer(&line, &code) {
                None => "that is none of the three".into(),
                Some(answer) => match self.runtime.block_on(self.advisor.answer(&self.question.id, answer)) {
                    Ok(message) => return Ok(Some(message)),
                    Err(error) => error,
                },
            };
            console.write("\r\n");
            error_message.lines().for_each(|line| write_wrapped(console, &format!("weir: {line}")));
        }
        Ok(None)
    }

    /// `None` if the question goes away first.
    fn read_line(&self, console: &Console) -> io::Result<Option<String>> {
        let mut typed = Vec::new();
        console.write("> ");
        while self.advisor.questions().iter().any(|question| question.id == self.question.id) {
            // A terminal's replies start with an escape, and nothing that is typed here needs one.
            let keys = console.read(POLL_INTERVAL)?;
            if keys.is_empty() || keys.contains(&0x1b) {
                continue;
            }
            let end = keys.iter().position(|key| matches!(key, b'\r' | b'\n'));
            keys[..end.unwrap_or(keys.len())].iter().for_each(|key| edit_line(&mut typed, *key));
            let line = String::from_utf8_lossy(&typed);
            let shown = escape_to_ascii(&line);
            console.write(&format!(
                "\r> {}\x1b[K",
                &shown[shown.len().saturating_sub(terminal_size().0.saturating_sub(3))..]
            ));
            if end.is_some() && !line.trim().is_empty() {
                return Ok(Some(line.into_owned()));
            }
        }
        Ok(None)
    }
}

fn write_wrapped(console: &Console, text: &str) {
    wrapped(text, terminal_size().0).iter().for_each(|line| console.write(&format!("{line}\r\n")));
}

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
