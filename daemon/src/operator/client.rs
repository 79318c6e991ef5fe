//! Finding this user's supervisors, and calling them.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use weir_advisor::{OperatorRequest, OperatorResponse, StatusSnapshot};
use weir_limits::advisor::OPERATOR_WAIT;
use weir_text::escape_to_ascii;

use super::FOLDER;
use crate::places::state_dir;
use crate::{CliError, note};

/// Far more than the bounds on proposals and on a snapshot add up to.
const OUTCOME_BYTES: u64 = 64 << 20;
/// A folder without a listener is a killed supervisor's once it is this old, and before that may be a new one's.
const ABANDONED: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct SupervisorSelector {
    /// Look here, as for a `weir proxy` with this flag [default: $WEIR_STATE_DIR, else the XDG state directory]
    #[arg(long, value_name = "DIR", global = true)]
    state_dir: Option<PathBuf>,
}

/// A supervisor that may be running.
pub(crate) struct SupervisorClient {
    pub(crate) id: String,
    folder: PathBuf,
}

impl SupervisorSelector {
    pub(crate) fn is_explicit(&self) -> bool {
        self.state_dir.is_some()
    }

    fn remotes(&self) -> Result<Vec<SupervisorClient>, CliError> {
        let folder = self.state_dir.clone().map_or_else(state_dir, Ok)?.join(FOLDER);
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(CliError::cannot(format!("read {}", folder.display())))?,
        };
        let remote = |entry: fs::DirEntry| SupervisorClient {
            id: escape_to_ascii(&entry.file_name().to_string_lossy()),
            folder: entry.path(),
        };
        let mut remotes: Vec<_> = entries.flatten().map(remote).collect();
        remotes.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(remotes)
    }

    /// Makes one call of each running supervisor whose id starts with `prefix`. One that fails is reported.
    pub(crate) fn call_each(
        &self,
        prefix: &str,
        call: &OperatorRequest,
    ) -> Result<Vec<(SupervisorClient, OperatorResponse)>, CliError> {
        let mut outcomes = Vec::new();
        for remote in self.remotes()?.into_iter().filter(|remote| remote.id.starts_with(prefix)) {
            match remote.call(call) {
                Ok(Some(OperatorResponse::Failed(why))) => {
                    note(format_args!("supervisor {}: {}", remote.id, escape_to_ascii(&why)))
                }
                Ok(Some(outcome)) => outcomes.push((remote, outcome)),
                Ok(None) => {}
                Err(error) => note(format_args!("supervisor {} does not answer: {error}", remote.id)),
            }
        }
        Ok(outcomes)
    }

    pub(crate) fn snapshots(&self, prefix: &str) -> Result<Vec<(SupervisorClient, StatusSnapshot)>, CliError> {
        let snapshot = |(remote, outcome)| match outcome {
            OperatorResponse::Status(snapshot) => Some((remote, *snapshot)),
            _ => None,
        };
        Ok(self.call_each(prefix, &OperatorRequest::Status)?.into_iter().filter_map(snapshot).collect())
    }
}

impl SupervisorClient {
    /// `None` if it has ended.
    pub(crate) fn call(&self, call: &OperatorRequest) -> io::Result<Option<OperatorResponse>> {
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
    pub(crate) fn call_checked(&self, call: &OperatorRequest) -> Result<OperatorResponse, CliError> {
        match self.call(call).map_err(CliError::cannot(format!("reach supervisor {}", self.id)))? {
            None => Err(CliError::new(format_args!("supervisor {} has ended", self.id))),
            Some(OperatorResponse::Failed(why)) => {
                Err(CliError::new(why.lines().map(escape_to_ascii).collect::<Vec<_>>().join("\n")))
            }
            Some(outcome) => Ok(outcome),
        }
    }

    /// As [`SupervisorClient::expect`], for a call that changes something. Says what was done.
    pub(crate) fn execute(&self, call: &OperatorRequest) -> Result<String, CliError> {
        Ok(if let OperatorResponse::Done(what) = self.call_checked(call)? {
            escape_to_ascii(&what)
        } else {
            String::new()
        })
    }
}
