//! One QEMU process: its hardware, its command line, and the end of what it printed.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::{env, thread};

use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::backend::{CPUS, MEMORY};
use weir_limits::vm::CONSOLE_BYTES;

use super::confine::Jail;
use super::error::{StepContext, VmError};
use super::guest::MARK;
use super::qmp::Monitor;
use super::tools::{MKE2FS, QEMU};
use super::{Image, ImageStore, lock};
use weir_native::{CheckStatus, DoctorCheck};
use weir_sys::process::ChildProcess;

/// The kernel, the initramfs twice while it is unpacked, and an interpreter.
const LEAST_MEBIBYTES: u64 = 256;
pub(super) const KVM: &str = "/dev/kvm";
/// A panic ends QEMU at once. The rest skips checks that are slow or that misfire when the processor is emulated.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 no_timer_check cryptomgr.notests tsc=reliable nosoftlockup";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Hardware {
    pub(super) mebibytes: u64,
    pub(super) cpus: u64,
    pub(super) kvm: bool,
}

/// What QEMU is started with.
pub(super) struct Launch<'a> {
    pub(super) hardware: Hardware,
    pub(super) image: &'a Image,
    pub(super) disk: &'a File,
    /// Whether the host will want the guest's files even if it is killed.
    pub(super) is_recoverable: bool,
}

pub(super) enum Memory<'a> {
    /// With this initramfs, and the words that run its init.
    Fresh(&'a File, &'a [String]),
    /// To be restored, for this type of machine.
    Saved(&'a str),
}

/// QEMU, whose guest waits to be told to run. Dropping it kills it.
pub(super) struct Qemu {
    process: Arc<ChildProcess>,
    /// A second monitor, which only listens.
    events: UnixStream,
    /// The system's words for the first error on the guest's disk.
    disk_failure: Arc<OnceLock<String>>,
    console: Arc<Mutex<VecDeque<u8>>>,
    listener: Mutex<Option<thread::JoinHandle<()>>>,
}

impl Hardware {
    pub(super) fn new(limits: &Limits) -> Result<Hardware, VmError> {
        match limits.get(MEMORY) >> 20 {
            ..LEAST_MEBIBYTES => Err(VmError::TooLittleMemory(LEAST_MEBIBYTES)),
            mebibytes => Ok(Hardware { mebibytes, cpus: limits.get(CPUS), kvm: why_not_kvm().is_none() }),
        }
    }
}

/// A KVM that is not backed by the processor opens like any other, and then hangs an ordinary kernel.
fn why_not_kvm() -> Option<String> {
    if env::var_os("WEIR_NO_KVM").is_some_and(|value| !value.is_empty()) {
        return Some("WEIR_NO_KVM is set".into());
    }
    if let Err(error) = File::options().read(true).write(true).open(KVM) {
        return Some(format!("{KVM}: {error}"));
    }
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let is_backed = processor.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    (!is_backed).then(|| "the processor offers neither VT-x nor AMD-V".into())
}

/// Whether a VM can start here, and how fast it would be.
pub fn check_support(images: &ImageStore) -> DoctorCheck {
    let ready = QEMU.find().and(MKE2FS.find()).and_then(|_| images.open(ImageStore::DEFAULT));
    let ceilings = "with exact ceilings on memory, processors, processes and disk";
    let (verdict, detail) = match (ready, why_not_kvm()) {
        (Err(error), _) => (CheckStatus::Limited, format!("`--backend vm` cannot be used yet: {error}")),
        (_, Some(cause)) => {
            (CheckStatus::Limited, format!("QEMU would run in slow software emulation ({cause}), {ceilings}"))
        }
        (_, None) => (CheckStatus::Passed, format!("QEMU would use KVM, {ceilings}")),
    };
    DoctorCheck { name: "vm", status: verdict, detail }
}

impl Launch<'_> {
    /// Returns QEMU, its monitor's socket and the guest's port.
    pub(super) fn spawn(&self, memory: Memory<'_>, limits: &Limits) -> Result<(Qemu, UnixStream, UnixStream), VmError> {
        let program = QEMU.find()?;
        let start = || {
            let ((monitor, their_monitor), (port, their_port)) = (UnixStream::pair()?, UnixStream::pair()?);
            let (events, their_events) = UnixStream::pair()?;
            let (output, their_output) = io::pipe()?;
            let mut readable = vec![self.image.root.as_fd(), self.image.kernel.as_fd()];
            let mut handed = vec![self.disk.as_fd(), their_monitor.as_fd(), their_events.as_fd(), their_port.as_fd()];
            if let Memory::Fresh(initramfs, _) = memory {
                handed.push(initramfs.as_fd());
            }
            let arguments = self.arguments(memory, [&their_monitor, &their_events, &their_port]);
            let jail = Jail::new(&program, &arguments, &readable, self.disk.as_fd(), self.hardware.kvm)?;
            handed.append(&mut readable);
            let handed = handed.iter().map(AsRawFd::as_raw_fd).collect();
            let qemu = Qemu::start(move || jail.spawn(handed, their_output.into()), output, events, limits)?;
            io::Result::Ok((qemu, monitor, port))
        };
        start().step_at("start", &program)
    }

    /// Every file is named by a descriptor, so no path of the user's is parsed as options.
    fn arguments(&self, memory: Memory<'_>, sockets: [&UnixStream; 3]) -> Vec<String> {
        let Hardware { mebibytes, cpus, kvm } = self.hardware;
        let path = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());
        let (root, kernel, disk) = (path(&self.image.root), path(&self.image.kernel), path(self.disk));
        let [monitor, events, port] = sockets.map(AsRawFd::as_raw_fd);
        let processor = if kvm { "kvm -cpu host" } else { "tcg,tb-size=256 -cpu max,la57=off" };
        let machine = if let Memory::Saved(machine) = memory { machine } else { "q35" };
        let words = format!(
            "-S -nodefaults -no-user-config -display none -nic none -no-reboot -serial stdio
             -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
             -machine {machine},sata=off,smbus=off,smm=off,vmport=off,mem-merge=off,dump-guest-core=off
             -accel {processor} -m {mebibytes} -smp {cpus} -kernel {kernel}
             -drive if=none,id=root,format=raw,readonly=on,file={root} -device virtio-blk-pci,drive=root
             -drive if=none,id=disk,format=raw,cache=writeback,werror=stop,file={disk} -device virtio-blk-pci,drive=disk
             -chardev socket,id=monitor,fd={monitor} -mon chardev=monitor,mode=control
             -chardev socket,id=events,fd={events} -mon chardev=events,mode=control
             -chardev socket,id=port,fd={port} -device virtio-serial-pci,max_ports=2 -device virtserialport,chardev=port"
        );
        let rest = match memory {
            Memory::Saved(_) => vec!["-incoming".into(), "defer".into()],
            Memory::Fresh(initramfs, program) => {
                let (init, arguments) = (&program[0], program[1..].join(" "));
                let line = format!("{KERNEL_OPTIONS} rdinit={init} -- {arguments} {MARK}");
                vec!["-initrd".into(), path(initramfs), "-append".into(), line]
            }
        };
        words.split_whitespace().map(str::to_owned).chain(rest).collect()
    }
}

impl Qemu {
    /// QEMU is killed when the thread that started it ends, so that is the thread that listens to it.
    fn start(
        spawn: impl FnOnce() -> io::Result<ChildProcess> + Send + 'static,
        output: PipeReader,
        events: UnixStream,
        limits: &Limits,
    ) -> io::Result<Qemu> {
        let console = Arc::<Mutex<VecDeque<u8>>>::default();
        let ((report, started), tail, most) = (mpsc::sync_channel(1), Arc::clone(&console), limits.size(CONSOLE_BYTES));
        let listener = thread::Builder::new().name("weir-qemu".into()).spawn(move || {
            let _ = report.send(spawn());
            keep_end(output, &tail, most);
        })?;
        let process = Arc::new(started.recv().map_err(io::Error::other)??);
        Ok(Qemu { process, events, disk_failure: Arc::default(), console, listener: Mutex::new(Some(listener)) })
    }

    /// Ends QEMU at the first error on the guest's disk. It must be called before the guest runs.
    ///
    /// A guest that was told of a failed write would go on, and later read zeros in place of its data. So QEMU stops
    /// it instead, which leaves its disk as after a power cut.
    pub(super) fn watch_disk(&self, limits: &Limits) -> io::Result<()> {
        let mut events = Monitor::new(self.events.try_clone()?, limits)?;
        let (process, failure) = (Arc::downgrade(&self.process), Arc::clone(&self.disk_failure));
        let watch = move || {
            if let Ok(cause) = events.await_disk_error() {
                failure.get_or_init(|| cause);
                process.upgrade().map(|process| process.kill_and_wait());
            }
        };
        thread::Builder::new().name("weir-disk".into()).spawn(watch).map(drop)
    }

    pub(super) fn disk_failure(&self) -> Option<VmError> {
        self.disk_failure.get().cloned().map(VmError::Disk)
    }

    /// Returns once it has gone.
    pub(super) fn kill(&self) -> Option<i32> {
        let code = self.process.kill_and_wait();
        let _ = lock(&self.listener).take().map(thread::JoinHandle::join);
        code
    }

    /// Kills it, and adds what it printed to an error that it may have caused.
    pub(super) fn explain(&self, error: VmError) -> VmError {
        let code = self.kill();
        if let Some(failure) = self.disk_failure() {
            return failure;
        }
        let console = text(&mut lock(&self.console));
        match code {
            _ if !console.is_empty() => VmError::Console { source: Box::new(error), console },
            // Until `exec` nothing can be printed, so the exit code is the `errno`.
            Some(errno @ 1..) => {
                let (action, path) = ("confine and start", Some(Path::new(QEMU.0).into()));
                VmError::Step { action, path, source: io::Error::from_raw_os_error(errno) }
            }
            _ => error,
        }
    }
}

fn keep_end(mut output: impl Read, tail: &Mutex<VecDeque<u8>>, most: usize) {
    let mut block = vec![0; most];
    loop {
        let count = match output.read(&mut block) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(count @ 1..) => count,
            _ => return,
        };
        let mut tail = lock(tail);
        let excess = (tail.len() + count).saturating_sub(most);
        tail.drain(..excess);
        tail.extend(&block[..count]);
    }
}

fn text(tail: &mut VecDeque<u8>) -> String {
    weir_text::printable(String::from_utf8_lossy(tail.make_contiguous()).replace('\r', "").trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_tail_of_the_console_is_kept_and_it_is_sanitized() {
        let (tail, most) = (Mutex::default(), Limits::default().size(CONSOLE_BYTES));
        keep_end(format!("{}\x1b[2J\r\nend", "x".repeat(100_000)).as_bytes(), &tail, most);
        assert_eq!(lock(&tail).len(), most);
        assert!(text(&mut lock(&tail)).ends_with("x\u{fffd}[2J\nend"));
    }
}
