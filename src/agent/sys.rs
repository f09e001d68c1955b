//! The process-wide settings that have no safe wrapper.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::bell::Bell;

static BELL: OnceLock<Bell> = OnceLock::new();
static RELOAD: AtomicBool = AtomicBool::new(false);
static STOP: AtomicBool = AtomicBool::new(false);

/// Makes SIGHUP ask for a reload and SIGTERM or SIGINT for a stop, each ringing `bell`.
pub fn catch_signals(bell: Bell) -> nix::Result<()> {
    extern "C" fn note(signal: libc::c_int) {
        let errno = nix::Error::last_raw();
        if signal == libc::SIGHUP { &RELOAD } else { &STOP }.store(true, Ordering::SeqCst);
        BELL.get().inspect(|bell| bell.ring());
        nix::Error::set_raw(errno);
    }
    BELL.set(bell).ok();
    let action = SigAction::new(SigHandler::Handler(note), SaFlags::SA_RESTART, SigSet::empty());
    let signals = [Signal::SIGHUP, Signal::SIGTERM, Signal::SIGINT];
    for signal in signals {
        // SAFETY: the handler only stores to atomics and writes to an eventfd.
        unsafe { sigaction(signal, &action) }?;
    }
    SigSet::from_iter(signals).thread_unblock()
}

pub fn take_reload_request() -> bool {
    RELOAD.swap(false, Ordering::SeqCst)
}

pub fn is_stop_requested() -> bool {
    STOP.load(Ordering::SeqCst)
}

/// Ends the process without running libraries' exit handlers, which a stuck worker could hang.
pub fn exit_now() -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(0) }
}

/// Threads here seldom allocate, and an arena each would only add resident memory.
pub fn share_one_heap() {
    // SAFETY: mallopt has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// The read-only parts of the program and of the libraries that it is linked to.
static CODE: OnceLock<Vec<Range<usize>>> = OnceLock::new();

/// Call it before any library is loaded by name: a vendor's may patch its own code.
pub fn note_code_segments() {
    unsafe extern "C" fn visit(
        object: *mut libc::dl_phdr_info,
        _: usize,
        out: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid object with its headers, and `out` is our vector.
        let (object, headers, out) = unsafe {
            let headers =
                std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            (&*object, headers, &mut *out.cast::<Vec<Range<usize>>>())
        };
        let is_code =
            |h: &&libc::Elf64_Phdr| h.p_type == libc::PT_LOAD && h.p_flags & libc::PF_W == 0;
        for header in headers.iter().filter(is_code) {
            let start = (object.dlpi_addr + header.p_vaddr) as usize;
            // Whole pages only, since the ends may share theirs with data.
            let end = start + header.p_filesz as usize;
            out.push(start.next_multiple_of(LARGEST_PAGE)..end - end % LARGEST_PAGE);
        }
        0
    }
    const LARGEST_PAGE: usize = 64 << 10;
    let mut segments = Vec::<Range<usize>>::new();
    // SAFETY: the callback only reads what it is given and appends to the vector.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut segments).cast()) };
    segments.retain(|segment| !segment.is_empty());
    CODE.set(segments).ok();
}

/// Gives back the heap that reading a config has left free, and unmaps the pages of code that ran
/// only for that or for start-up. They stay in the page cache, from which those in use come back.
pub fn release_free_memory() {
    for segment in CODE.get().into_iter().flatten() {
        // SAFETY: these pages have never been written, so they come back as they are.
        unsafe { libc::madvise(segment.start as *mut c_void, segment.len(), libc::MADV_DONTNEED) };
    }
    // SAFETY: malloc_trim has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
