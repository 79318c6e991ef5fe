//! `weir top`: a live view of one supervisor, from which its questions can be answered.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use weir_advisor::{Answer, Line, OperatorRequest, OperatorResponse, StatusSnapshot, Tone, view};
use weir_daemon::operator::SupervisorClient;
use weir_text::escape_to_ascii;

use crate::args::SupervisorSelector;
use crate::error::CliError;
use crate::output::print;
use crate::terminal::{AlternateScreen, edit_line, terminal_size};

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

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
    whereabouts: SupervisorSelector,
}

struct Top {
    client: SupervisorClient,
    snapshot: StatusSnapshot,
    /// Only a key picks a question, so that an answer never lands on one that has taken another's place.
    selected: Option<String>,
    /// The reason that is being typed.
    reason: Option<Vec<u8>>,
    /// What came of the last answer.
    status_message: String,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let (client, snapshot) = self.select_supervisor()?;
        if self.metrics {
            if let OperatorResponse::Metrics(page) = client.call_checked(&OperatorRequest::Metrics)? {
                print(io::stdout(), &page);
            }
        } else if self.json {
            print(io::stdout(), &format!("{}\n", serde_json::json!(snapshot)));
        } else if self.once || !io::stdin().is_terminal() || !io::stdout().is_terminal() {
            let lines = view(&snapshot, (terminal_size().0, usize::MAX), None);
            print(io::stdout(), &lines.into_iter().map(|line| line.text + "\n").collect::<String>());
        } else {
            let runtime = weir_daemon::runtime::new_runtime()?;
            let top = Top { client, snapshot, selected: None, reason: None, status_message: String::new() };
            let exit_reason = runtime.block_on(top.run());
            // A read of the keyboard is still under way.
            runtime.shutdown_background();
            exit_reason
                .map_err(CliError::cannot("show the view"))?
                .inspect(|exit_reason| crate::output::note(exit_reason));
        }
        Ok(ExitCode::SUCCESS)
    }

    fn select_supervisor(&self) -> Result<(SupervisorClient, StatusSnapshot), CliError> {
        let mut found = self.whereabouts.snapshots(self.id.as_deref().unwrap_or_default())?;
        if found.len() > 1 {
            let rows = found
                .iter()
                .map(|(client, snapshot)| format!("\n  {}  {}", client.id, escape_to_ascii(&snapshot.command)));
            return Err(CliError::new(format!("name one of these, as in `weir top ID`:{}", rows.collect::<String>())));
        }
        found.pop().ok_or_else(|| match &self.id {
            Some(id) => CliError::new(format_args!("no running supervisor's id starts with {}", escape_to_ascii(id))),
            None => CliError::new(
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
        let (_screen, mut keyboard, mut keys) = (AlternateScreen::enter()?, tokio::io::stdin(), [0; 256]);
        let mut ticks = tokio::time::interval(REFRESH_INTERVAL);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                read = keyboard.read(&mut keys) => if !self.handle_input(&keys[..read?]) { return Ok(None) },
                _ = ticks.tick() => match self.client.call(&OperatorRequest::Status) {
                    Ok(Some(OperatorResponse::Status(snapshot))) => self.snapshot = *snapshot,
                    Ok(None) => return Ok(Some(format!("supervisor {} has ended", self.client.id))),
                    Ok(Some(OperatorResponse::Failed(why))) => self.status_message = why,
                    Ok(Some(_)) => {}
                    Err(error) => self.status_message = format!("the supervisor does not answer: {error}"),
                },
                _ = resized.recv() => {}
                _ = terminated.recv() => return Ok(None),
                _ = interrupted.recv() => return Ok(None),
            }
            self.draw();
        }
    }

    /// Whether to go on.
    fn handle_input(&mut self, keys: &[u8]) -> bool {
        self.status_message.clear();
        match keys {
            [] => return false,
            b"\x1b" => (self.selected, self.reason) = (None, None),
            b"\x1b[A" | b"\x1bOA" | b"\x1b[B" | b"\x1bOB" if self.reason.is_none() => {
                self.move_selection(keys.ends_with(b"B"))
            }
            [0x1b, ..] => {}
            _ => return keys.iter().all(|key| self.handle_key(*key)),
        }
        true
    }

    fn handle_key(&mut self, key: u8) -> bool {
        match (key, &mut self.reason) {
            (3, _) | (b'q', None) => return false,
            (b'\r' | b'\n', Some(typed)) => {
                let reason = String::from_utf8_lossy(typed).into_owned();
                self.answer(Answer::No(reason));
            }
            (_, Some(typed)) => edit_line(typed, key),
            (b'\t' | b'j' | b'k', None) => self.move_selection(key != b'k'),
            (b'o', None) => self.answer(Answer::Once),
            (b'a', None) => self.answer(Answer::Always),
            (b'n', None) if self.selected.is_some() => self.reason = Some(Vec::new()),
            _ => {}
        }
        true
    }

    fn move_selection(&mut self, forward: bool) {
        let ids: Vec<_> = self.snapshot.questions.iter().map(|question| &question.id).collect();
        let index = ids.iter().position(|id| Some(*id) == self.selected.as_ref());
        let next = index.map_or(0, |index| (index + if forward { 1 } else { ids.len() - 1 }) % ids.len());
        self.selected = ids.get(next).map(ToString::to_string);
    }

    fn answer(&mut self, answer: Answer) {
        self.reason = None;
        let Some(id) = self.selected.take() else { return };
        self.status_message = match self.client.call(&OperatorRequest::Answer { id: id.clone(), answer }) {
            Ok(Some(OperatorResponse::Done(what))) => {
                self.snapshot.questions.retain(|question| question.id != id);
                format!("{id} {what}")
            }
            Ok(Some(OperatorResponse::Failed(why))) => why,
            Ok(_) => String::new(),
            Err(error) => error.to_string(),
        };
    }

    fn draw(&self) {
        let (width, height) = terminal_size();
        let selected =
            self.selected.as_deref().filter(|id| self.snapshot.questions.iter().any(|asked| asked.id == *id));
        let mut footer = escape_to_ascii(&match &self.reason {
            Some(typed) => format!("reason, then Enter: {}", String::from_utf8_lossy(typed)),
            None if !self.status_message.is_empty() => self.status_message.clone(),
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
