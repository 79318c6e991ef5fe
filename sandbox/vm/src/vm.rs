//! A guest, from its start to its suspension. Whatever here is not `async` blocks, for at most its limits.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use serde_json::json;
use tokio::sync::watch;
use weir_limits::Limits;
use weir_limits::backend::{MEMORY, PROCESSES};

use super::channel::{Channel, CloseReason, Side};
use super::error::{StepContext, VmError};
use super::image::Fallback;
use super::message::{self, Call, Done, GuestAccount, GuestConnection};
use super::patient::{BlockingStream, block_on};
use super::qemu::{Hardware, Launch, Memory, Qemu};
use super::qmp::{self, Monitor};
use super::snapshot::{Draft, Slot};
use super::{ChannelStream, Image, ImageStore, disk, initramfs, lock};

/// Where a guest's files are kept.
pub enum VmStorage<'a> {
    /// In the directory of a [`Run`](super::Run). The guest cannot be suspended.
    Run(&'a Path),
    /// In a directory that outlives it.
    LongLived {
        /// Gets the disk, and links to the image, at the first start.
        directory: &'a Path,
        /// Where its memory is while it is suspended, and only then.
        snapshot: &'a Path,
    },
}

/// What a guest started with.
#[derive(Debug)]
pub enum VmStart {
    /// Its memory, and what was given to [`Vm::suspend`] to keep with it.
    Resumed(String),
    /// Only its files. If there was a snapshot, this is why it was of no use.
    Cold(Option<String>),
}

/// A running guest. Dropping it kills it.
pub struct Vm {
    qemu: Qemu,
    monitor: Mutex<Monitor>,
    port: UnixStream,
    /// A suspension that fails is followed by a new channel.
    channel: watch::Sender<Channel>,
    disk: File,
    slot: Option<Slot>,
    pub(super) limits: Limits,
}

impl Vm {
    /// Restores the guest if it has a snapshot that is still good, and otherwise begins to boot it.
    ///
    /// It is ready once [`Vm::greet`] has returned.
    pub fn start(
        (images, image): (&ImageStore, &str),
        storage: VmStorage<'_>,
        account: &GuestAccount,
        limits: &Limits,
    ) -> Result<(Vm, VmStart), VmError> {
        let hardware = Hardware::new(limits)?;
        let (directory, snapshot) = match storage {
            VmStorage::Run(directory) => (directory, None),
            VmStorage::LongLived { directory, snapshot } => (directory, Some(snapshot)),
        };
        let fallback = if snapshot.is_some() { Fallback::Copy } else { Fallback::SymbolicLink };
        let image = kept_image(&directory.join("image"), fallback, || images.open(image))?;
        let disk = disk::open(&directory.join("disk"), limits)?;
        let slot = snapshot.map(|snapshot| Slot::new(snapshot, &image.digest, hardware)).transpose();
        let mut slot = slot.step("read the disk's generation")?;
        let launch = Launch { hardware, image: &image, disk: &disk, is_recoverable: slot.is_none() };
        let restored = match slot.as_ref().and_then(Slot::open) {
            Some(Ok((header, memory))) => restore(&launch, &header.machine, memory, limits)?
                .map(|running| (running, VmStart::Resumed(header.memo)))
                .map_err(|error| Some(error.to_string())),
            Some(Err(cause)) => Err(Some(cause.to_owned())),
            None => Err(None),
        };
        let ((qemu, mut monitor, port), began) = match restored {
            Ok(restored) => restored,
            Err(cause) => (boot(&launch, account, limits)?, VmStart::Cold(cause)),
        };
        slot.iter_mut().try_for_each(Slot::spend).step("invalidate the snapshot")?;
        let channel =
            qemu.watch_disk(limits).and_then(|()| monitor.ask("cont", json!({}))).and_then(|_| begin(&port, limits));
        let channel = watch::Sender::new(channel.step("start the VM").map_err(|error| qemu.explain(error))?);
        Ok((Vm { qemu, monitor: Mutex::new(monitor), port, channel, disk, slot, limits: limits.clone() }, began))
    }

    /// Waits for the guest, sets its clock, and has it trust the certificates in `ca_pem`.
    pub fn finish_boot(&self, ca_pem: &str) -> Result<(), VmError> {
        // The time is read only once the guest is there to take it.
        let greeted = self.trust(ca_pem).and_then(|()| self.set_clock());
        greeted.step("start the VM").map_err(|error| self.qemu.explain(error))
    }

    /// Waits for a guest that will have no network.
    pub(super) fn await_boot(&self) -> Result<(), VmError> {
        self.set_clock().step("start the VM").map_err(|error| self.qemu.explain(error))
    }

    /// The error on its disk that ended the guest, if one did.
    pub(super) fn disk_failure(&self) -> Option<VmError> {
        self.qemu.disk_failure()
    }

    fn trust(&self, pem: &str) -> io::Result<()> {
        let call = Call::Trust(pem.into());
        if serde_json::to_vec(&call)?.len() <= self.limits.size(weir_limits::vm::FRAME_BYTES) {
            return self.command(&call);
        }
        let mut stream = self.call(&Call::TrustBundle)?;
        message::send(&mut stream, &pem).and_then(|()| self.outcome(&mut stream))
    }

    /// A stream to the agent, for one call.
    pub async fn open_agent_stream(&self) -> io::Result<ChannelStream> {
        self.channel().open(&serde_json::to_vec(&Call::Agent)?).await
    }

    /// A stream to a server on the guest's loopback. It is cut if there is none.
    pub async fn connect(&self, port: u16) -> io::Result<ChannelStream> {
        self.channel().open(&serde_json::to_vec(&Call::Connect(port))?).await
    }

    /// The guest's next connection. Cancel-safe. Never returns once the guest has ended.
    pub async fn accept(&self) -> (ChannelStream, GuestConnection) {
        let mut channels = self.channel.subscribe();
        loop {
            let channel = channels.borrow_and_update().clone();
            while let Some((stream, note)) = channel.accept().await {
                if let Ok(opening) = serde_json::from_slice(&note) {
                    return (stream, opening);
                }
                tokio::task::yield_now().await;
            }
            // We hold the sender, so this cannot fail.
            let _ = channels.changed().await;
        }
    }

    /// Follows every link in `path` as the guest would. `None` if it does not exist there.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let mut stream = self.call(&Call::Resolve(path.into())).ok()?;
        message::receive(&mut stream, &self.limits).ok()?
    }

    /// The names of some repositories that the guest has made in `directory`, by its own word.
    pub fn repositories_in(&self, directory: &Path) -> Vec<String> {
        let stream = self.call(&Call::Repositories(directory.into()));
        stream.and_then(|mut stream| message::receive(&mut stream, &self.limits)).unwrap_or_default()
    }

    /// Returns, with the cause, once the guest has ended or has lost its channel. QEMU has gone by then. Cancel-safe.
    pub async fn wait_for_exit(&self) -> VmError {
        let source = match self.channel().closed().await {
            CloseReason::ProtocolError(violation) => io::Error::other(violation),
            CloseReason::Goodbye | CloseReason::PortClosed => io::Error::other("it has ended"),
        };
        self.qemu.explain(VmError::Step { action: "reach the VM", path: None, source })
    }

    /// Ends the guest, and with it whatever waits for the guest.
    pub fn kill(&self) {
        self.qemu.kill();
    }

    /// Writes the guest's memory to its snapshot and ends QEMU. `memo` is asked for once the guest can change nothing.
    ///
    /// After an error the guest runs on, though its connections are cut, or else [`Vm::ended`] returns.
    pub fn suspend(&self, memo: impl FnOnce() -> String) -> Result<(), VmError> {
        let slot = self.slot.as_ref().ok_or(io::ErrorKind::Unsupported).step("suspend a temporary VM")?;
        self.command(&Call::Sync).step("sync the VM's files")?;
        let (channel, mut monitor) = (self.channel(), lock(&self.monitor));
        channel.send_goodbye();
        if !matches!(block_on(&self.limits, channel.closed()), Ok(CloseReason::Goodbye)) {
            self.qemu.kill();
            return Err(io::Error::other("it did not let go of its channel, and was ended")).step("suspend the VM");
        }
        match self.save(&mut monitor, slot, memo) {
            Ok(draft) => {
                self.qemu.kill();
                slot.publish(draft).step("write the snapshot")
            }
            Err(error) => {
                if self.carry_on(&mut monitor).is_err() {
                    self.qemu.kill();
                }
                Err(error).step("write the snapshot")
            }
        }
    }

    fn save(&self, monitor: &mut Monitor, slot: &Slot, memo: impl FnOnce() -> String) -> io::Result<Draft> {
        monitor.ask("stop", json!({}))?;
        let mut draft = slot.draft(monitor.machine()?, memo())?;
        // QEMU's default is meant to spare a network.
        monitor.ask("migrate-set-parameters", json!({"max-bandwidth": 1u64 << 40}))?;
        // Nothing changes while the guest is stopped, so each page is written once.
        let mut memory = monitor.migrate("migrate")?.take(2 * self.limits.get(MEMORY));
        copy_in_blocks(&mut memory, &mut draft.file).map_err(|error| qmp::named(error, &self.limits))?;
        drop(memory);
        monitor.await_migration()?;
        draft.file.sync_all().and_then(|()| self.disk.sync_all()).map(|()| draft)
    }

    fn carry_on(&self, monitor: &mut Monitor) -> io::Result<()> {
        // A migration that was cut short has to notice before the guest may run.
        if monitor.ask("query-migrate", json!({}))?.get("status").is_some() {
            let _ = monitor.await_migration();
        }
        monitor.ask("cont", json!({}))?;
        self.channel.send_replace(begin(&self.port, &self.limits)?);
        self.set_clock()
    }

    fn set_clock(&self) -> io::Result<()> {
        self.command(&Call::SetClock(SystemTime::now()))
    }

    pub(super) fn call(&self, call: &Call) -> io::Result<BlockingStream> {
        let stream = block_on(&self.limits, self.channel().open(&serde_json::to_vec(call)?))??;
        Ok(BlockingStream::new(stream, &self.limits))
    }

    pub(super) fn command(&self, call: &Call) -> io::Result<()> {
        self.outcome(&mut self.call(call)?)
    }

    pub(super) fn outcome(&self, stream: &mut BlockingStream) -> io::Result<()> {
        message::receive::<Done>(stream, &self.limits)?.map_err(|cause| io::Error::other(weir_text::printable(&cause)))
    }

    fn channel(&self) -> Channel {
        self.channel.borrow().clone()
    }
}

/// QEMU with its guest not yet running, its monitor, and the guest's port.
type Paused = (Qemu, Monitor, UnixStream);

fn kept_image(
    path: &Path,
    fallback: Fallback,
    named: impl FnOnce() -> Result<Image, VmError>,
) -> Result<Image, VmError> {
    if !path.exists() {
        named()?.keep_at(path, fallback).step_at("link the image to", path)?;
    }
    Image::open(path)?.ok_or_else(|| VmError::ImageFormat(path.into()))
}

fn boot(launch: &Launch<'_>, account: &GuestAccount, limits: &Limits) -> Result<Paused, VmError> {
    let built = initramfs::build(&launch.image.modules, account, limits.get(PROCESSES), launch.is_recoverable);
    let (initramfs, program) = built.step("make the initramfs")?;
    // The kernel unpacks the archive into half of what it and the archive leave free. A debug build's is large.
    let least = 96 + 3 * (initramfs.metadata().step("make the initramfs")?.len() >> 20);
    if limits.get(MEMORY) >> 20 < least {
        return Err(VmError::TooLittleMemory(least));
    }
    let (qemu, socket, port) = launch.spawn(Memory::Fresh(&initramfs, &program), limits)?;
    let monitor = Monitor::new(socket, limits).step("start QEMU").map_err(|error| qemu.explain(error))?;
    Ok((qemu, monitor, port))
}

/// The outer error leaves the snapshot for another try. The inner one says that QEMU will never take it.
fn restore(
    launch: &Launch<'_>,
    machine: &str,
    mut memory: File,
    limits: &Limits,
) -> Result<Result<Paused, VmError>, VmError> {
    let (qemu, socket, port) = launch.spawn(Memory::Saved(machine), limits)?;
    let loaded = Monitor::new(socket, limits).and_then(|mut monitor| {
        let mut incoming = monitor.migrate("migrate-incoming")?;
        copy_in_blocks(&mut memory, &mut incoming).map_err(|error| qmp::named(error, limits))?;
        drop(incoming);
        monitor.await_migration().map(|()| monitor)
    });
    match loaded.step("load the snapshot") {
        Ok(monitor) => Ok(Ok((qemu, monitor, port))),
        Err(error) => match qemu.explain(error) {
            VmError::Console { source, console } if REFUSALS.iter().any(|words| console.contains(words)) => {
                Ok(Err(VmError::Console { source, console }))
            }
            passing => Err(passing),
        },
    }
}

/// How QEMU says that the fault is the snapshot's, and not a lack of memory or a signal.
const REFUSALS: [&str; 2] = ["load of migration failed", "unsupported machine type"];

/// The guest sends nothing until it has read this first byte, so none of its frames is lost with a snapshot.
fn begin(mut port: &UnixStream, limits: &Limits) -> io::Result<Channel> {
    port.write_all(&[message::VERSION])?;
    Ok(Channel::start(Side::Host, (port.try_clone()?, port.try_clone()?), limits)?.0)
}

/// `io::copy` would move 8 KiB at a time.
fn copy_in_blocks(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
    io::copy(&mut io::BufReader::with_capacity(256 * 1024, from), to).map(drop)
}
