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
use weir_sandbox::Console;
use weir_text::plain;

use crate::terminal::{edit, size};
use crate::{Failure, note, print};

/// How often a question on the screen is checked for having been answered elsewhere.
const GLANCE: Duration = Duration::from_millis(100);
/// Wrong codes after which a question is left to other terminals.
const TRIES: usize = 3;

/// Ends any sequence that the sandbox left open, and undoes what could hide or misplace text: synchronised output,
/// margins, insert mode, colours, other character sets, a hidden cursor and other encodings of keys.
const TAKE_OVER: &str =
    "\x18\x1b\\\x1b[?2026l\x1b7\x1b[?69l\x1b[r\x1b8\x1b[4l\x1b[?7h\x1b[0m\x1b(B\x0f\x1b[?25h\x1b[>0u";
const HAND_BACK: &str = "\x1b[<u";

/// Puts questions to the person who started the run.
pub(crate) struct Asker {
    /// Shown before the sandbox starts, and then on every real question. The sandbox never learns it.
    mark: String,
}

impl Asker {
    /// `has_console` says that the sandbox's terminal can be taken from it.
    pub(crate) fn prepare(has_console: bool) -> Result<Self, Failure> {
        let letters = random::<5>().map_err(Failure::to("draw a random number"))?;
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
            let turn =
                Turn { advisor: Arc::clone(advisor), runtime: Handle::current(), mark: self.mark.clone(), question };
            // Ctrl-C is for the command, and must not be met with the next question.
            if !matches!(tokio::task::spawn_blocking(move || turn.take()).await, Ok(Ok(()))) {
                seen.extend(advisor.questions().into_iter().map(|question| question.id));
            }
        }
    }
}

struct Turn {
    advisor: Arc<Advisor>,
    runtime: Handle,
    mark: String,
    question: Question,
}

impl Turn {
    fn take(&self) -> io::Result<()> {
        let Question { id, asked, .. } = &self.question;
        let Some(console) = Console::take() else {
            let end = if io::stderr().is_terminal() { "\r\n" } else { "\n" };
            print(io::stderr(), &format!("weir: holding {asked}; see `weir answer` (question {id}){end}"));
            return Ok(());
        };
        console.write(&format!("{TAKE_OVER}\r\n\x1b[J\x1b[1m"));
        say(&console, &format!("weir asks [{}]: allow {asked}?", self.mark));
        console.write("\x1b[0m");
        self.question.details().iter().for_each(|line| say(&console, &format!("  {line}")));
        let ending = self.converse(&console);
        let left = format!("question {id} is left to `weir top` or `weir answer`");
        console.write("\r\n");
        say(&console, &format!("weir: {}", ending.as_ref().ok().and_then(Option::as_ref).unwrap_or(&left)));
        console.write(HAND_BACK);
        ending.map(drop)
    }

    /// What came of it, or `None` if it still waits.
    fn converse(&self, console: &Console) -> io::Result<Option<String>> {
        for _ in 0..TRIES {
            let code = format!("{:04}", u32::from_le_bytes(random()?) % 10_000);
            say(console, &format!("Type o{code} for once, a{code} for always, or n{code} and a reason, then Enter."));
            let Some(line) = self.line(console)? else {
                return Ok(Some("that was answered elsewhere, or has stopped waiting".into()));
            };
            let complaint = match parse(&line, &code) {
                None => "that is none of the three".into(),
                Some(answer) => match self.runtime.block_on(self.advisor.answer(&self.question.id, answer)) {
                    Ok(done) => return Ok(Some(done)),
                    Err(why) => why,
                },
            };
            console.write("\r\n");
            complaint.lines().for_each(|line| say(console, &format!("weir: {line}")));
        }
        Ok(None)
    }

    /// `None` if the question goes away first.
    fn line(&self, console: &Console) -> io::Result<Option<String>> {
        let mut typed = Vec::new();
        console.write("> ");
        while self.advisor.questions().iter().any(|question| question.id == self.question.id) {
            // A terminal's replies start with an escape, and nothing that is typed here needs one.
            let keys = console.read(GLANCE)?;
            if keys.is_empty() || keys.contains(&0x1b) {
                continue;
            }
            let end = keys.iter().position(|key| matches!(key, b'\r' | b'\n'));
            keys[..end.unwrap_or(keys.len())].iter().for_each(|key| edit(&mut typed, *key));
            let line = String::from_utf8_lossy(&typed);
            let shown = plain(&line);
            console.write(&format!("\r> {}\x1b[K", &shown[shown.len().saturating_sub(size().0.saturating_sub(3))..]));
            if end.is_some() && !line.trim().is_empty() {
                return Ok(Some(line.into_owned()));
            }
        }
        Ok(None)
    }
}

fn say(console: &Console, text: &str) {
    wrapped(text, size().0).iter().for_each(|line| console.write(&format!("{line}\r\n")));
}

fn parse(line: &str, code: &str) -> Option<Answer> {
    let (word, reason) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
    match (word.strip_suffix(code)?, reason.trim()) {
        ("o", "") => Some(Answer::Once),
        ("a", "") => Some(Answer::Always),
        ("n", reason) => Some(Answer::No(reason.into())),
        _ => None,
    }
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}
