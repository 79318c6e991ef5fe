//! `weir top`: a live view of one supervisor, from which its questions can be answered.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use weir_advisor::{Answer, Call, Line, Outcome, Snapshot, Tone, view};
use weir_text::plain;

use crate::supervisor::operator::client::{Remote, Whereabouts};
use crate::terminal::{Screen, edit, size};
use crate::{Failure, print};

const REFRESH: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(after_help = "\
Keys: Tab or an arrow picks a question; o allows it once, a always, n refuses it; q quits.

Example:
  weir run --ask -- claude     # in one terminal
  weir top                     # in another")]
pub(crate) struct Args {
    /// The start of a supervisor's or a sandbox's id [default: the only one that runs]
    id: Option<String>,
    /// Print the view once, in full, as is done when the output is no terminal
    #[arg(long)]
    once: bool,
    /// Print what the view is made from, once, as JSON
    #[arg(long, conflicts_with = "once")]
    json: bool,
    /// Print what /metrics would serve, once. This needs no --admin
    #[arg(long, conflicts_with_all = ["once", "json"])]
    metrics: bool,
    #[command(flatten)]
    whereabouts: Whereabouts,
}

struct Top {
    remote: Remote,
    snapshot: Snapshot,
    /// Only a key picks a question, so that an answer never lands on one that has taken another's place.
    selected: Option<String>,
    /// The reason that is being typed.
    reason: Option<Vec<u8>>,
    /// What came of the last answer.
    outcome: String,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        let (remote, snapshot) = self.choose()?;
        if self.metrics {
            if let Outcome::Metrics(page) = remote.expect(&Call::Metrics)? {
                print(io::stdout(), &page);
            }
        } else if self.json {
            print(io::stdout(), &format!("{}\n", serde_json::json!(snapshot)));
        } else if self.once || !io::stdin().is_terminal() || !io::stdout().is_terminal() {
            let lines = view(&snapshot, (size().0, usize::MAX), None);
            print(io::stdout(), &lines.into_iter().map(|line| line.text + "\n").collect::<String>());
        } else {
            let runtime = crate::runtime::runtime()?;
            let top = Top { remote, snapshot, selected: None, reason: None, outcome: String::new() };
            let ending = runtime.block_on(top.run());
            // A read of the keyboard is still under way.
            runtime.shutdown_background();
            ending.map_err(Failure::to("show the view"))?.inspect(|ending| crate::note(ending));
        }
        Ok(ExitCode::SUCCESS)
    }

    fn choose(&self) -> Result<(Remote, Snapshot), Failure> {
        let mut found = self.whereabouts.snapshots(self.id.as_deref().unwrap_or_default())?;
        if found.len() > 1 {
            let rows =
                found.iter().map(|(remote, snapshot)| format!("\n  {}  {}", remote.id, plain(&snapshot.command)));
            return Err(Failure::new(format!("name one of these, as in `weir top ID`:{}", rows.collect::<String>())));
        }
        found.pop().ok_or_else(|| match &self.id {
            Some(id) => Failure::new(format_args!("no running supervisor's id starts with {}", plain(id))),
            None => Failure::new(
                "no supervisor is running; start `weir run` or `weir proxy` first, or give its --state-dir",
            ),
        })
    }
}

impl Top {
    /// Gives the reason, if it was not the user who ended it.
    async fn run(mut self) -> io::Result<Option<String>> {
        let [resized, terminated, interrupted] =
            [SignalKind::window_change(), SignalKind::terminate(), SignalKind::interrupt()].map(signal);
        let (mut resized, mut terminated, mut interrupted) = (resized?, terminated?, interrupted?);
        let (_screen, mut keyboard, mut keys) = (Screen::enter()?, tokio::io::stdin(), [0; 256]);
        let mut ticks = tokio::time::interval(REFRESH);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                read = keyboard.read(&mut keys) => if !self.press(&keys[..read?]) { return Ok(None) },
                _ = ticks.tick() => match self.remote.call(&Call::Status) {
                    Ok(Some(Outcome::Status(snapshot))) => self.snapshot = *snapshot,
                    Ok(None) => return Ok(Some(format!("supervisor {} has ended", self.remote.id))),
                    Ok(Some(Outcome::Failed(why))) => self.outcome = why,
                    Ok(Some(_)) => {}
                    Err(error) => self.outcome = format!("the supervisor does not answer: {error}"),
                },
                _ = resized.recv() => {}
                _ = terminated.recv() => return Ok(None),
                _ = interrupted.recv() => return Ok(None),
            }
            self.draw();
        }
    }

    /// Whether to go on.
    fn press(&mut self, keys: &[u8]) -> bool {
        self.outcome.clear();
        match keys {
            [] => return false,
            b"\x1b" => (self.selected, self.reason) = (None, None),
            b"\x1b[A" | b"\x1bOA" | b"\x1b[B" | b"\x1bOB" if self.reason.is_none() => self.step(keys.ends_with(b"B")),
            [0x1b, ..] => {}
            _ => return keys.iter().all(|key| self.key(*key)),
        }
        true
    }

    fn key(&mut self, key: u8) -> bool {
        match (key, &mut self.reason) {
            (3, _) | (b'q', None) => return false,
            (b'\r' | b'\n', Some(typed)) => {
                let reason = String::from_utf8_lossy(typed).into_owned();
                self.answer(Answer::No(reason));
            }
            (_, Some(typed)) => edit(typed, key),
            (b'\t' | b'j' | b'k', None) => self.step(key != b'k'),
            (b'o', None) => self.answer(Answer::Once),
            (b'a', None) => self.answer(Answer::Always),
            (b'n', None) if self.selected.is_some() => self.reason = Some(Vec::new()),
            _ => {}
        }
        true
    }

    fn step(&mut self, forward: bool) {
        let ids: Vec<_> = self.snapshot.questions.iter().map(|question| &question.id).collect();
        let place = ids.iter().position(|id| Some(*id) == self.selected.as_ref());
        let next = place.map_or(0, |place| (place + if forward { 1 } else { ids.len() - 1 }) % ids.len());
        self.selected = ids.get(next).map(ToString::to_string);
    }

    fn answer(&mut self, answer: Answer) {
        self.reason = None;
        let Some(id) = self.selected.take() else { return };
        self.outcome = match self.remote.call(&Call::Answer { id: id.clone(), answer }) {
            Ok(Some(Outcome::Done(what))) => {
                self.snapshot.questions.retain(|question| question.id != id);
                format!("{id} {what}")
            }
            Ok(Some(Outcome::Failed(why))) => why,
            Ok(_) => String::new(),
            Err(error) => error.to_string(),
        };
    }

    fn draw(&self) {
        let (width, height) = size();
        let selected =
            self.selected.as_deref().filter(|id| self.snapshot.questions.iter().any(|asked| asked.id == *id));
        let mut footer = plain(&match &self.reason {
            Some(typed) => format!("reason, then Enter: {}", String::from_utf8_lossy(typed)),
            None if !self.outcome.is_empty() => self.outcome.clone(),
            None if selected.is_some() => "o once  a always  n no  Tab next".into(),
            None if !self.snapshot.questions.is_empty() => "Tab picks a question  q quits".into(),
            None => "q quits".into(),
        });
        if self.reason.is_some() {
            footer.drain(..footer.len().saturating_sub(width));
        }
        footer.truncate(width);

        let mut lines = view(&self.snapshot, (width, height - 1), selected);
        lines.resize(height - 1, Line { text: String::new(), tone: Tone::Plain });
        lines.push(Line { text: footer, tone: Tone::Heading });
        let urgent = if std::env::var_os("NO_COLOR").is_some_and(|set| !set.is_empty()) { "7" } else { "1;33" };
        let drawn = lines.iter().zip(1..).map(|(Line { text, tone }, row)| {
            let style = match tone {
                Tone::Plain => "0",
                Tone::Heading => "1",
                Tone::Urgent => urgent,
            };
            // Erasing after a line that fills its row would take its last character too.
            format!("\x1b[{row};1H\x1b[{style}m{text}\x1b[0m{}", if text.len() < width { "\x1b[K" } else { "" })
        });
        print(io::stdout(), &drawn.collect::<String>());
    }
}
