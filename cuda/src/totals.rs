//! The program's counters. Launching threads never touch them.

use std::mem;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use crate::names::{self, RowIndex};
use crate::peaks::Peaks;
use crate::table::{MAX_ROWS, Peak, SharedTable, TableRow};

#[derive(Clone, Copy)]
pub enum Work {
    /// Or a graph, or a span.
    Kernel,
    Copy,
}

#[derive(Clone, Copy)]
struct RowTotals {
    kernel_time: u64,
    copy_time: u64,
    kernels: u64,
    /// Since the last table.
    longest_kernel: u64,
}

pub struct Totals {
    rows: [RowTotals; MAX_ROWS],
    peaks: Peaks,
    unattributed_time: u64,
    pub has_cupti: bool,
    pub busy_time: u64,
    pub lost: u64,
}

static TOTALS: Mutex<Totals> = Mutex::new(Totals {
    rows: [RowTotals { kernel_time: 0, copy_time: 0, kernels: 0, longest_kernel: 0 }; MAX_ROWS],
    peaks: Peaks::new(),
    unattributed_time: 0,
    has_cupti: false,
    busy_time: 0,
    lost: 0,
});

pub fn lock() -> MutexGuard<'static, Totals> {
    TOTALS.lock().unwrap()
}

impl Totals {
    pub fn charge(&mut self, row: Option<RowIndex>, work: Work, nanoseconds: u64) {
        let time = match (row.map(|row| &mut self.rows[usize::from(row)]), work) {
            (None, _) => &mut self.unattributed_time,
            (Some(row), Work::Copy) => &mut row.copy_time,
            (Some(row), Work::Kernel) => {
                row.kernels += 1;
                row.longest_kernel = row.longest_kernel.max(nanoseconds);
                &mut row.kernel_time
            }
        };
        *time = time.saturating_add(nanoseconds);
    }
}

pub fn table(generation: u64, began: Instant) -> SharedTable {
    let (names, mut totals, now) = (names::all(), lock(), Instant::now());
    let since = |start| now.duration_since(start).as_nanos() as u64;
    let rows = names.iter().zip(&totals.rows).map(|(name, row)| TableRow {
        key: name.key,
        kernel_time: row.kernel_time,
        copy_time: row.copy_time,
        kernels: row.kernels,
        enabled: since(name.first_used),
    });
    let mut table = SharedTable {
        generation,
        has_cupti: totals.has_cupti,
        enabled: since(began),
        busy_time: totals.busy_time,
        unattributed_time: totals.unattributed_time,
        lost: totals.lost,
        rows: rows.collect(),
        peaks: None,
    };
    let Totals { rows, peaks, .. } = &mut *totals;
    // A row that is newer than the list of names waits for the next table, as its counters do.
    for (row, of_row) in (0..=RowIndex::MAX).zip(&mut rows[..names.len()]) {
        if let duration @ 1.. = mem::take(&mut of_row.longest_kernel) {
            peaks.add(Peak { row, microsecond: table.microsecond(), duration });
        }
    }
    table.peaks = Some(peaks.all());
    table
}
