//! The state that `weir run` keeps on disk for a VM, so that the guest's changes can be recovered
//! after a crash.
//!
//! ```text
//! STATE/vm-runs/ID/  locked for as long as a process is working on the run
//!     record.json    what is needed to boot the guest again. Written last and removed first
//!     loan.json      the manifest: the host's trees as they were when they were copied in
//!     disk, image/   the guest's files
//!     ended          exists once the command has exited and the guest has synced its disk
//!     applying       exists once the copy back has begun to change the host's files
//! ```

use std::cell::Cell;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use weir_limits::backend::{CPUS, DISK, MEMORY};
use weir_limits::vm::{ANSWER, MESSAGE_BYTES, TREE_ENTRIES};
use weir_limits::{Layer, Limits, Settings};

use crate::account::GuestAccount;
use crate::blocking;
use crate::copy_back::{Attempt, ConflictReport, Manifest, Phase, remove_staging};
use crate::copy_in::CopyIn;
use crate::error::{ErrorContext, VmError};
use crate::image::ImageStore;
use crate::vm::{Vm, VmOptions, VmStorage};

const RECORD_FORMAT: u32 = 1;
pub(crate) const RECORD_FILE: &str = "record.json";
const MANIFEST_FILE: &str = "loan.json";
const ENDED_MARKER: &str = "ended";
const APPLYING_MARKER: &str = "applying";
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The locked directory of one run. Dropping it deletes the directory, unless it may hold changes
/// that are not yet on the host.
pub struct VmRun {
    id: String,
    state_dir: PathBuf,
    directory: PathBuf,
    _lock: File,
}

/// The contents of `record.json`.
#[derive(Serialize, Deserialize)]
struct RunRecord {
    format: u32,
    workdir: PathBuf,
    /// The guest's user, without its variables, which may hold secrets.
    account: GuestAccount,
    /// The guest's memory, in bytes.
    memory: u64,
}

/// Tells which guest a copy back reads from.
#[derive(Clone, Copy, PartialEq)]
enum GuestOrigin {
    /// The guest is the one that ran the command.
    Original,
    /// `weir recover` booted the guest from the run's disk.
    Recovery,
}

impl VmRun {
    /// Locks a run's existing directory, or returns `None` if another process holds the lock.
    pub(crate) fn try_lock(
        id: &str,
        directory: PathBuf,
        state_dir: &Path,
    ) -> io::Result<Option<VmRun>> {
        let lock = File::open(&directory)?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(VmRun {
                id: id.into(),
                state_dir: state_dir.into(),
                directory,
                _lock: lock,
            })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Returns the id to pass to `weir recover`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Reads the working directory of the run's command from its record.
    pub fn workdir(&self) -> Result<PathBuf, VmError> {
        Ok(self.read_record()?.workdir)
    }

    /// Returns the storage to start the run's guest with.
    pub fn storage(&self) -> VmStorage<'_> {
        VmStorage::Run(&self.directory)
    }

    /// Durably records what was copied into the guest. From then on, the run is kept until its
    /// changes are copied back or discarded.
    pub fn begin(&self, copy_in: CopyIn, limits: &Limits) -> Result<(), VmError> {
        let account = GuestAccount {
            env: Vec::new(),
            host_ports: Vec::new(),
            ..copy_in.plan.account().clone()
        };
        let workdir = copy_in.plan.workdir().into();
        let record = RunRecord {
            format: RECORD_FORMAT,
            workdir,
            account,
            memory: limits.get(MEMORY),
        };

        let write = || {
            let mut manifest_file =
                BufWriter::new(File::create_new(self.directory.join(MANIFEST_FILE))?);
            serde_json::to_writer(&mut manifest_file, &copy_in.manifest)?;
            manifest_file.into_inner()?.sync_all()?;
            weir_files::replace(
                self.directory.join(RECORD_FILE),
                serde_json::to_vec(&record)?,
                0o600,
            )?;
            // The run's directory and `vm-runs` may both be new, so their parents are synced too.
            self.directory
                .ancestors()
                .skip(1)
                .take(2)
                .try_for_each(|ancestor| File::open(ancestor)?.sync_all())
        };
        write().context_at("write to", &self.directory)
    }

    /// Kills whatever still runs in the guest, and applies the guest's changes to the host, which
    /// is called the copy back. After an error, the run is kept.
    ///
    /// Setting `interrupted` stops the copy, unless it has already begun to change the host's
    /// files.
    pub fn copy_back(&self, vm: &Vm, interrupted: &AtomicBool) -> Result<ConflictReport, VmError> {
        self.attempt_copy_back(vm, interrupted, GuestOrigin::Original)
    }

    /// Boots the guest from the run's disk, with no command and no network, and applies its changes
    /// to the host.
    pub fn recover(&self) -> Result<ConflictReport, VmError> {
        let RunRecord {
            account, memory, ..
        } = self.read_record()?;

        // The run may have failed on one of these limits, so they get their highest values.
        let highest = [TREE_ENTRIES, DISK, ANSWER].map(|limit| (limit, limit.row().ceiling));
        let mut settings = Settings::default();
        for (limit, value) in highest.into_iter().chain([(MEMORY, memory), (CPUS, 1)]) {
            settings
                .set_value(Layer::Operator, limit, value)
                .map_err(|_| VmError::RunFormat(self.directory.clone()))?;
        }

        // The run already has links to its own image, so the name is not used.
        let images = ImageStore::new(&self.state_dir);
        let options = VmOptions {
            images: &images,
            image_name: ImageStore::DEFAULT,
            storage: self.storage(),
            account: &account,
        };
        let (vm, _always_cold) = Vm::start(&options, &Limits::new(&settings))?;
        vm.finish_offline_boot()?;
        let never_interrupted = AtomicBool::new(false);
        self.attempt_copy_back(&vm, &never_interrupted, GuestOrigin::Recovery)
    }

    /// Deletes the run, and with it the changes that are not on the host.
    pub fn discard(&self) -> Result<(), VmError> {
        let trees = self
            .read_manifest()
            .map(|manifest| manifest.trees)
            .unwrap_or_default();
        remove_staging(&self.id, &trees, &self.directory);
        self.remove_record()
    }

    /// Runs the copy back once, and records its progress in the run's marker files.
    fn attempt_copy_back(
        &self,
        vm: &Vm,
        interrupted: &AtomicBool,
        origin: GuestOrigin,
    ) -> Result<ConflictReport, VmError> {
        let manifest = self.read_manifest()?;
        let trees = manifest.trees.clone();

        let reached_phase = Cell::new(Phase::Stage);
        // This keeps the lock, once it has been taken, until the attempt ends.
        let apply_lock = Cell::new(None);
        // The copy calls this before each unit of work, with the phase that the work belongs to.
        let checkpoint = |phase| {
            if reached_phase.get() != Phase::Apply && interrupted.load(Ordering::Relaxed) {
                return Err(io::Error::other("it was interrupted"));
            }
            match (reached_phase.get(), phase) {
                (Phase::Stage, Phase::Check) => {
                    if origin == GuestOrigin::Original {
                        self.create_marker(ENDED_MARKER)?;
                    }
                    apply_lock.set(self.wait_for_apply_lock(interrupted, &vm.limits));
                }
                (Phase::Check, Phase::Apply) => self.create_marker(APPLYING_MARKER)?,
                _ => return Ok(()),
            }
            reached_phase.set(phase);
            Ok(())
        };

        // A guest that was killed may have been halfway through rewriting a file, so the host's
        // versions are backed up.
        let conflicts_root = self.state_dir.join("conflicts");
        let was_killed = origin == GuestOrigin::Recovery && !self.has_marker(ENDED_MARKER);
        let backup_dir = if was_killed {
            Some(conflicts_root.join(format!("{}-replaced", self.id)))
        } else {
            None
        };
        let attempt = Attempt {
            run_id: &self.id,
            source: vm,
            checkpoint: &checkpoint,
            is_resumed: self.has_marker(APPLYING_MARKER),
            conflicts_dir: conflicts_root.join(&self.id),
            backup_dir,
            scratch_dir: &self.directory,
            limits: &vm.limits,
        };

        // An earlier attempt that was killed has left its staging directories behind.
        remove_staging(&self.id, &trees, &self.directory);
        let outcome = attempt.run(manifest);
        remove_staging(&self.id, &trees, &self.directory);

        let report = outcome.map_err(|error| VmError::CopyBack {
            source: vm.disk_failure().map_or(error, io::Error::other),
            has_begun: self.has_marker(APPLYING_MARKER),
        })?;
        self.remove_record()?;
        Ok(report)
    }

    /// Locks the state directory, so that runs that end together apply their changes one after
    /// another.
    ///
    /// It gives up after `vm.answer_timeout`. Going ahead without the lock is safe, because each
    /// step checks its own path again.
    fn wait_for_apply_lock(&self, interrupted: &AtomicBool, limits: &Limits) -> Option<File> {
        let lock = File::open(&self.state_dir).ok()?;
        let deadline = blocking::answer_deadline(limits);
        while matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            if Instant::now() >= deadline || interrupted.load(Ordering::Relaxed) {
                return None;
            }
            thread::sleep(LOCK_RETRY_INTERVAL);
        }
        Some(lock)
    }

    fn create_marker(&self, name: &str) -> io::Result<()> {
        weir_files::replace(self.directory.join(name), "", 0o600).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("{}: {error}", self.directory.display()),
            )
        })
    }

    fn has_marker(&self, name: &str) -> bool {
        self.directory.join(name).exists()
    }

    /// Returns `false` only if the record is known to be absent, so that an I/O error never costs
    /// the user the guest's disk.
    pub(crate) fn may_have_changes(&self) -> bool {
        match self.directory.join(RECORD_FILE).symlink_metadata() {
            Ok(_) => true,
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    fn read_record(&self) -> Result<RunRecord, VmError> {
        let path = self.directory.join(RECORD_FILE);
        let json =
            weir_files::read(&path, MESSAGE_BYTES.row().default).context_at("read", &path)?;
        match serde_json::from_slice::<RunRecord>(&json) {
            Ok(record) if record.format == RECORD_FORMAT => Ok(record),
            _ => Err(VmError::RunFormat(path)),
        }
    }

    /// Marks the run as finished. The rest of its directory is deleted on drop.
    fn remove_record(&self) -> Result<(), VmError> {
        fs::remove_file(self.directory.join(RECORD_FILE)).context_at("remove", &self.directory)
    }

    fn read_manifest(&self) -> Result<Manifest, VmError> {
        let path = self.directory.join(MANIFEST_FILE);
        let file = weir_files::open(&path).context_at("read", &path)?;
        serde_json::from_reader(BufReader::new(file)).map_err(|_| VmError::RunFormat(path))
    }
}

impl Drop for VmRun {
    fn drop(&mut self) {
        // Anything that cannot be deleted now is deleted by the next run.
        if !self.may_have_changes()
            && let Err(error) = fs::remove_dir_all(&self.directory)
        {
            tracing::debug!(%error, id = self.id, "cannot delete a finished VM run");
        }
    }
}
