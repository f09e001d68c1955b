//! nvgpu's context-switch device.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::lock::Permit;

#[derive(Clone, Copy)]
enum ContextIoctl {
    Enable = 0x4301,
    Disable = 0x4302,
    /// Moves the GPU's records to the driver's ring, powering the GPU up to do so.
    Poll = 0x4306,
}

/// The open device. Tracing is on for as long as this value lives.
pub struct ContextDevice {
    file: File,
    /// The permit is declared last, so that it is given back only once the file is closed.
    _permit: Permit,
}

impl ContextDevice {
    pub fn open(path: &Path, permit: Permit) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        // Enabling and disabling retry a register write without bound and without powering the
        // GPU, so on a gated one they could spin in the kernel. A poll first makes sure it is on.
        request(&file, ContextIoctl::Poll)?;
        request(&file, ContextIoctl::Enable)?;
        Ok(Self { file, _permit: permit })
    }

    /// Gives 0 when no record is waiting.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.file.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            result => result,
        }
    }
}

impl Drop for ContextDevice {
    fn drop(&mut self) {
        request(&self.file, ContextIoctl::Poll)
            .and_then(|()| request(&self.file, ContextIoctl::Disable))
            .ok();
    }
}

fn request(file: &File, request: ContextIoctl) -> io::Result<()> {
    // SAFETY: the descriptor is open, and these requests neither read nor write our memory.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), request as _, 0) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
