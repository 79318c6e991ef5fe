//! A harness for testing the copy of a guest's changes back to the host. It keeps a host's tree and
//! a guest's copy of it in two directories, connected by the same code as in a real VM.

use std::cell::Cell;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use weir_limits::{Layer, Limits, Settings};

use crate::account::Owner;
use crate::copy_back::{
    Attempt, ChangeSource, ConflictReport, Manifest, Phase, WritableTree, remove_staging,
};
use crate::fuzzing::FixedChanges;
use crate::message;
use crate::tree::{self, Baseline, Change, TreeEntry, TreeListing};

/// A script that creates a repository with one commit on `main`, and another on the branch `other`.
pub(super) const INIT_REPOSITORY: &str = "
    git init -qb main; echo first-0 >a; git add a; git commit -qm first
    git checkout -qb other; echo first-1 >unpushed; git add unpushed
    git commit -qm unpushed; git checkout -q main";

const RUN_ID: &str = "run";

/// The directories of one test. A `side` argument names one of them: `host`, `guest` or `outside`.
pub(super) struct TestHarness {
    _scratch: tempfile::TempDir,
    /// The directory that holds the sides, the conflicts in `saved`, and the scratch directory
    /// `state`.
    pub(super) root: PathBuf,
    pub(super) manifest: Manifest,
    baseline: Baseline,
    limits: Limits,
    /// Whether an attempt has begun to change the host's files.
    pub(super) has_begun: Cell<bool>,
    /// If set, the guest's next response is truncated to this many 256ths of its length.
    pub(super) truncate_at: Cell<Option<u8>>,
}

impl TestHarness {
    /// Runs `script` to create the host's tree, and copies that to the guest. The path `frozen` in
    /// it is read-only for the guest.
    pub(super) fn new(script: &str) -> TestHarness {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        let host = root.join("host");
        let guest = root.join("guest");
        let limits = Limits::default();
        run_script(
            &root,
            "first",
            "mkdir host outside state; echo secret >outside/key",
        );
        run_script(&host, "first", script);

        let listing = tree::scan(&host, |_| true, &limits).unwrap();
        let mut stream = Vec::new();
        tree::send_whole(&host, &listing, &mut stream).unwrap();
        let owner = Owner {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
        };
        tree::unpack(&guest, &stream[..], owner, &limits).unwrap();

        let mut manifest = Manifest::default();
        let writable = [(host.join("frozen"), false)].into();
        manifest.add_tree(
            WritableTree {
                guest_path: guest.clone(),
                root: host,
                writable,
            },
            &listing,
            &limits,
        );
        let baseline = Baseline::take(guest, Vec::new(), &limits).unwrap();

        // A recovery reads both of these back from a disk, so the tests use copies that have been
        // through JSON.
        let json = serde_json::to_vec(&(manifest, baseline)).unwrap();
        let (manifest, baseline) = serde_json::from_slice(&json).unwrap();
        TestHarness {
            _scratch: scratch,
            root,
            manifest,
            baseline,
            limits,
            has_begun: Cell::new(false),
            truncate_at: Cell::new(None),
        }
    }

    /// Sets one limit, and resets all others to their defaults.
    pub(super) fn set_limit(&mut self, id: &str, value: &str) {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, id, value).unwrap();
        self.limits = Limits::new(&settings);
    }

    pub(super) fn scan(&self, side: &str) -> io::Result<TreeListing> {
        tree::scan(&self.root.join(side), |_| true, &self.limits)
    }

    /// Runs a script that must succeed on one side, and returns its output. The side's name is the
    /// committer of any commits.
    pub(super) fn shell(&self, side: &str, script: &str) -> String {
        run_script(&self.root.join(side), side, script)
    }

    /// Describes each path on a side by its type, mode and checksum.
    pub(super) fn describe(&self, side: &str) -> String {
        // No name matches the empty glob.
        self.describe_except(side, "")
    }

    /// Does the same as [`TestHarness::describe`], leaving out the names that match the glob
    /// `except`.
    pub(super) fn describe_except(&self, side: &str, except: &str) -> String {
        let print = r"-printf '%p %y %m %l\n' -type f -exec cksum {} +";
        self.shell(
            side,
            &format!("find . -name '{except}' -prune -o {print} | sort"),
        )
    }

    /// Runs one attempt, calling `before_step` at each checkpoint. It leaves its staging directory
    /// behind, as SIGKILL would.
    pub(super) fn attempt(
        &self,
        source: &dyn ChangeSource,
        before_step: &dyn Fn(Phase) -> io::Result<()>,
    ) -> io::Result<ConflictReport> {
        self.clean_up();
        let checkpoint = |phase| {
            if phase == Phase::Apply {
                self.has_begun.set(true);
            }
            before_step(phase)
        };
        let attempt = Attempt {
            run_id: RUN_ID,
            source,
            checkpoint: &checkpoint,
            is_resumed: self.has_begun.get(),
            conflicts_dir: self.root.join("saved"),
            backup_dir: None,
            scratch_dir: &self.root.join("state"),
            limits: &self.limits,
        };
        attempt.run(self.manifest.clone())
    }

    /// Removes the staging directories.
    pub(super) fn clean_up(&self) {
        remove_staging(RUN_ID, &self.manifest.trees, &self.root.join("state"));
    }

    /// Copies the changes of `source` back without interruption, and cleans up.
    pub(super) fn try_copy_back(&self, source: &dyn ChangeSource) -> io::Result<ConflictReport> {
        let outcome = self.attempt(source, &|_| Ok(()));
        self.clean_up();
        outcome
    }

    /// Copies back the changes in the guest's directory, which must succeed.
    pub(super) fn copy_back(&self) -> ConflictReport {
        self.try_copy_back(self).unwrap()
    }

    /// Copies back entries that a hostile guest might send. No data follows the entry of a file.
    pub(super) fn copy_back_forged(
        &self,
        entries: Vec<(&str, Change)>,
    ) -> io::Result<ConflictReport> {
        let mut stream = Vec::new();
        for (path, change) in entries {
            message::send(
                &mut stream,
                &Some(TreeEntry {
                    path: path.into(),
                    change,
                }),
            )
            .unwrap();
        }
        message::send(&mut stream, &None::<TreeEntry>).unwrap();
        self.try_copy_back(&FixedChanges(&stream))
    }

    /// Returns the directory in which the guest's versions of the host's files are saved.
    pub(super) fn saved_tree(&self) -> PathBuf {
        self.root
            .join("saved")
            .join(self.root.strip_prefix("/").unwrap())
            .join("host")
    }

    /// Reads the saved version of a file.
    pub(super) fn saved(&self, name: &str) -> String {
        fs::read_to_string(self.saved_tree().join(name)).unwrap()
    }

    fn respond(
        &self,
        send: impl FnOnce(TreeListing, &mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<Box<dyn Read>> {
        let mut stream = Vec::new();
        send(self.baseline.scan(&Limits::default())?, &mut stream)?;
        if let Some(fraction) = self.truncate_at.take() {
            stream.truncate(stream.len() * usize::from(fraction) / 256);
        }
        Ok(Box::new(io::Cursor::new(stream)))
    }
}

impl ChangeSource for TestHarness {
    fn changes(&self, _tree: &Path) -> io::Result<Box<dyn Read>> {
        self.respond(|current, stream| self.baseline.send_changes(&current, stream))
    }

    fn directory(&self, _tree: &Path, directory: &Path) -> io::Result<Box<dyn Read>> {
        self.respond(|current, stream| self.baseline.send_directory(current, directory, stream))
    }
}

/// Returns the entry for an empty set-user-id, set-group-id file.
pub(super) fn forged_empty_file() -> Change {
    forged_file(0)
}

/// Returns the entry for a set-user-id, set-group-id file that claims to have `size` bytes.
pub(super) fn forged_file(size: u64) -> Change {
    Change::File {
        mode: 0o6755,
        size,
        modified: (0, 0),
        sparse: false,
    }
}

/// Runs a script that must succeed, with none of this machine's git settings, and returns its
/// output.
fn run_script(directory: &Path, committer: &str, script: &str) -> String {
    let mut command = Command::new("sh");
    // File times come from a coarse clock. The sleep makes sure that the script's changes get new
    // ones.
    command
        .args(["-ec", &format!("sleep 0.02\n{script}")])
        .current_dir(directory);
    command
        .env_clear()
        .env("PATH", "/usr/local/bin:/usr/bin:/bin")
        .env("GIT_CONFIG_NOSYSTEM", "1");
    command
        .env("GIT_AUTHOR_NAME", committer)
        .env("GIT_COMMITTER_NAME", committer)
        .env("EMAIL", "someone@example.test");

    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{script}\n{stdout}\n{stderr}");
    stdout.into()
}
