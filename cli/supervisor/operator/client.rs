//! Finding this user's supervisors, and calling them.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use weir_advisor::{Call, Outcome, Snapshot};
use weir_limits::advisor::OPERATOR_WAIT;
use weir_text::plain;

use super::FOLDER;
use crate::places::state_dir;
use crate::{Failure, note};

/// Far more than the bounds on proposals and on a snapshot add up to.
const OUTCOME_BYTES: u64 = 64 << 20;
/// A folder without a listener is a killed supervisor's once it is this old, and before that may be a new one's.
const ABANDONED: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Whereabouts {
    /// Look here, as for a `weir proxy` with this flag [default: $WEIR_STATE_DIR, else the XDG state directory]
    #[arg(long, value_name = "DIR", global = true)]
    state_dir: Option<PathBuf>,
}

/// A supervisor that may be running.
pub(crate) struct Remote {
    pub(crate) id: String,
    folder: PathBuf,
}

impl Whereabouts {
    pub(crate) fn is_named(&self) -> bool {
        self.state_dir.is_some()
    }

    fn remotes(&self) -> Result<Vec<Remote>, Failure> {
        let folder = self.state_dir.clone().map_or_else(state_dir, Ok)?.join(FOLDER);
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(Failure::to(format!("read {}", folder.display())))?,
        };
        let remote =
            |entry: fs::DirEntry| Remote { id: plain(&entry.file_name().to_string_lossy()), folder: entry.path() };
        let mut remotes: Vec<_> = entries.flatten().map(remote).collect();
        remotes.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(remotes)
    }

    /// Makes one call of each running supervisor whose id starts with `prefix`. One that fails is reported.
    pub(crate) fn call_each(&self, prefix: &str, call: &Call) -> Result<Vec<(Remote, Outcome)>, Failure> {
        let mut outcomes = Vec::new();
        for remote in self.remotes()?.into_iter().filter(|remote| remote.id.starts_with(prefix)) {
            match remote.call(call) {
                Ok(Some(Outcome::Failed(why))) => note(format_args!("supervisor {}: {}", remote.id, plain(&why))),
                Ok(Some(outcome)) => outcomes.push((remote, outcome)),
                Ok(None) => {}
                Err(error) => note(format_args!("supervisor {} does not answer: {error}", remote.id)),
            }
        }
        Ok(outcomes)
    }

    pub(crate) fn snapshots(&self, prefix: &str) -> Result<Vec<(Remote, Snapshot)>, Failure> {
        let snapshot = |(remote, outcome)| match outcome {
            Outcome::Status(snapshot) => Some((remote, *snapshot)),
            _ => None,
        };
        Ok(self.call_each(prefix, &Call::Status)?.into_iter().filter_map(snapshot).collect())
    }
}

impl Remote {
    /// `None` if it has ended.
    pub(crate) fn call(&self, call: &Call) -> io::Result<Option<Outcome>> {
        // A socket's address holds 107 bytes, and the folder's path may be longer.
        let connect = |folder: File| UnixStream::connect(format!("/proc/self/fd/{}/control", folder.as_raw_fd()));
        let mut stream = match File::open(&self.folder).and_then(connect) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                let age = fs::metadata(&self.folder).and_then(|found| found.modified()).map(|made| made.elapsed());
                if matches!(age, Ok(Ok(age)) if age > ABANDONED) {
                    let _ = fs::remove_dir_all(&self.folder);
                }
                return Ok(None);
            }
            stream => stream?,
        };
        let patience = Some(Duration::from_millis(OPERATOR_WAIT.row().default));
        stream.set_read_timeout(patience).and_then(|()| stream.set_write_timeout(patience))?;
        // A supervisor that refuses the call says why, and closes without reading it.
        let _ = stream.write_all(&serde_json::to_vec(call)?).and_then(|()| stream.shutdown(Shutdown::Write));
        let mut bytes = Vec::new();
        let read = stream.take(OUTCOME_BYTES).read_to_end(&mut bytes);
        serde_json::from_slice(&bytes).map(Some).map_err(|_| {
            io::Error::other(match read {
                Err(error) if error.kind() == ErrorKind::WouldBlock => "it is stopped or very busy",
                _ if bytes.is_empty() => "it serves only its owner, from outside any sandbox",
                _ => "it is another version of weir",
            })
        })
    }

    /// A call that must succeed.
    pub(crate) fn expect(&self, call: &Call) -> Result<Outcome, Failure> {
        match self.call(call).map_err(Failure::to(format!("reach supervisor {}", self.id)))? {
            None => Err(Failure::new(format_args!("supervisor {} has ended", self.id))),
            Some(Outcome::Failed(why)) => Err(Failure::new(why.lines().map(plain).collect::<Vec<_>>().join("\n"))),
            Some(outcome) => Ok(outcome),
        }
    }

    /// As [`Remote::expect`], for a call that changes something. Says what was done.
    pub(crate) fn order(&self, call: &Call) -> Result<String, Failure> {
        Ok(if let Outcome::Done(what) = self.expect(call)? { plain(&what) } else { String::new() })
    }
}
