//! Counts every kernel, graph and copy of an unchanged program, from CUPTI's activity records.

mod abi;
mod buffers;
mod ffi;
mod launches;
mod locate;
mod permission;
mod python;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::session::{self, Phase};
use crate::totals::{self, Work};
use crate::union::{Interval, Union};
use crate::{guard, sys};
use ffi::Cupti;

/// By how many nanoseconds a record may seem longer than the tracing before it is disbelieved.
/// Before CUDA 11.6 its times are the wall clock's, which may be set.
const CLOCK_SLACK: u64 = 60_000_000_000;

static BEGAN: AtomicU64 = AtomicU64::new(0);
static BUSY: Mutex<Union> = Mutex::new(Union::new());

struct Record {
    work: Work,
    correlation: u32,
    interval: Interval,
}

/// The error says why the program is not traced.
pub fn start() -> Result<(), String> {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    if HAS_STARTED.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    // The agent comes first, since loading CUPTI decides which copy the whole program gets.
    session::open()?;
    let cupti = Cupti::bind(&locate::load()?)?;
    permission::check(cupti.version())?;
    BEGAN.store(sys::monotonic_clock(), Ordering::Relaxed);
    cupti.trace().map_err(|result| match result {
        abi::CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED => {
            "another profiler or a debugger is using CUPTI".into()
        }
        abi::CUPTI_ERROR_INSUFFICIENT_PRIVILEGES => {
            "this user has no permission to use CUPTI".into()
        }
        _ => format!("CUPTI gave {}; it must suit the driver", cupti.error_name(result)),
    })?;
    totals::lock().has_cupti = true;
    session::add(collect);
    Ok(())
}

fn collect(phase: Phase) {
    let Some(cupti) = Cupti::bound() else { return };
    // CUDA 10's flush waits for the program's streams, so there only full buffers come earlier.
    let is_exiting = phase == Phase::Exiting;
    if (is_exiting || cupti.version() >= abi::CUDA_11_VERSION)
        && let Err(result) = cupti.flush(is_exiting)
    {
        return give_up(cupti, result);
    }
    buffers::end_period();
    let dropped = cupti.take_dropped();
    totals::lock().lost += dropped;
}

/// Ends the publishing. If the traced time went on, the program would read as idle.
fn give_up(cupti: &Cupti, result: u32) {
    guard::disable();
    guard::complain("no longer counting", &format!("CUPTI gave {}", cupti.error_name(result)));
}

fn account(records: impl Iterator<Item = Option<Record>>) {
    let longest = sys::monotonic_clock() - BEGAN.load(Ordering::Relaxed) + CLOCK_SLACK;
    // Work that was cut short, or that CUPTI had no room to time, has zeros.
    let is_timed = |&Record { interval: Interval { start, end }, .. }: &Record| {
        start != 0 && end >= start && end - start <= longest
    };
    let mut intervals = Vec::new();
    let mut totals = totals::lock();
    for record in records {
        let Some(Record { work, correlation, interval }) = record.filter(is_timed) else {
            totals.lost += 1;
            continue;
        };
        totals.charge(launches::row(correlation), work, interval.end - interval.start);
        intervals.push(interval);
    }
    totals.busy_time = BUSY.lock().unwrap().add(&intervals);
}
