//! The thread that admits programs and notices their end. It sleeps while they run.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{MsgFlags, getsockopt, send, sockopt::PeerCredentials};

use super::greeting::{self, Arrival, Received};
use super::job::{JobSource, ProcessJob, SECOND_LOOK};
use super::process::{Liveness, Peer, ProgramId};
use super::roster::PROCESS_QUOTA;
use super::{CudaLinks, Listening, ProgramSocket};
use crate::os::backoff::Backoff;
use crate::os::rate_limit::RateLimit;
use crate::source::Inbox;

/// Connections are numbered from 1.
const LISTENER: u64 = 0;
const GREETING_LIMIT: Duration = Duration::from_secs(5);
/// Users decide how many events there are, so in the long run only 500 a second are handled.
const EVENT_COST: Duration = Duration::from_millis(2);
const BURST: Duration = Duration::from_secs(4);
/// Out of descriptors, the listener stays readable.
const WAIT_AFTER_ERROR: Duration = Duration::from_millis(200);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

#[derive(Clone)]
pub struct ReceiverSettings {
    pub lockfile: PathBuf,
    pub keep_ended: Duration,
}

struct ProgramConnection {
    stream: UnixStream,
    peer: Peer,
    /// `None` once it has been admitted.
    greet_by: Option<Instant>,
}

struct SecondLook {
    due: Instant,
    program: ProgramId,
    connection: u64,
}

/// Closing what a program has sent can block, so nothing of that is dropped under a mutex.
pub struct ProgramReceiver {
    links: Arc<CudaLinks>,
    epoll: Epoll,
    socket: Option<ProgramSocket>,
    retries: Backoff,
    connections: BTreeMap<u64, ProgramConnection>,
    last_number: u64,
    /// The programs whose jobs are to be looked for again, the earliest first.
    second_looks: VecDeque<SecondLook>,
}

impl ProgramReceiver {
    pub fn new(links: Arc<CudaLinks>, socket: Option<ProgramSocket>) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let (retries, connections, second_looks) = (RETRIES, BTreeMap::new(), VecDeque::new());
        let mut new =
            Self { links, epoll, socket: None, retries, connections, last_number: 0, second_looks };
        if let Some(socket) = socket {
            new.listen_on(socket);
        }
        Ok(new)
    }

    pub fn run(mut self, inbox: &Inbox<ReceiverSettings>) {
        let mut limit = RateLimit::new(BURST);
        let mut events = [EpollEvent::empty(); 64];
        while let Some(settings) = inbox.settings() {
            let retry = self.keep_listening(&settings);
            let (now, was_empty) = (Instant::now(), self.links.roster.lock().is_empty());
            let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            for event in &events[..count] {
                limit.spend(now, EVENT_COST);
                match event.data() {
                    LISTENER => self.accept(now),
                    number => self.read_connection(number, now),
                }
            }
            let greeting = self.drop_silent(now);
            let look = self.look_again(now);
            let expiry = self.links.roster.lock().expire(settings.keep_ended, now);
            if self.links.roster.lock().is_empty() != was_empty {
                (self.links.context.wake)();
            }
            inbox.pause_until(limit.ready_at(now));
            let deadline = [retry, greeting, look, expiry].into_iter().flatten().min();
            inbox.wait(Some(self.epoll.0.as_fd()), deadline);
        }
    }

    /// Binds again if the lockfile has moved or the socket has been deleted. Says when to retry.
    fn keep_listening(&mut self, settings: &ReceiverSettings) -> Option<Instant> {
        let is_right = |socket: &ProgramSocket| {
            socket.lockfile == settings.lockfile && socket.file.is_in_place()
        };
        if !self.socket.as_ref().is_some_and(is_right) {
            self.socket = None;
            match ProgramSocket::bind(&settings.lockfile) {
                Ok(socket) => self.listen_on(socket),
                Err(error) => self.links.set_listening(Listening::Failed(error)),
            }
        }
        self.socket.is_none().then(|| Instant::now() + self.retries.next_wait())
    }

    fn listen_on(&mut self, socket: ProgramSocket) {
        let listening = match self.watch(&socket.listener, LISTENER) {
            Ok(()) => {
                self.retries.reset();
                Listening::On(self.socket.insert(socket).file.clone())
            }
            Err(error) => Listening::Failed(format!("cannot watch the socket: {error}")),
        };
        self.links.set_listening(listening);
    }

    fn watch(&self, socket: impl AsFd, number: u64) -> nix::Result<()> {
        self.epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, number))
    }

    fn accept(&mut self, now: Instant) {
        let stream = match self.socket.as_ref().map(|socket| socket.listener.accept()) {
            Some(Ok((stream, _))) => stream,
            Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                return thread::sleep(WAIT_AFTER_ERROR);
            }
            _ => return,
        };
        let Ok(credentials) = getsockopt(&stream, PeerCredentials) else { return };
        let peer = Peer { pid: credentials.pid(), uid: credentials.uid() };
        let of_user = self.connections.values().filter(|other| other.peer.uid == peer.uid).count();
        self.last_number += 1;
        if of_user >= PROCESS_QUOTA.for_user {
            self.refuse(&stream, &format!("this user has {of_user} traced processes already"));
        } else if self.connections.len() >= PROCESS_QUOTA.for_all {
            let count = self.connections.len();
            self.refuse(&stream, &format!("this node has {count} traced processes already"));
        } else if self.watch(&stream, self.last_number).is_ok() {
            let greet_by = Some(now + GREETING_LIMIT);
            self.connections.insert(self.last_number, ProgramConnection { stream, peer, greet_by });
        }
    }

    fn read_connection(&mut self, number: u64, now: Instant) {
        let Some(mut connection) = self.connections.remove(&number) else { return };
        if connection.greet_by.is_none() {
            // An admitted program has nothing more to say, so this is its end or it is treated so.
            return self.links.roster.lock().end(number, now);
        }
        match greeting::receive(&connection.stream, connection.peer) {
            Received::Nothing => {}
            Received::HangUp => return,
            Received::Invalid(reason) => return self.refuse(&connection.stream, reason),
            Received::Valid(Arrival { is_starting: true, .. })
                if !self.links.context.gpu_gate.is_open() =>
            {
                return self.refuse(&connection.stream, "the GPU's counters are locked");
            }
            Received::Valid(Arrival { id, command, file, .. }) => {
                let liveness = Liveness::Running { connection: number, file };
                self.links.roster.lock().admit(id, command, liveness, now);
                if self.find_job(id, true) != Some(JobSource::Cgroup) {
                    let (due, connection) = (now + SECOND_LOOK, number);
                    self.second_looks.push_back(SecondLook { due, program: id, connection });
                }
                connection.greet_by = None;
                answer(&connection.stream, "");
            }
        }
        self.connections.insert(number, connection);
    }

    fn find_job(&self, program: ProgramId, is_running: bool) -> Option<JobSource> {
        let job = ProcessJob::find(program.peer, is_running, &self.links.jobs)?;
        let source = job.source;
        self.links.roster.lock().set_job(program, job);
        Some(source)
    }

    /// Says when the next look is due.
    fn look_again(&mut self, now: Instant) -> Option<Instant> {
        while let Some(look) = self.second_looks.pop_front_if(|look| now >= look.due) {
            self.find_job(look.program, self.connections.contains_key(&look.connection));
        }
        self.second_looks.front().map(|look| look.due)
    }

    /// Says when the next greeting is overdue.
    fn drop_silent(&mut self, now: Instant) -> Option<Instant> {
        let is_late = |_: &u64, c: &mut ProgramConnection| c.greet_by.is_some_and(|by| now >= by);
        for (_, late) in self.connections.extract_if(.., is_late).collect::<Vec<_>>() {
            self.refuse(&late.stream, "the program sent nothing in time");
        }
        self.connections.values().filter_map(|connection| connection.greet_by).min()
    }

    fn refuse(&self, stream: &UnixStream, reason: &str) {
        self.links.refused.fetch_add(1, Ordering::Relaxed);
        answer(stream, reason);
    }
}

fn answer(stream: &UnixStream, line: &str) {
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    send(stream.as_raw_fd(), format!("{line}\n").as_bytes(), flags).ok();
}
