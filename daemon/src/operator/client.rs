//! This module is the client end of the operator socket, through which commands such as `weir top`
//! talk to a running supervisor. It finds the user's supervisors and sends them requests.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use weir_advisor::{OperatorRequest, OperatorResponse};
use weir_limits::advisor::OPERATOR_WAIT;
use weir_text::escape_to_ascii;

use crate::error::DaemonError;
use crate::paths::{SUPERVISORS_DIR, state_dir_or};

/// The largest response that is read. It is far more than the limits on proposals and on a status
/// add up to.
const MAX_RESPONSE_BYTES: u64 = 64 << 20;
/// The age at which a directory without a listener is taken to be left over from a supervisor that
/// was killed. A younger one may belong to a supervisor that is still starting.
const STALE_AFTER: Duration = Duration::from_secs(60);

/// A client for the operator socket of one supervisor, which may or may not still be running.
pub struct SupervisorClient {
    /// The supervisor's id, escaped so that it is safe to print.
    pub id: String,
    dir: PathBuf,
}

impl SupervisorClient {
    /// Returns a client for each supervisor in the state directory (the default one if `None`),
    /// sorted by id.
    pub fn list(state_dir: Option<&Path>) -> Result<Vec<Self>, DaemonError> {
        let dir = state_dir_or(state_dir)?.join(SUPERVISORS_DIR);
        let entries = match fs::read_dir(&dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(DaemonError::cannot(format!("read {}", dir.display())))?,
        };
        let mut clients: Vec<_> = entries
            .flatten()
            .map(|entry| Self {
                id: escape_to_ascii(&entry.file_name().to_string_lossy()),
                dir: entry.path(),
            })
            .collect();
        clients.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(clients)
    }

    /// Sends a request and returns the response, or `None` if the supervisor has exited.
    pub fn call(&self, request: &OperatorRequest) -> io::Result<Option<OperatorResponse>> {
        let mut stream = match self.connect() {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) =>
            {
                self.remove_if_stale();
                return Ok(None);
            }
            stream => stream?,
        };
        let timeout = Some(Duration::from_millis(OPERATOR_WAIT.row().default));
        stream.set_read_timeout(timeout)?;
        stream.set_write_timeout(timeout)?;

        // A failed write is ignored, because a supervisor that rejects the connection sends its
        // reason and then closes without reading the request.
        let _ = stream
            .write_all(&serde_json::to_vec(request)?)
            .and_then(|()| stream.shutdown(Shutdown::Write));
        let mut bytes = Vec::new();
        let read_result = stream.take(MAX_RESPONSE_BYTES).read_to_end(&mut bytes);
        if let Ok(response) = serde_json::from_slice(&bytes) {
            return Ok(Some(response));
        }

        let cause = match read_result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => "it is stopped or very busy",
            _ if bytes.is_empty() => "it serves only its owner, from outside any sandbox",
            _ => "it is another version of weir",
        };
        Err(io::Error::other(cause))
    }

    /// Sends a request and returns the response. It is an error if the supervisor has exited or
    /// rejects the request.
    pub fn call_checked(&self, request: &OperatorRequest) -> Result<OperatorResponse, DaemonError> {
        let response = self
            .call(request)
            .map_err(DaemonError::cannot(format!("reach supervisor {}", self.id)))?;
        match response {
            None => Err(DaemonError::SupervisorExited(self.id.clone())),
            Some(OperatorResponse::Failed(reason)) => {
                let lines: Vec<_> = reason.lines().map(escape_to_ascii).collect();
                Err(DaemonError::RequestRejected(lines.join("\n")))
            }
            Some(response) => Ok(response),
        }
    }

    /// Sends a request that changes something, and returns the supervisor's description of what it
    /// did.
    pub fn execute(&self, request: &OperatorRequest) -> Result<String, DaemonError> {
        match self.call_checked(request)? {
            OperatorResponse::Done(message) => Ok(escape_to_ascii(&message)),
            _ => Ok(String::new()),
        }
    }

    fn connect(&self) -> io::Result<UnixStream> {
        // A socket's address is limited to 107 bytes, and the directory's path may be longer.
        let dir = File::open(&self.dir)?;
        UnixStream::connect(format!("/proc/self/fd/{}/control", dir.as_raw_fd()))
    }

    fn remove_if_stale(&self) {
        let Ok(modified) = fs::metadata(&self.dir).and_then(|metadata| metadata.modified()) else {
            return;
        };
        if modified.elapsed().is_ok_and(|age| age > STALE_AFTER) {
            let _ = fs::remove_dir_all(&self.dir);
        }
    }
}
