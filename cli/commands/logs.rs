//! This module implements `weir logs`, which filters an audit log and prints one line for each
//! event.
//!
//! The log is either a local file, which is followed through its rotations, or the logs that a
//! gateway has collected.

mod reader;

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_json::json;
use weir_audit::{AuditEvent, RotatedFiles};
use weir_daemon::paths::gateway_file;
use weir_limits::Limits;
use weir_limits::reload::{LOG_LINE_BYTES, LOG_TAIL, POLL};

use self::reader::LogReader;
use super::fleet::logs::{LogCursor, ReadMode};
use super::fleet::{self, GatewayConnection, WorkspaceArg};
use crate::error::CliError;
use crate::output::{CheckedWriter, has_failed, note};

/// The arguments of `weir logs`.
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir run --audit-log /tmp/audit.jsonl --allow pypi.org -- pip download six
  weir logs --follow --denied /tmp/audit.jsonl")]
pub(crate) struct Args {
    /// The file that --audit-log writes. Its rotated files are read first [default: the fleet's
    /// logs, if WEIR_GATEWAY is set]
    #[arg(value_name = "FILE", required = gateway_file().is_none())]
    #[arg(conflicts_with_all = ["sandbox", "workspace"])]
    file: Option<PathBuf>,
    /// Show only the events that this sandbox has sent to the gateway
    #[arg(long, value_name = "NAME")]
    sandbox: Option<String>,
    #[command(flatten)]
    within: WorkspaceArg,
    /// Keep printing events as they are written
    #[arg(long, short)]
    follow: bool,
    /// Start with the last N events that match
    #[arg(long, short = 'n', value_name = "N")]
    lines: Option<usize>,
    /// Show only denials
    #[arg(long)]
    denied: bool,
    /// Show only traffic to this host or its subdomains
    #[arg(long, value_name = "HOST")]
    host: Option<String>,
    /// Show only traffic from a program with this path or name
    #[arg(long, value_name = "PROGRAM")]
    binary: Option<PathBuf>,
    /// Print the events as the JSON in which they are stored
    #[arg(long)]
    json: bool,
}

impl Args {
    /// Prints the matching events, and with `--follow` keeps doing so until it is interrupted.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let limits = Limits::default();
        limits
            .check(LOG_TAIL, self.lines.unwrap_or(0))
            .map_err(CliError::cannot("print so many lines"))?;
        let Some(file) = &self.file else {
            return fleet::run(async |gateway| self.print_fleet(gateway).await);
        };

        match self.print_file(
            file,
            &limits,
            &mut BufWriter::new(CheckedWriter(io::stdout())),
        ) {
            // An error from writing the output is not reported here, since `output` has already
            // dealt with it.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe && !has_failed() => Err(
                CliError::cannot(format!("read the audit log {}", file.display()))(error),
            ),
            _ => Ok(ExitCode::SUCCESS),
        }
    }

    /// Prints the events in the rotated files of `path`, oldest first, and then those in `path`
    /// itself.
    fn print_file(&self, path: &Path, limits: &Limits, out: &mut impl Write) -> io::Result<()> {
        let mut current = LogReader::open(path)?;
        let RotatedFiles {
            changes,
            rotated,
            untrusted,
        } = RotatedFiles::find(path);
        if let Some(untrusted) = untrusted {
            let untrusted = untrusted.display();
            note(format_args!(
                "{untrusted} is left out, as a sandbox could have written it; \
                 name it to read it"
            ));
        }

        let mut older: Vec<_> = changes
            .iter()
            .chain(&rotated)
            .filter_map(|path| LogReader::open(path).ok())
            .collect();
        let mut tail = VecDeque::new();
        for reader in older.iter_mut().chain([&mut current]) {
            while let Some(line) = self.next_event(reader, limits)? {
                match self.lines {
                    Some(max_lines) => push_bounded(&mut tail, line, max_lines),
                    None => writeln!(out, "{line}")?,
                }
            }
        }
        for line in tail {
            writeln!(out, "{line}")?;
        }
        out.flush()?;

        if self.follow {
            return self.follow_file(current, path, limits, out);
        }
        // Only a named pipe is suspicious when empty. A pipe from the shell has had a writer, which
        // may have sent nothing.
        let is_named_pipe = path
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.file_type().is_fifo());
        if is_named_pipe && current.line_number() == 0 {
            return Err(io::Error::other(
                "it is a pipe that nothing writes to; --follow waits for a writer",
            ));
        }
        Ok(())
    }

    /// Prints new events as they are written, moving to the next file at each rotation. It returns
    /// only on an error.
    fn follow_file(
        &self,
        mut reader: LogReader,
        path: &Path,
        limits: &Limits,
        out: &mut impl Write,
    ) -> io::Result<()> {
        loop {
            std::thread::sleep(limits.time(POLL));
            reader.recover_from_truncation(path)?;
            // The successor is found before the read, so that events written just before a rotation
            // are not missed.
            let successor = reader.successor(path);
            while let Some(line) = self.next_event(&mut reader, limits)? {
                writeln!(out, "{line}")?;
            }
            out.flush()?;
            if let Some(successor) = successor {
                reader = successor;
            }
        }
    }

    /// Returns the next matching event in a file, formatted for printing. Invalid lines are
    /// reported and skipped.
    fn next_event(&self, reader: &mut LogReader, limits: &Limits) -> io::Result<Option<String>> {
        while let Some(line) = reader.next_line(limits)? {
            let problem = match limits.check(LOG_LINE_BYTES, line.len()) {
                Err(exceeded) => exceeded.to_string(),
                Ok(()) => match AuditEvent::parse(&line) {
                    Some(event) if !self.matches(&event) => continue,
                    Some(_) if self.json => return Ok(Some(escape_json_line(&line))),
                    Some(event) => return Ok(Some(event.to_string())),
                    None => "it is not an OCSF event".into(),
                },
            };
            if !line.trim_ascii().is_empty() {
                note(format_args!(
                    "{}:{}: skipped: {problem}",
                    reader.path().display(),
                    reader.line_number()
                ));
            }
        }
        Ok(None)
    }

    /// Prints the events that the gateway has collected. It stops early if standard output is
    /// closed.
    async fn print_fleet(&self, gateway: &GatewayConnection) -> Result<(), CliError> {
        // The gateway can skip to the last lines only if every line will be printed.
        let is_filtered = self.denied || self.host.is_some() || self.binary.is_some();
        let gateway_tail = if is_filtered {
            None
        } else {
            self.lines.and_then(|lines| u32::try_from(lines).ok())
        };
        let mut cursor =
            LogCursor::new(gateway, &self.within, self.sandbox.as_deref(), gateway_tail).await?;

        let print_line = |line: String| writeln!(CheckedWriter(io::stdout()), "{line}").is_ok();
        let print_event = |sandbox: &str, line: &[u8]| {
            self.format_fleet_event(sandbox, line)
                .is_none_or(print_line)
        };
        let mut is_output_open = match self.lines {
            None => cursor.read(ReadMode::Backlog, print_event).await?,
            Some(max_lines) => {
                let mut tail = VecDeque::new();
                let keep_event = |sandbox: &str, line: &[u8]| {
                    if let Some(line) = self.format_fleet_event(sandbox, line) {
                        push_bounded(&mut tail, line, max_lines);
                    }
                    true
                };
                cursor.read(ReadMode::Backlog, keep_event).await?;
                tail.into_iter().all(print_line)
            }
        };
        while self.follow && is_output_open {
            is_output_open = cursor.read(ReadMode::Follow, print_event).await?;
        }
        Ok(())
    }

    /// Formats one line of a sandbox's log for printing, or returns `None` if it is filtered out or
    /// invalid.
    fn format_fleet_event(&self, sandbox: &str, line: &[u8]) -> Option<String> {
        let Some(event) = AuditEvent::parse(line) else {
            note(format_args!(
                "{sandbox}: skipped a line that is not an OCSF event"
            ));
            return None;
        };
        if !self.matches(&event) {
            None
        } else if self.json {
            Some(format!(
                "{{\"sandbox\":{},\"event\":{}}}",
                json!(sandbox),
                escape_json_line(line)
            ))
        } else {
            Some(format!("{sandbox} {event}"))
        }
    }

    /// Returns whether an event passes the `--denied`, `--host` and `--binary` filters.
    fn matches(&self, event: &AuditEvent) -> bool {
        let is_under_domain = |domain: &String| {
            let prefix = event
                .host()
                .and_then(|host| host.strip_suffix(&domain.to_ascii_lowercase()));
            prefix.is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
        };
        let is_from = |binary: &PathBuf| {
            event
                .program()
                .is_some_and(|program| Path::new(program).ends_with(binary))
        };
        (!self.denied || event.is_denial())
            && self.host.as_ref().is_none_or(is_under_domain)
            && self.binary.as_ref().is_none_or(is_from)
    }
}

/// Appends a line, and drops the oldest one if there are then more than `max_lines`.
fn push_bounded(tail: &mut VecDeque<String>, line: String, max_lines: usize) {
    tail.push_back(line);
    if tail.len() > max_lines {
        tail.pop_front();
    }
}

/// Escapes the control characters from U+007F up, which JSON leaves unescaped and some terminals
/// act on.
fn escape_json_line(line: &[u8]) -> String {
    let escape = |c: char| {
        if c >= '\u{7f}' && c.is_control() {
            format!("\\u{:04x}", u32::from(c))
        } else {
            c.into()
        }
    };
    String::from_utf8_lossy(line.trim_ascii())
        .chars()
        .map(escape)
        .collect()
}
