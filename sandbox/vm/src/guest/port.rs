//! The guest's end of the virtio serial port, which carries all traffic between the guest and the
//! host.

use std::fs::{self, File};
use std::io::{self, Read};
use std::thread;
use std::time::Duration;

/// The delay between checks for a device that the kernel is still setting up.
pub(super) const DEVICE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Waits for the port's device to appear, and opens it. The host's timeout bounds the wait.
pub(super) fn open() -> File {
    loop {
        let devices = fs::read_dir("/dev").into_iter().flatten().flatten();
        for device in
            devices.filter(|device| device.file_name().as_encoded_bytes().starts_with(b"vport"))
        {
            if let Ok(port) = File::options().read(true).write(true).open(device.path()) {
                return port;
            }
        }
        thread::sleep(DEVICE_POLL_INTERVAL);
    }
}

/// Reads from the port, and retries at end-of-file.
///
/// A port reads as ended until the driver has learned that the host is connected. A real end never
/// comes, because the host kills the guest first.
pub(super) struct PortReader(pub(super) File);

impl Read for PortReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer)? {
                0 => thread::sleep(DEVICE_POLL_INTERVAL),
                count => return Ok(count),
            }
        }
    }
}
