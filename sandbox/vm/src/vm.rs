//! The host's handle to a running guest: starting it, making calls to it, and suspending it.
//!
//! All traffic with the guest crosses one serial port, which the [`Channel`] multiplexes into
//! streams. QEMU itself is controlled through its [`Monitor`].
//!
//! The methods that are not `async` block the calling thread, and each of their waits is bounded by
//! `vm.answer_timeout`.

mod launch;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use tokio::sync::watch;
use weir_limits::vm::FRAME_BYTES;
use weir_limits::{Limits, lock};

use self::launch::PausedGuest;
pub use self::launch::VmStart;
use crate::account::GuestAccount;
use crate::blocking::{BlockingStream, block_on};
use crate::channel::{Channel, ChannelStream, CloseReason, Side};
use crate::connection::GuestConnection;
use crate::copy_back::ChangeSource;
use crate::disk;
use crate::error::{ErrorContext, VmError};
use crate::image::{Image, ImageStore, LinkFallback};
use crate::message::{self, CallOutcome, HostCall, PROTOCOL_VERSION};
use crate::qemu::{Hardware, Monitor, QemuCommand, QemuProcess};
use crate::snapshot::{PendingSnapshot, SnapshotStore};

/// The arguments of [`Vm::start`].
pub struct VmOptions<'a> {
    /// The store in which to look for `image_name`.
    pub images: &'a ImageStore,
    /// The image to boot. It is used only at the first start, after which the guest keeps its own
    /// links to the image.
    pub image_name: &'a str,
    /// Where the guest's disk and snapshot are kept.
    pub storage: VmStorage<'a>,
    /// The user that programs run as. A guest that is restored from a snapshot keeps the user that
    /// it booted with.
    pub account: &'a GuestAccount,
}

/// Tells where a guest's files are kept on the host.
#[derive(Clone, Copy)]
pub enum VmStorage<'a> {
    /// The files are in the directory of a [`VmRun`](crate::VmRun). Such a guest cannot be
    /// suspended.
    Run(&'a Path),
    /// The files are in the directory of a long-lived sandbox.
    LongLived {
        /// The directory that gets the disk, and links to the image, at the first start.
        directory: &'a Path,
        /// The file that holds the guest's memory. It exists only while the guest is suspended.
        snapshot: &'a Path,
    },
}

/// A running guest. Dropping it kills the guest.
pub struct Vm {
    qemu: QemuProcess,
    monitor: Mutex<Monitor>,
    port: UnixStream,
    /// The current channel. A suspension closes it, so one that fails replaces it with a new
    /// channel.
    channel: watch::Sender<Channel>,
    disk: File,
    /// This is `None` for a guest that cannot be suspended.
    snapshots: Option<SnapshotStore>,
    pub(crate) limits: Limits,
}

impl Vm {
    /// Restores the guest if it has a valid snapshot, and otherwise begins to boot it.
    ///
    /// It returns while the guest is still booting. The guest is ready once [`Vm::finish_boot`] has
    /// returned.
    pub fn start(options: &VmOptions<'_>, limits: &Limits) -> Result<(Vm, VmStart), VmError> {
        let hardware = Hardware::new(limits)?;
        let (VmStorage::Run(directory) | VmStorage::LongLived { directory, .. }) = options.storage;
        let image = open_linked_image(&directory.join("image"), options)?;
        let disk = disk::open(&directory.join("disk"), limits)?;
        let mut snapshots = match options.storage {
            VmStorage::Run(_) => None,
            VmStorage::LongLived { snapshot, .. } => Some(
                SnapshotStore::new(snapshot, &image.digest, hardware)
                    .context("read the disk's generation")?,
            ),
        };

        let command = QemuCommand {
            hardware,
            image: &image,
            disk: &disk,
        };
        let PausedGuest {
            qemu,
            mut monitor,
            port,
            start,
        } = launch::restore_or_boot(&command, snapshots.as_ref(), options.account, limits)?;
        // Once the guest runs, it may write to its disk, which the snapshot would then no longer
        // match.
        if let Some(snapshots) = &mut snapshots {
            snapshots.invalidate().context("invalidate the snapshot")?;
        }

        let mut run_guest = || {
            qemu.watch_disk(limits)?;
            monitor.run_guest()?;
            start_channel(&port, limits)
        };
        let channel = run_guest()
            .context("start the VM")
            .map_err(|error| qemu.kill_and_diagnose(error))?;
        tracing::debug!(
            kvm = hardware.kvm,
            resumed = matches!(start, VmStart::Resumed { .. }),
            "started a VM"
        );

        let vm = Vm {
            qemu,
            monitor: Mutex::new(monitor),
            port,
            channel: watch::Sender::new(channel),
            disk,
            snapshots,
            limits: limits.clone(),
        };
        Ok((vm, start))
    }

    /// Waits until the guest answers, has it trust the certificates in `ca_pem`, and sets its
    /// clock.
    pub fn finish_boot(&self, ca_pem: &str) -> Result<(), VmError> {
        // The clock is set last, because the first call waits for the whole boot, and a time sent
        // with it would be stale.
        let outcome = self
            .add_trusted_roots(ca_pem)
            .and_then(|()| self.set_clock());
        outcome
            .context("start the VM")
            .map_err(|error| self.qemu.kill_and_diagnose(error))
    }

    /// Waits until a guest answers that will have no network, and so needs no certificates.
    pub(crate) fn finish_offline_boot(&self) -> Result<(), VmError> {
        self.set_clock()
            .context("start the VM")
            .map_err(|error| self.qemu.kill_and_diagnose(error))
    }

    /// Returns the disk error that ended the guest, if there was one.
    pub(crate) fn disk_failure(&self) -> Option<VmError> {
        self.qemu.disk_failure()
    }

    /// Opens a stream, for one call, to the agent, which is weir's process in the guest that runs
    /// commands.
    pub async fn open_agent_stream(&self) -> io::Result<ChannelStream> {
        self.open_stream(&HostCall::Agent).await
    }

    /// Opens a stream to a server on the guest's loopback interface. The stream is reset if nothing
    /// listens on `port`.
    pub async fn connect(&self, port: u16) -> io::Result<ChannelStream> {
        self.open_stream(&HostCall::Connect(port)).await
    }

    /// Returns the guest's next outbound connection. This is cancel-safe, and never returns once
    /// the guest has exited.
    pub async fn accept(&self) -> (ChannelStream, GuestConnection) {
        let mut channels = self.channel.subscribe();
        loop {
            let channel = channels.borrow_and_update().clone();
            while let Some((stream, header)) = channel.accept().await {
                if let Ok(connection) = serde_json::from_slice(&header) {
                    return (stream, connection);
                }
                // A guest that floods the host with malformed headers must not starve other tasks.
                tokio::task::yield_now().await;
            }
            // This fails only when the sender is dropped, and `self` owns the sender.
            let _ = channels.changed().await;
        }
    }

    /// Resolves the symbolic links in `path` within the guest. Returns `None` if the path does not
    /// exist there.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let mut stream = self.begin_call(&HostCall::Resolve(path.into())).ok()?;
        message::receive(&mut stream, &self.limits).ok()?
    }

    /// Returns the names of a few git repositories that the guest says it has created in
    /// `directory`.
    pub fn repositories_in(&self, directory: &Path) -> Vec<String> {
        let Ok(mut stream) = self.begin_call(&HostCall::Repositories(directory.into())) else {
            return Vec::new();
        };
        message::receive(&mut stream, &self.limits).unwrap_or_default()
    }

    /// Waits until the guest exits or its channel closes, kills QEMU, and returns the cause. This
    /// is cancel-safe.
    pub async fn wait_for_exit(&self) -> VmError {
        let source = match self.current_channel().closed().await {
            CloseReason::ProtocolError(error) => io::Error::other(error),
            CloseReason::Goodbye | CloseReason::PortClosed => io::Error::other("it has ended"),
        };
        self.qemu.kill_and_diagnose(VmError::Operation {
            action: "reach the VM",
            path: None,
            source,
        })
    }

    /// Kills the guest, which also fails every call that is waiting for it.
    pub fn kill(&self) {
        self.qemu.kill();
    }

    /// Writes the guest's memory to its snapshot, and ends QEMU.
    ///
    /// `supervisor_state` is called once the guest is paused, and its result is stored in the
    /// snapshot. After an error, either the guest keeps running with its connections reset, or
    /// [`Vm::wait_for_exit`] returns.
    pub fn suspend(&self, supervisor_state: impl FnOnce() -> String) -> Result<(), VmError> {
        let snapshots = self
            .snapshots
            .as_ref()
            .ok_or(io::ErrorKind::Unsupported)
            .context("suspend a temporary VM")?;
        self.call(&HostCall::Sync).context("sync the VM's files")?;

        // The channel is shut down first, so that the snapshot holds no half-sent frame.
        let channel = self.current_channel();
        let mut monitor = lock(&self.monitor);
        channel.send_goodbye();
        if !matches!(
            block_on(&self.limits, channel.closed()),
            Ok(CloseReason::Goodbye)
        ) {
            self.qemu.kill();
            return Err(io::Error::other(
                "it did not close its channel, and was ended",
            ))
            .context("suspend the VM");
        }

        match self.write_snapshot(&mut monitor, snapshots, supervisor_state) {
            Ok(pending) => {
                self.qemu.kill();
                snapshots.commit(pending).context("write the snapshot")
            }
            Err(error) => {
                if self.continue_after_failed_suspension(&mut monitor).is_err() {
                    self.qemu.kill();
                }
                Err(error).context("write the snapshot")
            }
        }
    }

    /// Pauses the guest, saves its memory, and syncs both the snapshot and the disk.
    fn write_snapshot(
        &self,
        monitor: &mut Monitor,
        snapshots: &SnapshotStore,
        supervisor_state: impl FnOnce() -> String,
    ) -> io::Result<PendingSnapshot> {
        monitor.pause_guest()?;
        let mut pending = snapshots.begin(monitor.machine_type()?, supervisor_state())?;
        monitor.save_memory(&mut pending.file)?;
        pending.file.sync_all()?;
        self.disk.sync_all()?;
        Ok(pending)
    }

    fn continue_after_failed_suspension(&self, monitor: &mut Monitor) -> io::Result<()> {
        monitor.wait_for_abandoned_migration()?;
        monitor.run_guest()?;
        self.channel
            .send_replace(start_channel(&self.port, &self.limits)?);
        self.set_clock()
    }

    fn add_trusted_roots(&self, pem: &str) -> io::Result<()> {
        let call = HostCall::Trust(pem.into());
        let fits_in_header = serde_json::to_vec(&call)?.len() <= self.limits.size(FRAME_BYTES);
        if fits_in_header {
            return self.call(&call);
        }
        let mut stream = self.begin_call(&HostCall::TrustBundle)?;
        message::send(&mut stream, &pem)?;
        self.read_outcome(&mut stream)
    }

    fn set_clock(&self) -> io::Result<()> {
        self.call(&HostCall::SetClock(SystemTime::now()))
    }

    /// Makes a call that has no body, and waits for its outcome.
    pub(crate) fn call(&self, call: &HostCall) -> io::Result<()> {
        self.read_outcome(&mut self.begin_call(call)?)
    }

    /// Makes a call whose body `write_body` sends, and waits for its outcome.
    pub(crate) fn call_with_body(
        &self,
        call: &HostCall,
        write_body: impl FnOnce(&mut BlockingStream) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut stream = self.begin_call(call)?;
        match write_body(&mut stream) {
            Ok(()) => self.read_outcome(&mut stream),
            // A guest that stops reading has sent its reason, which is the better error.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.read_outcome(&mut stream).and(Err(error))
            }
            Err(error) => Err(error),
        }
    }

    /// Makes a call whose outcome is followed by tree entries, and returns the stream of those
    /// entries.
    fn call_for_entries(&self, call: &HostCall) -> io::Result<Box<dyn Read>> {
        let mut stream = self.begin_call(call)?;
        self.read_outcome(&mut stream)?;
        Ok(Box::new(stream))
    }

    fn begin_call(&self, call: &HostCall) -> io::Result<BlockingStream> {
        let stream = block_on(&self.limits, self.open_stream(call))??;
        Ok(BlockingStream::new(stream, &self.limits))
    }

    fn read_outcome(&self, stream: &mut BlockingStream) -> io::Result<()> {
        let outcome: CallOutcome = message::receive(stream, &self.limits)?;
        outcome.map_err(|cause| io::Error::other(weir_text::printable(&cause)))
    }

    async fn open_stream(&self, call: &HostCall) -> io::Result<ChannelStream> {
        self.current_channel()
            .open(&serde_json::to_vec(call)?)
            .await
    }

    fn current_channel(&self) -> Channel {
        self.channel.borrow().clone()
    }
}

impl ChangeSource for Vm {
    fn changes(&self, tree: &Path) -> io::Result<Box<dyn Read>> {
        self.call_for_entries(&HostCall::Changes(tree.into()))
    }

    fn directory(&self, tree: &Path, directory: &Path) -> io::Result<Box<dyn Read>> {
        self.call_for_entries(&HostCall::Directory {
            tree: tree.into(),
            directory: directory.into(),
        })
    }
}

/// Opens the guest's own links to its image at `path`, creating them at the first start.
fn open_linked_image(path: &Path, options: &VmOptions<'_>) -> Result<Image, VmError> {
    if !path.exists() {
        let fallback = match options.storage {
            VmStorage::Run(_) => LinkFallback::SymbolicLink,
            VmStorage::LongLived { .. } => LinkFallback::Copy,
        };
        options
            .images
            .open(options.image_name)?
            .link_files_at(path, fallback)
            .context_at("link the image to", path)?;
    }
    Image::open(path)?.ok_or_else(|| VmError::ImageFormat(path.into()))
}

/// Starts a channel on the port. The guest sends nothing until it has read the version byte, so no
/// frame of its is lost in a snapshot.
fn start_channel(mut port: &UnixStream, limits: &Limits) -> io::Result<Channel> {
    port.write_all(&[PROTOCOL_VERSION])?;
    let (channel, _writer_thread) =
        Channel::start(Side::Host, port.try_clone()?, port.try_clone()?, limits)?;
    Ok(channel)
}
