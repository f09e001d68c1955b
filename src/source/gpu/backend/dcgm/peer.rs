//! Finds out who runs an engine. Any user can take a free port or a name in /tmp, and would then
//! be feeding a C++ client that runs as root.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{ToSocketAddrs, UdpSocket};
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use crate::os::trust;
use crate::source::gpu::backend::{BackendError, Result};
use crate::source::gpu::settings::EngineAddress;

#[derive(Clone, Debug, PartialEq)]
pub struct EnginePeer {
    /// Changes when a local engine is restarted.
    pub identity: String,
    pub is_local: bool,
}

pub fn verify_owner(address: &EngineAddress) -> Result<EnginePeer> {
    let listeners = match address {
        EngineAddress::Unix(path) => unix_listener(path).map(|listener| Some(vec![listener])),
        EngineAddress::Tcp { host, port } => tcp_listeners(host, *port),
    };
    let listeners = listeners.map_err(|cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            BackendError::Absent(format!("no engine listens on {address}"))
        }
        _ => BackendError::Broken(format!("{address}: {cause}")),
    })?;
    let Some(listeners) = listeners else {
        return Ok(EnginePeer { identity: address.to_string(), is_local: false });
    };
    if let Some((uid, _)) = listeners.iter().find(|(uid, _)| !trust::is_trusted_user(*uid)) {
        return Err(BackendError::Broken(format!(
            "{address}: not trusted, because uid {uid} listens there"
        )));
    }
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let serial = listeners.iter().map(|listener| listener.1).min().unwrap_or(0);
    Ok(EnginePeer { identity: format!("{address} {} {serial}", boot.trim()), is_local: true })
}

/// A listener's uid, and its pid or its socket's inode.
type Listener = (u32, u64);

fn unix_listener(path: &Path) -> io::Result<Listener> {
    trust::check(path)?;
    let credentials = getsockopt(&UnixStream::connect(path)?, PeerCredentials)?;
    Ok((credentials.uid(), credentials.pid() as u64))
}

/// Finds who listens on a TCP address. Gives `None` for another host, whose users cannot be seen.
fn tcp_listeners(host: &str, port: u16) -> io::Result<Option<Vec<Listener>>> {
    let mut addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs()?;
    // Only an address of this host can be bound.
    if !addresses
        .any(|address| address.ip().is_loopback() || UdpSocket::bind((address.ip(), 0)).is_ok())
    {
        return Ok(None);
    }
    let mut table = fs::read_to_string("/proc/net/tcp")?;
    table += &fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    let listeners: Vec<_> = table.lines().filter_map(|line| listener_on(port, line)).collect();
    if listeners.is_empty() {
        Err(ErrorKind::ConnectionRefused.into())
    } else {
        Ok(Some(listeners))
    }
}

fn listener_on(port: u16, line: &str) -> Option<Listener> {
    const LISTENING: &str = "0A";
    let columns: Vec<&str> = line.split_whitespace().collect();
    let &[_, local, _, LISTENING, _, _, _, uid, _, inode, ..] = &*columns else { return None };
    let is_wanted = u16::from_str_radix(local.rsplit(':').next()?, 16) == Ok(port);
    is_wanted.then_some((uid.parse().ok()?, inode.parse().ok()?))
}
