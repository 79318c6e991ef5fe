//! Builds QEMU's command line, and spawns QEMU in its jail (namespaces, Landlock and seccomp).

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use weir_limits::Limits;

use super::hardware::Hardware;
use super::jail::{JailAccess, jailed_command};
use super::process::QemuProcess;
use crate::boot::INIT_ARGUMENT;
use crate::error::{ErrorContext, VmError};
use crate::image::Image;
use crate::initramfs::Initramfs;
use crate::tools::QEMU;

/// With `panic=-1` and QEMU's `-no-reboot`, a kernel panic ends QEMU at once. The options after it
/// skip checks that are slow or that misfire under emulation.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 no_timer_check \
                              cryptomgr.notests tsc=reliable nosoftlockup";

/// The hardware and disks that QEMU is started with.
pub(crate) struct QemuCommand<'a> {
    pub(crate) hardware: Hardware,
    pub(crate) image: &'a Image,
    pub(crate) disk: &'a File,
}

/// Selects where the guest's memory comes from.
#[derive(Clone, Copy)]
pub(crate) enum InitialMemory<'a> {
    /// The guest boots the image's kernel with this initramfs.
    Boot(&'a Initramfs),
    /// QEMU waits for a snapshot, which was taken on this machine type.
    Restore { machine_type: &'a str },
}

/// A QEMU process whose guest is paused, with the host's ends of its sockets.
pub(crate) struct SpawnedQemu {
    pub(crate) process: QemuProcess,
    /// The socket of QEMU's monitor, which takes QMP commands.
    pub(crate) monitor_socket: UnixStream,
    /// The guest's serial port, which carries all traffic between the guest and the host.
    pub(crate) port: UnixStream,
}

/// QEMU's ends of its three socket pairs.
struct QemuSockets {
    monitor: UnixStream,
    events: UnixStream,
    port: UnixStream,
}

impl QemuCommand<'_> {
    /// Starts QEMU. Its guest stays paused until the monitor is told to continue.
    pub(crate) fn spawn(
        &self,
        memory: InitialMemory<'_>,
        limits: &Limits,
    ) -> Result<SpawnedQemu, VmError> {
        let program = QEMU.find()?;
        self.spawn_program(&program, memory, limits)
            .context_at("start", &program)
    }

    fn spawn_program(
        &self,
        program: &Path,
        memory: InitialMemory<'_>,
        limits: &Limits,
    ) -> io::Result<SpawnedQemu> {
        let (monitor_socket, qemu_monitor) = UnixStream::pair()?;
        let (events_socket, qemu_events) = UnixStream::pair()?;
        let (port, qemu_port) = UnixStream::pair()?;
        let sockets = QemuSockets {
            monitor: qemu_monitor,
            events: qemu_events,
            port: qemu_port,
        };
        let (output_reader, output_writer) = io::pipe()?;

        let readable = [self.image.root.as_fd(), self.image.kernel.as_fd()];
        let access = JailAccess {
            readable: &readable,
            writable: self.disk.as_fd(),
            kvm: self.hardware.kvm,
        };
        let command = jailed_command(program, &self.arguments(memory, &sockets), &access)?;

        let mut inherited = vec![
            self.image.root.as_raw_fd(),
            self.image.kernel.as_raw_fd(),
            self.disk.as_raw_fd(),
            sockets.monitor.as_raw_fd(),
            sockets.events.as_raw_fd(),
            sockets.port.as_raw_fd(),
        ];
        if let InitialMemory::Boot(initramfs) = memory {
            inherited.push(initramfs.file.as_raw_fd());
        }

        let spawn = move || command.spawn(&inherited, output_writer.as_fd());
        let process = QemuProcess::start(spawn, output_reader, events_socket, limits)?;
        Ok(SpawnedQemu {
            process,
            monitor_socket,
            port,
        })
    }

    /// Returns QEMU's arguments. Files are named by descriptor, so QEMU never parses a user's path
    /// as a list of options.
    fn arguments(&self, memory: InitialMemory<'_>, sockets: &QemuSockets) -> Vec<String> {
        let Hardware {
            mebibytes,
            cpus,
            kvm,
        } = self.hardware;
        let accelerator = if kvm {
            "kvm -cpu host"
        } else {
            "tcg,tb-size=256 -cpu max,la57=off"
        };
        let machine = match memory {
            InitialMemory::Boot(_) => "q35",
            InitialMemory::Restore { machine_type } => machine_type,
        };
        let kernel = fd_path(&self.image.kernel);
        let root = fd_path(&self.image.root);
        let disk = fd_path(self.disk);
        let monitor = sockets.monitor.as_raw_fd();
        let events = sockets.events.as_raw_fd();
        let port = sockets.port.as_raw_fd();

        let options = format!(
            "-S -nodefaults -no-user-config -display none -nic none -no-reboot \
             -serial stdio \
             -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,\
             resourcecontrol=deny \
             -machine {machine},sata=off,smbus=off,smm=off,vmport=off,\
             mem-merge=off,dump-guest-core=off \
             -accel {accelerator} -m {mebibytes} -smp {cpus} -kernel {kernel} \
             -drive if=none,id=root,format=raw,readonly=on,file={root} \
             -device virtio-blk-pci,drive=root \
             -drive if=none,id=disk,format=raw,cache=writeback,werror=stop,file={disk} \
             -device virtio-blk-pci,drive=disk \
             -chardev socket,id=monitor,fd={monitor} -mon chardev=monitor,mode=control \
             -chardev socket,id=events,fd={events} -mon chardev=events,mode=control \
             -chardev socket,id=port,fd={port} -device virtio-serial-pci,max_ports=2 \
             -device virtserialport,chardev=port"
        );
        let mut arguments: Vec<String> = options.split_whitespace().map(str::to_owned).collect();
        match memory {
            InitialMemory::Restore { .. } => arguments.extend(["-incoming".into(), "defer".into()]),
            InitialMemory::Boot(initramfs) => {
                let init = &initramfs.weir_command[0];
                let init_arguments = initramfs.weir_command[1..].join(" ");
                let kernel_line =
                    format!("{KERNEL_OPTIONS} rdinit={init} -- {init_arguments} {INIT_ARGUMENT}");
                arguments.extend([
                    "-initrd".into(),
                    fd_path(&initramfs.file),
                    "-append".into(),
                    kernel_line,
                ]);
            }
        }
        arguments
    }
}

/// Returns the path by which QEMU can open a descriptor that it inherits.
fn fd_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
