//! A host's tree and a guest's copy of it in two directories, joined by the code that joins them in a VM.

use std::cell::Cell;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use weir_limits::{Layer, Limits, Settings};

use super::{Attempt, Conflicts, Guest, LentTree, Loan, Phase, remove_staging};
use crate::vm::tree::{self, Baseline, Survey};

/// A repository with one commit on `main`, and another on the branch `other`.
pub(super) const REPOSITORY: &str = "git init -qb main; echo first-0 >a; git add a; git commit -qm first
    git checkout -qb other; echo first-1 >unpushed; git add unpushed; git commit -qm unpushed; git checkout -q main";

pub(super) struct Rig {
    _scratch: tempfile::TempDir,
    /// Holds `host`, `guest`, `saved` and `outside`.
    pub(super) top: PathBuf,
    pub(super) loan: Loan,
    baseline: Baseline,
    limits: Limits,
    /// Whether an attempt has begun to change the host's files.
    pub(super) has_begun: Cell<bool>,
    /// The guest's next answer breaks off at this fraction of 256.
    pub(super) cut_at: Cell<Option<u8>>,
}

impl Rig {
    /// `script` makes the host's tree. The guest may not write to `frozen` in it.
    pub(super) fn new(script: &str) -> Rig {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        let (host, guest, limits) = (top.join("host"), top.join("guest"), Limits::default());
        shell(&top, "first", "mkdir host outside state; echo secret >outside/key");
        shell(&host, "first", script);

        let (survey, mut stream) = (tree::survey(&host, |_| true, &limits).unwrap(), Vec::new());
        tree::send(&host, &Survey::new(), &survey, &mut stream).unwrap();
        let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        tree::unpack(&guest, &stream[..], owner, &limits).unwrap();
        let mut loan = Loan::default();
        let writable = [(host.join("frozen"), false)].into();
        loan.add(LentTree { inside: guest.clone(), root: host, writable }, &survey, &limits);
        let baseline = Baseline::take(guest, Vec::new(), &limits).unwrap();
        // Both are read back from a disk when a run is recovered.
        let (loan, baseline) = serde_json::from_slice(&serde_json::to_vec(&(loan, baseline)).unwrap()).unwrap();
        Rig { _scratch: scratch, top, loan, baseline, limits, has_begun: Cell::new(false), cut_at: Cell::new(None) }
    }

    pub(super) fn limit(&mut self, id: &str, figure: &str) {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, id, figure).unwrap();
        self.limits = Limits::new(&settings);
    }

    pub(super) fn survey(&self, side: &str) -> io::Result<Survey> {
        tree::survey(&self.top.join(side), |_| true, &self.limits)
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
    pub(super) fn attempt(&self, guest: &dyn Guest, fault: &dyn Fn(Phase) -> io::Result<()>) -> io::Result<Conflicts> {
        self.clean_up();
        let checkpoint = |phase| {
            self.has_begun.set(self.has_begun.get() || phase == Phase::Apply);
            fault(phase)
        };
        let attempt = Attempt {
            id: "run",
            guest,
            checkpoint: &checkpoint,
            is_resumed: self.has_begun.get(),
            saved_in: self.top.join("saved"),
            replaced_in: None,
            scratch: &self.top.join("state"),
            limits: &self.limits,
        };
        attempt.run(self.loan.clone())
    }

    pub(super) fn clean_up(&self) {
        remove_staging("run", &self.loan.trees, &self.top.join("state"));
    }

    pub(super) fn try_bring_back(&self, guest: &dyn Guest) -> io::Result<Conflicts> {
        let outcome = self.attempt(guest, &|_| Ok(()));
        self.clean_up();
        outcome
    }

    pub(super) fn bring_back(&self) -> Conflicts {
        self.try_bring_back(self).unwrap()
    }

    /// Where the host's tree is, among the saved files.
    pub(super) fn saved_tree(&self) -> PathBuf {
        self.top.join("saved").join(self.top.strip_prefix("/").unwrap()).join("host")
    }

    pub(super) fn saved(&self, name: &str) -> String {
        fs::read_to_string(self.saved_tree().join(name)).unwrap()
    }

    fn answer(&self, send: impl FnOnce(Survey, &mut Vec<u8>) -> io::Result<()>) -> io::Result<Box<dyn Read>> {
        let mut stream = Vec::new();
        send(self.baseline.survey(&Limits::default())?, &mut stream)?;
        if let Some(fraction) = self.cut_at.take() {
            stream.truncate(stream.len() * usize::from(fraction) / 256);
        }
        Ok(Box::new(io::Cursor::new(stream)))
    }
}

impl Guest for Rig {
    fn changes(&self, _: &Path) -> io::Result<Box<dyn Read>> {
        self.answer(|now, stream| self.baseline.send_changes(&now, stream))
    }

    fn directory(&self, _: &Path, directory: &Path) -> io::Result<Box<dyn Read>> {
        self.answer(|now, stream| self.baseline.send_directory(now, directory, stream))
    }
}

/// Runs a script that must succeed. Its commits are made by `who`, and git has none of the machine's settings.
fn shell(directory: &Path, who: &str, script: &str) -> String {
    let mut command = Command::new("sh");
    // The pause lets the clock that stamps files move on from the copy.
    command.args(["-ec", &format!("sleep 0.02\n{script}")]).current_dir(directory);
    command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").env("GIT_CONFIG_NOSYSTEM", "1");
    command.envs([("GIT_AUTHOR_NAME", who), ("GIT_COMMITTER_NAME", who), ("EMAIL", "someone@example.test")]);
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{script}\n{stdout}\n{stderr}");
    stdout.into()
}
