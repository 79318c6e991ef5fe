//! A host's tree and a guest's copy of it in two directories, joined by the code that joins them in a VM.

use std::cell::Cell;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use weir_limits::{Layer, Limits, Settings};

use super::{Attempt, ChangeSource, ConflictReport, Manifest, Phase, WritableTree, remove_staging};
use crate::tree::{self, Baseline, TreeListing};

/// A repository with one commit on `main`, and another on the branch `other`.
pub(super) const INIT_REPOSITORY: &str = "git init -qb main; echo first-0 >a; git add a; git commit -qm first
    git checkout -qb other; echo first-1 >unpushed; git add unpushed; git commit -qm unpushed; git checkout -q main";

pub(super) struct TestHarness {
    _scratch: tempfile::TempDir,
    /// Holds `host`, `guest`, `saved` and `outside`.
    pub(super) top: PathBuf,
    pub(super) manifest: Manifest,
    baseline: Baseline,
    limits: Limits,
    /// Whether an attempt has begun to change the host's files.
    pub(super) has_begun: Cell<bool>,
    /// The guest's next answer breaks off at this fraction of 256.
    pub(super) truncate_at: Cell<Option<u8>>,
}

impl TestHarness {
    /// `script` makes the host's tree. The guest may not write to `frozen` in it.
    pub(super) fn new(script: &str) -> TestHarness {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        let (host, guest, limits) = (top.join("host"), top.join("guest"), Limits::default());
        shell(&top, "first", "mkdir host outside state; echo secret >outside/key");
        shell(&host, "first", script);

        let (survey, mut stream) = (tree::scan(&host, |_| true, &limits).unwrap(), Vec::new());
        tree::send(&host, &TreeListing::new(), &survey, &mut stream).unwrap();
        let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        tree::unpack(&guest, &stream[..], owner, &limits).unwrap();
        let mut manifest = Manifest::default();
        let writable = [(host.join("frozen"), false)].into();
        manifest.add(WritableTree { inside: guest.clone(), root: host, writable }, &survey, &limits);
        let baseline = Baseline::take(guest, Vec::new(), &limits).unwrap();
        // Both are read back from a disk when a run is recovered.
        let (manifest, baseline) = serde_json::from_slice(&serde_json::to_vec(&(manifest, baseline)).unwrap()).unwrap();
        TestHarness {
            _scratch: scratch,
            top,
            manifest,
            baseline,
            limits,
            has_begun: Cell::new(false),
            truncate_at: Cell::new(None),
        }
    }

    pub(super) fn set_limit(&mut self, id: &str, value: &str) {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, id, value).unwrap();
        self.limits = Limits::new(&settings);
    }

    pub(super) fn scan(&self, side: &str) -> io::Result<TreeListing> {
        tree::scan(&self.top.join(side), |_| true, &self.limits)
    }

    pub(super) fn shell(&self, side: &str, script: &str) -> String {
        shell(&self.top.join(side), side, script)
    }

    /// Each path with its kind, its mode and a checksum, but for those that match the pattern `except`.
    pub(super) fn listing(&self, side: &str, except: &str) -> String {
        let list = r"-printf '%p %y %m %l\n' -type f -exec cksum {} +";
        self.shell(side, &format!("find . -name '{except}' -prune -o {list} | sort"))
    }

    /// One attempt, which leaves its staging directory behind as SIGKILL would.
    pub(super) fn attempt(
        &self,
        guest: &dyn ChangeSource,
        fault: &dyn Fn(Phase) -> io::Result<()>,
    ) -> io::Result<ConflictReport> {
        self.clean_up();
        let checkpoint = |phase| {
            self.has_begun.set(self.has_begun.get() || phase == Phase::Apply);
            fault(phase)
        };
        let attempt = Attempt {
            id: "run",
            source: guest,
            checkpoint: &checkpoint,
            is_resumed: self.has_begun.get(),
            conflicts_dir: self.top.join("saved"),
            backup_dir: None,
            scratch_dir: &self.top.join("state"),
            limits: &self.limits,
        };
        attempt.run(self.manifest.clone())
    }

    pub(super) fn clean_up(&self) {
        remove_staging("run", &self.manifest.trees, &self.top.join("state"));
    }

    pub(super) fn try_copy_back(&self, guest: &dyn ChangeSource) -> io::Result<ConflictReport> {
        let outcome = self.attempt(guest, &|_| Ok(()));
        self.clean_up();
        outcome
    }

    pub(super) fn copy_back(&self) -> ConflictReport {
        self.try_copy_back(self).unwrap()
    }

    /// Where the host's tree is, among the saved files.
    pub(super) fn saved_tree(&self) -> PathBuf {
        self.top.join("saved").join(self.top.strip_prefix("/").unwrap()).join("host")
    }

    pub(super) fn saved(&self, name: &str) -> String {
        fs::read_to_string(self.saved_tree().join(name)).unwrap()
    }

    fn respond(&self, send: impl FnOnce(TreeListing, &mut Vec<u8>) -> io::Result<()>) -> io::Result<Box<dyn Read>> {
        let mut stream = Vec::new();
        send(self.baseline.scan(&Limits::default())?, &mut stream)?;
        if let Some(fraction) = self.truncate_at.take() {
            stream.truncate(stream.len() * usize::from(fraction) / 256);
        }
        Ok(Box::new(io::Cursor::new(stream)))
    }
}

impl ChangeSource for TestHarness {
    fn changes(&self, _: &Path) -> io::Result<Box<dyn Read>> {
        self.respond(|now, stream| self.baseline.send_changes(&now, stream))
    }

    fn directory(&self, _: &Path, directory: &Path) -> io::Result<Box<dyn Read>> {
        self.respond(|now, stream| self.baseline.send_directory(now, directory, stream))
    }
}

/// Runs a script that must succeed. Its commits are made by `who`, and git has none of the machine's settings.
fn shell(directory: &Path, committer: &str, script: &str) -> String {
    let mut command = Command::new("sh");
    // The pause lets the clock that stamps files move on from the copy.
    command.args(["-ec", &format!("sleep 0.02\n{script}")]).current_dir(directory);
    command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").env("GIT_CONFIG_NOSYSTEM", "1");
    command.envs([
        ("GIT_AUTHOR_NAME", committer),
        ("GIT_COMMITTER_NAME", committer),
        ("EMAIL", "someone@example.test"),
    ]);
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{script}\n{stdout}\n{stderr}");
    stdout.into()
}
