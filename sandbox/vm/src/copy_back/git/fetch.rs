//! Fetches a guest's commits into the host's repository, onto refs of their own. This is done when
//! the guest's changes to a git directory cannot be applied, and its whole repository has been
//! saved instead.
//!
//! The host's git does the fetch, because only it can verify that every commit is complete. That is
//! safe because the saved repository has none of the guest's hooks or settings, and the host's own
//! hooks are turned off.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use tokio::time::Instant;
use weir_limits::Limits;
use weir_limits::vm::MESSAGE_BYTES;

use crate::blocking;
use crate::tools::GIT;

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The settings that keep git from running hooks or a file system monitor, and from using the
/// network.
const SAFE_SETTINGS: [&str; 4] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "protocol.allow=never",
    "protocol.file.allow=always",
];
/// The arguments of a fetch that changes only the refs that are named on its standard input.
const FETCH_ARGUMENTS: [&str; 8] = [
    "fetch",
    "--quiet",
    "--no-tags",
    "--no-prune",
    "--no-recurse-submodules",
    "--no-auto-gc",
    "--no-write-fetch-head",
    "--stdin",
];

/// Runs the git commands of a fetch. All of its commands together get one `vm.answer_timeout`.
pub(super) struct CommitFetcher<'a> {
    scratch_dir: &'a Path,
    limits: &'a Limits,
    deadline: Instant,
}

impl<'a> CommitFetcher<'a> {
    pub(super) fn new(scratch_dir: &'a Path, limits: &'a Limits) -> Self {
        CommitFetcher {
            scratch_dir,
            limits,
            deadline: blocking::answer_deadline(limits),
        }
    }

    /// Fetches each ref of `saved` whose commit is not reachable in `host`, to a name under
    /// `ref_prefix`.
    ///
    /// Returns whether `host` now has any ref under that prefix, including any that an earlier
    /// attempt fetched.
    pub(super) fn fetch(&self, saved: &Path, host: &Path, ref_prefix: &str) -> io::Result<bool> {
        let mut refspecs = tempfile::tempfile_in(self.scratch_dir)?;
        let mut wanted_ids = BTreeSet::new();
        self.for_each_ref(saved, host, |id, name| {
            if wanted_ids.contains(id) || self.is_reachable(host, id) {
                return Ok(());
            }
            wanted_ids.insert(id.to_vec());
            let short_name = name.strip_prefix(b"refs/").unwrap_or(name);
            refspecs.write_all(
                &[
                    b"+",
                    name,
                    b":",
                    ref_prefix.as_bytes(),
                    b"/",
                    short_name,
                    b"\n",
                ]
                .concat(),
            )
        })?;

        if !wanted_ids.is_empty() {
            refspecs.rewind()?;
            self.run_git(host, |git| {
                git.args(FETCH_ARGUMENTS)
                    .arg("--")
                    .arg(saved)
                    .stdin(refspecs)
            })?;
        }
        let first_ref = self.run_git(host, |git| {
            git.args(["for-each-ref", "--count=1", ref_prefix])
        })?;
        Ok(first_ref.metadata()?.len() > 0)
    }

    /// Calls `visit` with the object id and the name of each ref of `saved`.
    ///
    /// `HEAD` comes last, so that it needs a ref of its own only if it is detached.
    fn for_each_ref(
        &self,
        saved: &Path,
        host: &Path,
        mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let listing = self.run_git(host, |git| git.args(["ls-remote", "--"]).arg(saved))?;
        let mut head_id = None;
        for line in BufReader::new(listing).split(b'\n') {
            let line = line?;
            let Some(tab) = line.iter().position(|byte| *byte == b'\t') else {
                continue;
            };
            let id = &line[..tab];
            let name = &line[tab + 1..];
            let is_peeled_tag = name.ends_with(b"^{}");
            if name == b"HEAD" {
                head_id = Some(id.to_vec());
            } else if name.starts_with(b"refs/") && !is_peeled_tag {
                visit(id, name)?;
            }
        }
        match head_id {
            Some(id) => visit(&id, b"HEAD"),
            None => Ok(()),
        }
    }

    /// Returns whether some ref of the repository leads to the object. A detached `HEAD` does not
    /// count, because it soon moves on.
    fn is_reachable(&self, repository: &Path, id: &[u8]) -> bool {
        if !id.iter().all(u8::is_ascii_hexdigit) {
            return false;
        }
        let id = String::from_utf8_lossy(id);
        let unreachable = self.run_git(repository, |git| {
            git.args(["rev-list", "-n1", &id, "--not", "--glob=refs/*"])
        });
        unreachable
            .and_then(|output| output.metadata())
            .is_ok_and(|output| output.len() == 0)
    }

    /// Runs git in `repository` with none of the user's variables, and returns a temporary file
    /// that holds its output.
    fn run_git(
        &self,
        repository: &Path,
        configure: impl FnOnce(&mut Command) -> &mut Command,
    ) -> io::Result<File> {
        if Instant::now() >= self.deadline {
            return Err(blocking::timeout_error(self.limits));
        }
        let mut stdout = tempfile::tempfile_in(self.scratch_dir)?;
        let mut stderr = tempfile::tempfile_in(self.scratch_dir)?;
        let mut git = Command::new(GIT.find().map_err(io::Error::other)?);
        git.env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("GIT_DIR", repository)
            .current_dir("/");
        git.args(SAFE_SETTINGS.iter().flat_map(|setting| ["-c", setting]))
            .stdin(Stdio::null());
        let child = configure(&mut git)
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()?;

        if self.wait_until_deadline(child)?.success() {
            stdout.rewind()?;
            return Ok(stdout);
        }
        let mut first_line = Vec::new();
        stderr.rewind()?;
        BufReader::new(stderr.take(self.limits.get(MESSAGE_BYTES)))
            .read_until(b'\n', &mut first_line)?;
        Err(io::Error::other(format!(
            "git said {:?}",
            String::from_utf8_lossy(&first_line).trim()
        )))
    }

    /// Waits for git to exit, and kills it at the deadline.
    fn wait_until_deadline(&self, mut child: Child) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            if Instant::now() >= self.deadline {
                child.kill()?;
                child.wait()?;
                return Err(blocking::timeout_error(self.limits));
            }
            thread::sleep(EXIT_POLL_INTERVAL);
        }
    }
}
