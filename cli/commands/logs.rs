//! `weir logs`: an audit log in the one-line form, filtered, and followed through its rotations.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_json::json;
use weir_audit::{Event, numbered};
use weir_limits::Limits;
use weir_limits::reload::{AUDIT_FILES, LOG_LINE_BYTES, LOG_TAIL, POLL};

use super::fleet::logs::Cursor;
use super::fleet::{self, Remote, Workspace};
use crate::{Failure, note};

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir run --audit-log /tmp/audit.jsonl --allow pypi.org -- pip download six
  weir logs --follow --denied /tmp/audit.jsonl")]
pub(crate) struct Args {
    /// The file that --audit-log writes. Those rotated out of it are read first [default: with WEIR_GATEWAY set, the fleet's]
    #[arg(value_name = "FILE", required = crate::places::gateway_file().is_none(), conflicts_with_all = ["sandbox", "workspace"])]
    file: Option<PathBuf>,
    /// Only what this sandbox has sent to the gateway
    #[arg(long, value_name = "NAME")]
    sandbox: Option<String>,
    #[command(flatten)]
    within: Workspace,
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
struct Lines {
    path: PathBuf,
    reader: BufReader<File>,
    /// The line so far. Past `logs.line_bytes` no more of it is kept.
    line: Vec<u8>,
    number: u64,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        let limits = Limits::default();
        limits.check(LOG_TAIL, self.lines.unwrap_or(0)).map_err(Failure::to("print so many lines"))?;
        let Some(file) = &self.file else { return fleet::run(async |remote| self.print_fleet(remote).await) };
        match self.print(file, &limits, &mut BufWriter::new(io::stdout().lock())) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Failure::to(format!("read the audit log {}", file.display()))(error))
            }
            _ => Ok(ExitCode::SUCCESS),
        }
    }

    fn print(&self, path: &Path, limits: &Limits, out: &mut impl Write) -> io::Result<()> {
        let mut current = Lines::open(path)?;
        let older = (1..AUDIT_FILES.row().ceiling).map(|age| PathBuf::from(numbered(path.as_os_str(), age)));
        let mut older: Vec<_> = older.map_while(|path| Lines::open(&path).ok()).collect();
        let mut tail = VecDeque::new();
        for file in older.iter_mut().rev().chain([&mut current]) {
            while let Some(line) = self.next(file, limits)? {
                match self.lines {
                    Some(most) => {
                        tail.push_back(line);
                        tail.drain(..tail.len().saturating_sub(most));
                    }
                    None => writeln!(out, "{line}")?,
                }
            }
        }
        tail.into_iter().try_for_each(|line| writeln!(out, "{line}"))?;
        out.flush()?;
        if !self.follow {
            return Ok(());
        }
        loop {
            std::thread::sleep(limits.time(POLL));
            // Asked first, so that what was written just before the rotation is still read.
            let successor = current.successor(path);
            while let Some(line) = self.next(&mut current, limits)? {
                writeln!(out, "{line}")?;
            }
            out.flush()?;
            current = successor.unwrap_or(current);
        }
    }

    async fn print_fleet(&self, remote: &Remote) -> Result<(), Failure> {
        let filtered = self.denied || self.host.is_some() || self.binary.is_some();
        let start = self.lines.filter(|_| !filtered).and_then(|lines| lines.try_into().ok());
        let mut cursor = Cursor::new(remote, &self.within, self.sandbox.as_deref(), start).await?;
        let shown = |sandbox: &str, line: &[u8]| match Event::parse(line) {
            Some(event) if !self.matches(&event) => None,
            Some(_) if self.json => Some(format!("{{\"sandbox\":{},\"event\":{}}}", json!(sandbox), stored(line))),
            Some(event) => Some(format!("{sandbox} {event}")),
            None => {
                note(format_args!("{sandbox}: skipped a line that is not an OCSF event"));
                None
            }
        };
        let (mut tail, mut following) = (VecDeque::new(), false);
        loop {
            let most = self.lines.filter(|_| !following);
            let take = |sandbox: &str, line: &[u8]| {
                tail.extend(shown(sandbox, line));
                // With --lines the older ones are dropped, and otherwise each is printed at once.
                let mut passed = tail.drain(..tail.len().saturating_sub(most.unwrap_or(0)));
                most.is_some() || passed.all(|line| writeln!(io::stdout(), "{line}").is_ok())
            };
            let open = cursor.read(following, take).await?;
            if !(open && tail.drain(..).all(|line| writeln!(io::stdout(), "{line}").is_ok()) && self.follow) {
                return Ok(());
            }
            following = true;
        }
    }

    /// The next event that matches, ready to print.
    fn next(&self, file: &mut Lines, limits: &Limits) -> io::Result<Option<String>> {
        while let Some(line) = file.next(limits)? {
            let event = limits.check(LOG_LINE_BYTES, line.len()).map_err(|exceeded| exceeded.to_string());
            match event.and_then(|()| Event::parse(&line).ok_or("it is not an OCSF event".into())) {
                Ok(event) if !self.matches(&event) => {}
                Ok(_) if self.json => return Ok(Some(stored(&line))),
                Ok(event) => return Ok(Some(event.to_string())),
                Err(_) if line.trim_ascii().is_empty() => {}
                Err(cause) => note(format_args!("{}:{}: skipped: {cause}", file.path.display(), file.number)),
            }
        }
        Ok(None)
    }

    fn matches(&self, event: &Event) -> bool {
        let under = |wanted: &String| {
            let front = event.host().and_then(|host| host.strip_suffix(&wanted.to_ascii_lowercase()));
            front.is_some_and(|front| front.is_empty() || front.ends_with('.'))
        };
        let from = |wanted: &PathBuf| event.program().is_some_and(|program| Path::new(program).ends_with(wanted));
        (!self.denied || event.is_denial()) && self.host.iter().all(under) && self.binary.iter().all(from)
    }
}

/// JSON leaves the controls from U+007F on unescaped, and some terminals act on them.
fn stored(line: &[u8]) -> String {
    let escaped = |c: char| if c >= '\u{7f}' && c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    String::from_utf8_lossy(line.trim_ascii()).chars().map(escaped).collect()
}

impl Lines {
    fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.into(), reader: BufReader::new(File::open(path)?), line: Vec::new(), number: 0 })
    }

    /// The next whole line, without its end.
    fn next(&mut self, limits: &Limits) -> io::Result<Option<Vec<u8>>> {
        let most = limits.get(LOG_LINE_BYTES) + 1;
        while self.reader.by_ref().take(most).read_until(b'\n', &mut self.line)? > 0 {
            let whole = self.line.pop_if(|last| *last == b'\n').is_some();
            self.line.truncate(limits.size(LOG_LINE_BYTES) + 1);
            if whole {
                self.number += 1;
                return Ok(Some(std::mem::take(&mut self.line)));
            }
        }
        Ok(None)
    }

    /// The file that came after this one, if it is no longer the newest.
    fn successor(&self, newest: &Path) -> Option<Self> {
        let ours = self.reader.get_ref().metadata().ok()?.ino();
        let names = (0..AUDIT_FILES.row().ceiling).map(|age| PathBuf::from(numbered(newest.as_os_str(), age)));
        let newer = names.take_while(|name| fs::metadata(name).is_ok_and(|found| found.ino() != ours));
        Self::open(&newer.last()?).ok()
    }
}
