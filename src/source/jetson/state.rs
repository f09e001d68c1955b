//! What the source shares with its threads. It outlives a sampler that is replaced.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use super::context_trace::ContextTrace;
use super::read::DriverFiles;
use super::thor::ThorPoller;
use super::totals::BoardTotals;
use crate::source::{Context, Health, Published, State};

/// The state that the source's threads share. No mutex here is held during I/O, and `totals` is
/// taken before the context trace's own mutex.
pub struct JetsonState {
    pub context: Context,
    pub files: DriverFiles,
    pub totals: Mutex<BoardTotals>,
    pub context_trace: OnceLock<ContextTrace>,
    pub thor: OnceLock<io::Result<ThorPoller>>,
    /// What the sampler has published.
    pub board: Published,
    /// What the engine trace has published.
    pub engines: Published,
    was_stale: AtomicBool,
}

impl JetsonState {
    pub fn new(context: Context) -> Self {
        let state = Self {
            files: DriverFiles::default(),
            totals: Mutex::default(),
            context_trace: OnceLock::new(),
            thor: OnceLock::new(),
            board: Published::new(&context, "the board has not been read in time"),
            engines: Published::new(&context, "the engine job trace has not been read in time"),
            was_stale: AtomicBool::new(false),
            context,
        };
        state.withdraw_board();
        state
    }

    pub fn publications(&self) -> [&Published; 2] {
        [&self.board, &self.engines]
    }

    /// Leaves no reading of the board, and expects none until the sampler publishes again.
    pub fn withdraw_board(&self) {
        self.board.update(|publication| {
            publication.snapshot.retain(|_, _| false);
            publication.health = Health::new(State::Starting, "looking for the board's devices");
            publication.fresh_until = None;
        });
    }

    /// Wakes the agent if a publication is overdue, so that it logs the stuck thread. Threads that
    /// are awake anyway call this, which spares an idle agent the timer that `Source::tick` would
    /// need.
    pub fn wake_agent_if_stale(&self) {
        let now = Instant::now();
        let mut limits = self.publications().into_iter().filter_map(Published::fresh_until);
        let is_stale = limits.any(|limit| now >= limit);
        if self.was_stale.swap(is_stale, Ordering::Relaxed) != is_stale {
            (self.context.wake)();
        }
    }
}
