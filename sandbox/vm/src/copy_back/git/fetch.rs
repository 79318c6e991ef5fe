//! Fetching the commits of a saved repository into the host's, onto refs of their own.
//!
//! The host's git does this, since only it can check that every commit is complete. The saved repository has no hook
//! or setting of the guest's, and the host's own hooks are turned off.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use tokio::time::Instant;
use weir_limits::Limits;
use weir_limits::vm::MESSAGE_BYTES;

use crate::patient;
use crate::tools::GIT;

const POLL: Duration = Duration::from_millis(5);
const SETTINGS: [&str; 4] =
    ["core.hooksPath=/dev/null", "core.fsmonitor=false", "protocol.allow=never", "protocol.file.allow=always"];
const FETCH: [&str; 6] = ["fetch", "--quiet", "--no-tags", "--no-prune", "--no-recurse-submodules", "--no-auto-gc"];

/// All of its commands together have one `vm.answer_timeout`.
pub(super) struct CommitFetcher<'a> {
    scratch: &'a Path,
    limits: &'a Limits,
    due: Instant,
}

impl<'a> CommitFetcher<'a> {
    pub(super) fn new(scratch: &'a Path, limits: &'a Limits) -> Self {
        CommitFetcher { scratch, limits, due: patient::answer_deadline(limits) }
    }

    /// Fetches each ref of `saved` that `host` cannot reach to a name under `prefix`.
    ///
    /// Returns whether there is any such name, which an earlier attempt may have made.
    pub(super) fn fetch(&self, saved: &Path, host: &Path, prefix: &str) -> io::Result<bool> {
        let listed = self.git(host, |git| git.args(["ls-remote", "--"]).arg(saved))?;
        let mut refspecs = tempfile::tempfile_in(self.scratch)?;
        let (mut wanted, mut head) = (BTreeSet::new(), None);
        let mut want = |id: Vec<u8>, name: &[u8]| {
            if wanted.contains(&id) || self.reaches(host, &id) {
                return Ok(());
            }
            wanted.insert(id);
            let short = name.strip_prefix(b"refs/").unwrap_or(name);
            refspecs.write_all(&[b"+", name, b":", prefix.as_bytes(), b"/", short, b"\n"].concat())
        };
        for line in BufReader::new(listed).split(b'\n') {
            let line = line?;
            let Some(tab) = line.iter().position(|byte| *byte == b'\t') else { continue };
            let (id, name) = (line[..tab].to_vec(), &line[tab + 1..]);
            if name == b"HEAD" {
                head = Some(id);
            } else if name.starts_with(b"refs/") && !name.ends_with(b"^{}") {
                want(id, name)?;
            }
        }
        // It needs a ref only if it is detached.
        head.map_or(Ok(()), |id| want(id, b"HEAD"))?;
        if !wanted.is_empty() {
            refspecs.rewind()?;
            let more = ["--no-write-fetch-head", "--stdin", "--"];
            self.git(host, |git| git.args(FETCH).args(more).arg(saved).stdin(refspecs))?;
        }
        Ok(self.git(host, |git| git.args(["for-each-ref", "--count=1", prefix]))?.metadata()?.len() > 0)
    }

    /// Whether some ref of the repository leads to the object. A detached HEAD does not count, as it soon moves on.
    fn reaches(&self, repository: &Path, id: &[u8]) -> bool {
        let Some(id) = str::from_utf8(id).ok().filter(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit())) else {
            return false;
        };
        let unreached = self.git(repository, |git| git.args(["rev-list", "-n1", id, "--not", "--glob=refs/*"]));
        unreached.and_then(|output| output.metadata()).is_ok_and(|output| output.len() == 0)
    }

    /// Runs git in the repository, with none of the user's variables, and returns its output.
    fn git(&self, repository: &Path, arrange: impl FnOnce(&mut Command) -> &mut Command) -> io::Result<File> {
        if Instant::now() >= self.due {
            return Err(patient::timeout_error(self.limits));
        }
        let (mut output, mut errors) = (tempfile::tempfile_in(self.scratch)?, tempfile::tempfile_in(self.scratch)?);
        let mut git = Command::new(GIT.find().map_err(io::Error::other)?);
        git.env_clear().env("PATH", "/usr/bin:/bin").env("GIT_DIR", repository).current_dir("/");
        git.args(SETTINGS.iter().flat_map(|setting| ["-c", setting])).stdin(Stdio::null());
        let mut child = arrange(&mut git).stdout(output.try_clone()?).stderr(errors.try_clone()?).spawn()?;
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            }
            if Instant::now() >= self.due {
                child.kill().and_then(|()| child.wait())?;
                return Err(patient::timeout_error(self.limits));
            }
            thread::sleep(POLL);
        };
        if status.success() {
            return output.rewind().map(|()| output);
        }
        let mut said = Vec::new();
        errors.rewind()?;
        BufReader::new(errors.take(self.limits.get(MESSAGE_BYTES))).read_until(b'\n', &mut said)?;
        Err(io::Error::other(format!("git said {:?}", String::from_utf8_lossy(&said).trim())))
    }
}
