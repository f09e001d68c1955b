//! Checks what a program sends when it connects. Nothing in it is trusted.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::process::{Peer, ProgramId, TableFile};
use super::protocol::{Greeting, RESUMING, STARTING};
use super::table::Version;
use crate::os::process::read_name;

const NOT_UNDERSTOOD: &str = "the agent and libhwperf_cuda.so are not of the same release";

pub struct Arrival {
    pub id: ProgramId,
    pub command: String,
    pub file: TableFile,
    /// Whether it has yet to switch tracing on.
    pub is_starting: bool,
}

pub enum Received {
    Nothing,
    HangUp,
    Invalid(&'static str),
    Valid(Arrival),
}

/// Gives how many bytes came, and the descriptors with them. It does not wait.
fn receive_message(stream: &UnixStream, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    // There is room for more than the one descriptor that a program may send, so that too many
    // show. The kernel closes those that do not fit.
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = recvmsg(stream, &mut [IoSliceMut::new(buffer)], &mut control, flags)?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    Ok((received.bytes, descriptors))
}

pub fn receive(stream: &UnixStream, peer: Peer) -> Received {
    let mut buffer = [0; size_of::<Greeting>() + 1];
    let (greeting, descriptors) = match receive_message(stream, &mut buffer) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Received::Nothing,
        Err(_) | Ok((0, _)) => return Received::HangUp,
        Ok((bytes, descriptors)) => (&buffer[..bytes], descriptors),
    };
    let is_starting = greeting == STARTING;
    match table_file(descriptors).filter(|_| is_starting || greeting == RESUMING) {
        Some((file, inode)) => {
            // It may have gone already, or be in a pid namespace that the agent cannot see.
            let command = read_name(format!("/proc/{}", peer.pid)).unwrap_or_default();
            Received::Valid(Arrival { id: ProgramId { peer, inode }, command, file, is_starting })
        }
        None => Received::Invalid(NOT_UNDERSTOOD),
    }
}

/// Only a file in memory has seals. So a fetch cannot block on it, and it cannot grow.
fn table_file(descriptors: Vec<OwnedFd>) -> Option<(TableFile, u64)> {
    let [descriptor] = descriptors.try_into().ok()?;
    let seals = SealFlag::from_bits_truncate(fcntl(&descriptor, FcntlArg::F_GET_SEALS).ok()?);
    let file = File::from(descriptor);
    let status = file.metadata().ok()?;
    let is_fixed = seals.contains(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW);
    let version = Version::of_file(status.len() as usize)?;
    is_fixed.then(|| (TableFile { file, version }, status.ino()))
}
