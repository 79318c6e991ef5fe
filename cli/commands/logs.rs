//! `weir logs`: an audit log in the one-line form, filtered, and followed through its rotations.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rustix::fs::OFlags;
use serde_json::json;
use weir_audit::{AuditEvent, RotatedFiles};
use weir_limits::Limits;
use weir_limits::reload::{LOG_LINE_BYTES, LOG_TAIL, POLL};

use super::fleet::logs::LogCursor;
use super::fleet::{self, GatewayConnection, WorkspaceArg};
use crate::error::CliError;
use crate::output::{CheckedWriter, has_failed, note};

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir run --audit-log /tmp/audit.jsonl --allow pypi.org -- pip download six
  weir logs --follow --denied /tmp/audit.jsonl")]
pub(crate) struct Args {
    /// The file that --audit-log writes. Those rotated out of it are read first [default: with WEIR_GATEWAY set, the fleet's]
    #[arg(value_name = "FILE", required = weir_daemon::paths::gateway_file().is_none(), conflicts_with_all = ["sandbox", "workspace"])]
    file: Option<PathBuf>,
    /// Only what this sandbox has sent to the gateway
    #[arg(long, value_name = "NAME")]
    sandbox: Option<String>,
    #[command(flatten)]
    within: WorkspaceArg,
    /// Go on printing events as they are written
    #[arg(long, short)]
    follow: bool,
    /// Begin with the last N events that match
    #[arg(long, short = 'n', value_name = "N")]
    lines: Option<usize>,
    /// Only what was refused
    #[arg(long)]
    denied: bool,
    /// Only traffic to this host, or to a name under it
    #[arg(long, value_name = "HOST")]
    host: Option<String>,
    /// Only traffic from a program with this path or name
    #[arg(long, value_name = "PROGRAM")]
    binary: Option<PathBuf>,
    /// Print the events as they are stored
    #[arg(long)]
    json: bool,
}

/// One file, read as far as it has been written.
struct LogReader {
    path: PathBuf,
    reader: BufReader<File>,
    /// The line so far. Past `logs.line_bytes` no more of it is kept.
    line: Vec<u8>,
    line_number: u64,
    /// The file's first line, by which it is known again after it was copied and emptied.
    first_line: Vec<u8>,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let limits = Limits::default();
        limits.check(LOG_TAIL, self.lines.unwrap_or(0)).map_err(CliError::cannot("print so many lines"))?;
        let Some(file) = &self.file else { return fleet::run(async |gateway| self.print_fleet(gateway).await) };
        match self.print_file(file, &limits, &mut BufWriter::new(CheckedWriter(io::stdout()))) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe && !has_failed() => {
                Err(CliError::cannot(format!("read the audit log {}", file.display()))(error))
            }
            _ => Ok(ExitCode::SUCCESS),
        }
    }

    fn print_file(&self, path: &Path, limits: &Limits, out: &mut impl Write) -> io::Result<()> {
        let mut current = LogReader::open(path)?;
        let RotatedFiles { changes, rotated, untrusted } = RotatedFiles::find(path);
        if let Some(path) = untrusted {
            note(format_args!(
                "{} is left out, as a sandbox could have written it; name it to read it",
                path.display()
            ));
        }
        let mut older: Vec<_> = changes.iter().chain(&rotated).filter_map(|path| LogReader::open(path).ok()).collect();
        let mut tail = VecDeque::new();
        for file in older.iter_mut().chain([&mut current]) {
            while let Some(line) = self.next_event(file, limits)? {
                match self.lines {
                    Some(max) => {
                        tail.push_back(line);
                        tail.drain(..tail.len().saturating_sub(max));
                    }
                    None => writeln!(out, "{line}")?,
                }
            }
        }
        tail.into_iter().try_for_each(|line| writeln!(out, "{line}"))?;
        out.flush()?;
        if !self.follow {
            // What a shell pipes in has had its writer, and may well be empty.
            let named_pipe = path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_fifo());
            if named_pipe && current.line_number == 0 {
                return Err(io::Error::other("it is a pipe that nothing writes to; --follow waits for a writer"));
            }
            return Ok(());
        }
        loop {
            std::thread::sleep(limits.time(POLL));
            current.follow_copy(path)?;
            // Asked first, so that what was written just before the rotation is still read.
            let successor = current.successor(path);
            while let Some(line) = self.next_event(&mut current, limits)? {
                writeln!(out, "{line}")?;
            }
            out.flush()?;
            current = successor.unwrap_or(current);
        }
    }

    async fn print_fleet(&self, gateway: &GatewayConnection) -> Result<(), CliError> {
        let filtered = self.denied || self.host.is_some() || self.binary.is_some();
        let start = self.lines.filter(|_| !filtered).and_then(|lines| lines.try_into().ok());
        let mut cursor = LogCursor::new(gateway, &self.within, self.sandbox.as_deref(), start).await?;
        let shown = |sandbox: &str, line: &[u8]| match AuditEvent::parse(line) {
            Some(event) if !self.matches(&event) => None,
            Some(_) if self.json => {
                Some(format!("{{\"sandbox\":{},\"event\":{}}}", json!(sandbox), escape_json_line(line)))
            }
            Some(event) => Some(format!("{sandbox} {event}")),
            None => {
                note(format_args!("{sandbox}: skipped a line that is not an OCSF event"));
                None
            }
        };
        let (mut tail, mut following) = (VecDeque::new(), false);
        loop {
            let max = self.lines.filter(|_| !following);
            let take = |sandbox: &str, line: &[u8]| {
                tail.extend(shown(sandbox, line));
                // With --lines the older ones are dropped, and otherwise each is printed at once.
                let mut passed = tail.drain(..tail.len().saturating_sub(max.unwrap_or(0)));
                max.is_some() || passed.all(|line| writeln!(CheckedWriter(io::stdout()), "{line}").is_ok())
            };
            let open = cursor.read(following, take).await?;
            if !(open
                && tail.drain(..).all(|line| writeln!(CheckedWriter(io::stdout()), "{line}").is_ok())
                && self.follow)
            {
                return Ok(());
            }
            following = true;
        }
    }

    /// The next event that matches, ready to print.
    fn next_event(&self, file: &mut LogReader, limits: &Limits) -> io::Result<Option<String>> {
        while let Some(line) = file.next_line(limits)? {
            let event = limits.check(LOG_LINE_BYTES, line.len()).map_err(|exceeded| exceeded.to_string());
            match event.and_then(|()| AuditEvent::parse(&line).ok_or("it is not an OCSF event".into())) {
                Ok(event) if !self.matches(&event) => {}
                Ok(_) if self.json => return Ok(Some(escape_json_line(&line))),
                Ok(event) => return Ok(Some(event.to_string())),
                Err(_) if line.trim_ascii().is_empty() => {}
                Err(cause) => note(format_args!("{}:{}: skipped: {cause}", file.path.display(), file.line_number)),
            }
        }
        Ok(None)
    }

    fn matches(&self, event: &AuditEvent) -> bool {
        let under = |wanted: &String| {
            let front = event.host().and_then(|host| host.strip_suffix(&wanted.to_ascii_lowercase()));
            front.is_some_and(|front| front.is_empty() || front.ends_with('.'))
        };
        let from = |wanted: &PathBuf| event.program().is_some_and(|program| Path::new(program).ends_with(wanted));
        (!self.denied || event.is_denial()) && self.host.iter().all(under) && self.binary.iter().all(from)
    }
}

/// JSON leaves the controls from U+007F on unescaped, and some terminals act on them.
fn escape_json_line(line: &[u8]) -> String {
    let escaped = |c: char| if c >= '\u{7f}' && c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    String::from_utf8_lossy(line.trim_ascii()).chars().map(escaped).collect()
}

impl LogReader {
    fn open(path: &Path) -> io::Result<Self> {
        // Without the flag, opening a pipe waits for a writer.
        let file = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(path)?;
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
        Ok(Self {
            path: path.into(),
            reader: BufReader::new(file),
            line: Vec::new(),
            line_number: 0,
            first_line: Vec::new(),
        })
    }

    /// The next whole line, without its end.
    fn next_line(&mut self, limits: &Limits) -> io::Result<Option<Vec<u8>>> {
        let max = limits.get(LOG_LINE_BYTES) + 1;
        while self.reader.by_ref().take(max).read_until(b'\n', &mut self.line)? > 0 {
            let whole = self.line.pop_if(|last| *last == b'\n').is_some();
            self.line.truncate(limits.size(LOG_LINE_BYTES) + 1);
            if whole {
                self.line_number += 1;
                if self.line_number == 1 {
                    self.first_line.clone_from(&self.line);
                    if let Some(rest) = self.first_line.strip_prefix("\u{feff}".as_bytes()) {
                        self.line = rest.to_vec();
                    }
                }
                return Ok(Some(std::mem::take(&mut self.line)));
            }
            if self.line.len() as u64 == max && self.reader.get_ref().metadata()?.file_type().is_char_device() {
                return Err(io::Error::other("it is a device, and gives no lines"));
            }
        }
        Ok(None)
    }

    /// If the file has been emptied, goes on in the copy that rotation made of it, or else from its new start.
    fn follow_copy(&mut self, newest: &Path) -> io::Result<()> {
        let same_start = |file: &File| {
            let mut start = vec![0; self.first_line.len()];
            file.read_exact_at(&mut start, 0).is_ok() && start == self.first_line
        };
        if !self.reader.get_ref().metadata()?.is_file() || same_start(self.reader.get_ref()) {
            return Ok(());
        }
        let mut older = RotatedFiles::find(newest).rotated.into_iter().rev().filter_map(|path| Self::open(&path).ok());
        match older.find(|copy| same_start(copy.reader.get_ref())) {
            Some(mut copy) => {
                copy.reader.seek(SeekFrom::Start(self.reader.stream_position()?))?;
                (self.path, self.reader) = (copy.path, copy.reader);
            }
            None => *self = Self::open(newest)?,
        }
        Ok(())
    }

    /// The file that came after this one, if it is no longer the newest.
    fn successor(&self, newest: &Path) -> Option<Self> {
        let own_inode = self.reader.get_ref().metadata().ok()?.ino();
        let is_other = |path: &PathBuf| fs::metadata(path).is_ok_and(|metadata| metadata.ino() != own_inode);
        if !is_other(&newest.into()) {
            return None;
        }
        let older = RotatedFiles::find(newest).rotated;
        let index = older.iter().position(|path| !is_other(path));
        let next = match index {
            Some(index) => older.get(index + 1),
            // This one has been deleted, by hand or as the oldest.
            None => older.iter().find(|path| self.is_older_than(path)),
        };
        Self::open(next.map_or(newest, PathBuf::as_path)).ok()
    }

    fn is_older_than(&self, path: &Path) -> bool {
        let written = |metadata: io::Result<fs::Metadata>| metadata.and_then(|metadata| metadata.modified()).ok();
        written(self.reader.get_ref().metadata()) < written(fs::metadata(path))
    }
}
