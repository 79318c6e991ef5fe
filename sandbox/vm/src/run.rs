//! What `weir run` keeps on disk for a VM, from its start until its changes are back on the host.
//!
//! ```text
//! STATE/vm-runs/ID/      locked for as long as a process works on it
//!     record.json        its format, and what is needed to boot it again. Made last and removed first
//!     loan.json          the host's trees as they were when the guest got them
//!     disk, image/       the guest's files
//!     ended              there once the command has ended and the guest has synced its disk
//!     applying           there once the host's files have begun to change
//! ```

use std::cell::Cell;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, BufReader, BufWriter, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use weir_limits::backend::{CPUS, DISK, MEMORY};
use weir_limits::vm::{ANSWER, MESSAGE_BYTES, TREE_ENTRIES};
use weir_limits::{Layer, Limits, Settings};

use super::copy_back::{Attempt, ChangeSource, ConflictReport, Manifest, Phase, remove_staging};
use super::error::{StepContext, VmError};
use super::message::{Call, GuestAccount};
use super::{CopyIn, ImageStore, Vm, VmStorage, patient};

const FORMAT: u32 = 1;
const RECORD: &str = "record.json";
const LOAN: &str = "loan.json";
const ENDED: &str = "ended";
const APPLYING: &str = "applying";
const LOCK_RETRY: Duration = Duration::from_millis(20);

/// The VM runs of one state directory.
pub struct RunStore {
    state: PathBuf,
}

/// One run's directory, locked. Dropping it deletes the directory, unless that holds changes that are not yet back.
pub struct VmRun {
    id: String,
    state: PathBuf,
    directory: PathBuf,
    _lock: File,
}

/// A run that was cut short, and whose changes are not all on the host.
pub struct UnfinishedRun {
    /// What `weir recover` takes.
    pub id: String,
    /// Where its command ran, if its record can be read.
    pub workdir: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    workdir: PathBuf,
    /// Without its variables, which may hold secrets.
    account: GuestAccount,
    memory: u64,
}

impl RunStore {
    /// Looks at nothing yet.
    pub fn new(state: &Path) -> RunStore {
        RunStore { state: weir_sys::path::resolve_path(&std::path::absolute(state).unwrap_or_else(|_| state.into())) }
    }

    /// Makes the directory of a new run.
    pub fn create(&self) -> Result<VmRun, VmError> {
        let all = self.all();
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&all)?;
            // Until the new directory is locked, `unfinished` would take it for a killed run's.
            let guard = File::open(&all)?;
            guard.lock_shared()?;
            let id = format!("{:012x}", fastrand::u64(..1 << 48));
            DirBuilder::new().mode(0o700).create(all.join(&id))?;
            self.claim(&id)?.ok_or(io::Error::from(io::ErrorKind::WouldBlock))
        };
        create().step_at("write to", &all)
    }

    /// The runs that were cut short. What is left of those that never reached their command is deleted.
    pub fn unfinished(&self) -> Vec<UnfinishedRun> {
        let Ok(entries) = fs::read_dir(self.all()) else { return Vec::new() };
        let guard = File::open(self.all()).ok().filter(|guard| guard.try_lock().is_ok());
        let mut found = Vec::new();
        for id in entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()) {
            if guard.is_none() && !self.all().join(&id).join(RECORD).exists() {
                continue;
            }
            if let Ok(Some(run)) = self.claim(&id)
                && run.has_changes()
            {
                found.push(UnfinishedRun { id, workdir: run.record().ok().map(|record| record.workdir) });
            }
        }
        found.sort_by(|one, other| one.id.cmp(&other.id));
        found
    }

    /// Takes over a run that was cut short.
    pub fn open(&self, id: &str) -> Result<VmRun, VmError> {
        let directory = self.all().join(id);
        if !is_id(id) || !directory.join(RECORD).exists() {
            return Err(VmError::UnknownRun(id.into()));
        }
        self.claim(id).step_at("lock", &directory)?.ok_or_else(|| VmError::RunInUse(id.into()))
    }

    /// `None` if another process has it.
    fn claim(&self, id: &str) -> io::Result<Option<VmRun>> {
        let directory = self.all().join(id);
        if !is_id(id) || !directory.is_dir() {
            return Err(io::ErrorKind::NotFound.into());
        }
        let lock = File::open(&directory)?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(VmRun { id: id.into(), state: self.state.clone(), directory, _lock: lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn all(&self) -> PathBuf {
        self.state.join("vm-runs")
    }
}

fn is_id(text: &str) -> bool {
    text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl VmRun {
    /// What `weir recover` takes.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Where its command ran.
    pub fn workdir(&self) -> Result<PathBuf, VmError> {
        Ok(self.record()?.workdir)
    }

    /// Where its guest's files are kept.
    pub fn storage(&self) -> VmStorage<'_> {
        VmStorage::Run(&self.directory)
    }

    /// Records what the guest was lent. From here on the run is kept until its changes are back, or are discarded.
    pub fn begin(&self, lent: CopyIn, limits: &Limits) -> Result<(), VmError> {
        let account = GuestAccount { env: Vec::new(), host_ports: Vec::new(), ..lent.share().account().clone() };
        let workdir = lent.share().workdir().into();
        let record = Record { format: FORMAT, workdir, account, memory: limits.get(MEMORY) };
        let write = || {
            let mut loan = BufWriter::new(File::create_new(self.directory.join(LOAN))?);
            serde_json::to_writer(&mut loan, lent.loan())?;
            loan.into_inner()?.sync_all()?;
            weir_files::replace(self.directory.join(RECORD), serde_json::to_vec(&record)?, 0o600)?;
            self.directory.ancestors().skip(1).take(2).try_for_each(|above| File::open(above)?.sync_all())
        };
        write().step_at("write to", &self.directory)
    }

    /// Ends whatever still runs in the guest, and applies its changes. After an error the run is kept.
    ///
    /// Setting `interrupted` stops the copy, unless the host's files have begun to change.
    pub fn copy_back(&self, vm: &Vm, interrupted: &AtomicBool) -> Result<ConflictReport, VmError> {
        self.attempt(vm, interrupted, false)
    }

    /// Boots the guest from its disk, with no command and no network, and applies its changes.
    pub fn recover(&self) -> Result<ConflictReport, VmError> {
        let Record { account, memory, .. } = self.record()?;
        // The run may have failed on these very limits.
        let ceilings = [TREE_ENTRIES, DISK, ANSWER].map(|limit| (limit, limit.row().ceiling));
        let mut settings = Settings::default();
        for (limit, figure) in ceilings.into_iter().chain([(MEMORY, memory), (CPUS, 1)]) {
            settings
                .set_value(Layer::Operator, limit, figure)
                .map_err(|_| VmError::RunFormat(self.directory.clone()))?;
        }
        let image = (&ImageStore::new(&self.state), ImageStore::DEFAULT);
        let (vm, _) = Vm::start(image, self.storage(), &account, &Limits::new(&settings))?;
        vm.await_boot()?;
        self.attempt(&vm, &AtomicBool::new(false), true)
    }

    /// Deletes the run, and with it the changes that are not on the host.
    pub fn discard(&self) -> Result<(), VmError> {
        remove_staging(&self.id, &self.loan().map(|loan| loan.trees).unwrap_or_default(), &self.directory);
        fs::remove_file(self.directory.join(RECORD)).step_at("remove", &self.directory)
    }

    fn attempt(&self, vm: &Vm, interrupted: &AtomicBool, is_recovery: bool) -> Result<ConflictReport, VmError> {
        let loan = self.loan()?;
        let trees = loan.trees.clone();
        let (reached, turn) = (Cell::new(Phase::Stage), Cell::new(None));
        let checkpoint = |phase| {
            if reached.get() != Phase::Apply && interrupted.load(Ordering::Relaxed) {
                return Err(io::Error::other("it was interrupted"));
            }
            match (reached.get(), phase) {
                (Phase::Stage, Phase::Check) => {
                    if !is_recovery {
                        self.mark(ENDED)?;
                    }
                    turn.set(self.await_turn(interrupted, &vm.limits));
                }
                (Phase::Check, Phase::Apply) => self.mark(APPLYING)?,
                _ => return Ok(()),
            }
            reached.set(phase);
            Ok(())
        };
        let conflicts = self.state.join("conflicts");
        // A guest that was cut off may have been half way through rewriting a file.
        let was_cut_off = is_recovery && !self.directory.join(ENDED).exists();
        let attempt = Attempt {
            id: &self.id,
            source: vm,
            checkpoint: &checkpoint,
            is_resumed: self.directory.join(APPLYING).exists(),
            conflicts_dir: conflicts.join(&self.id),
            backup_dir: was_cut_off.then(|| conflicts.join(format!("{}-replaced", self.id))),
            scratch_dir: &self.directory,
            limits: &vm.limits,
        };
        remove_staging(&self.id, &trees, &self.directory);
        let outcome = attempt.run(loan);
        remove_staging(&self.id, &trees, &self.directory);
        match outcome {
            Ok(conflicts) => {
                fs::remove_file(self.directory.join(RECORD)).step_at("remove", &self.directory)?;
                Ok(conflicts)
            }
            Err(source) => {
                let source = vm.disk_failure().map_or(source, io::Error::other);
                Err(VmError::CopyBack { source, has_begun: self.directory.join(APPLYING).exists() })
            }
        }
    }

    /// Lets runs that end together apply their changes one after another. Each step checks its own path too, so it is
    /// safe to go ahead without the lock.
    fn await_turn(&self, interrupted: &AtomicBool, limits: &Limits) -> Option<File> {
        let (lock, due) = (File::open(&self.state).ok()?, patient::answer_deadline(limits));
        while matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            if Instant::now() >= due || interrupted.load(Ordering::Relaxed) {
                return None;
            }
            thread::sleep(LOCK_RETRY);
        }
        Some(lock)
    }

    fn mark(&self, name: &str) -> io::Result<()> {
        weir_files::replace(self.directory.join(name), "", 0o600)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", self.directory.display())))
    }

    fn has_changes(&self) -> bool {
        // Only a record that is known to be absent lets the disk go.
        !self.directory.join(RECORD).symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    fn record(&self) -> Result<Record, VmError> {
        let path = self.directory.join(RECORD);
        let text = weir_files::read(&path, MESSAGE_BYTES.row().default).step_at("read", &path)?;
        let record = serde_json::from_slice::<Record>(&text).ok().filter(|record| record.format == FORMAT);
        record.ok_or(VmError::RunFormat(path))
    }

    fn loan(&self) -> Result<Manifest, VmError> {
        let path = self.directory.join(LOAN);
        let file = weir_files::open(&path).step_at("read", &path)?;
        serde_json::from_reader(BufReader::new(file)).map_err(|_| VmError::RunFormat(path))
    }
}

impl Drop for VmRun {
    fn drop(&mut self) {
        if !self.has_changes() {
            // What stays is deleted by the next run.
            let _ = fs::remove_dir_all(&self.directory);
        }
    }
}

impl ChangeSource for Vm {
    fn changes(&self, tree: &Path) -> io::Result<Box<dyn Read>> {
        entries(self, &Call::Changes(tree.into()))
    }

    fn directory(&self, tree: &Path, directory: &Path) -> io::Result<Box<dyn Read>> {
        entries(self, &Call::Directory { tree: tree.into(), directory: directory.into() })
    }
}

fn entries(vm: &Vm, call: &Call) -> io::Result<Box<dyn Read>> {
    let mut stream = vm.call(call)?;
    vm.outcome(&mut stream)?;
    Ok(Box::new(stream))
}
