//! The vendors' event names, from the installed perf. It is asked on the `perf-list` thread when a
//! name first needs it, and again only if it or the machine's PMUs have changed.

mod listing;
mod run;
mod sys;
mod table;
mod wide;

use std::cell::RefCell;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::super::machine::{Machine, PmuRole};
use super::NO_CORE_PMU;
use crate::os::backoff::Backoff;
use crate::os::sysroot::Sysroot;
use crate::os::thread;
use crate::text::shorten;
use run::{PerfOutput, PerfQuery};
pub use table::{PerfTable, VendorEvent, pmus_of};

/// How long the agent waits, so that names normally come with their values. It is part of the 3 s
/// that pmcd gives an agent to start.
const AGENT_WAIT: Duration = Duration::from_millis(400);
/// How long a command waits, which is enough for the thread to report that perf ran out of time.
const COMMAND_WAIT: Duration =
    run::TIME_LIMIT.saturating_mul(2).saturating_add(Duration::from_secs(2));
/// The pauses before perf is run again. A node that is booting may be too busy, or short of memory.
const RETRIES: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(3600));

#[derive(Debug, Clone)]
pub enum NoTable {
    NotYet,
    Failed(String),
}

type Callback = Arc<dyn Fn() + Send + Sync>;

pub struct PerfTool {
    wait: Duration,
    keeps_descriptions: bool,
    on_late_answer: Callback,
    latest: RefCell<Option<Arc<Inquiry>>>,
}

/// One query, shared with the thread that runs it.
struct Inquiry {
    query: PerfQuery,
    state: Mutex<InquiryState>,
    answered: Condvar,
}

struct InquiryState {
    /// perf's answer. Until it comes, this is the previous query's table, so that its events stay
    /// open.
    answer: Result<Arc<PerfTable>, NoTable>,
    is_answered: bool,
    /// A plan has been made without this query's table.
    is_late: bool,
}

impl PerfTool {
    /// `on_late_answer` is called if perf answers after a plan has had to do without.
    pub fn for_agent(on_late_answer: Callback) -> Self {
        Self { wait: AGENT_WAIT, keeps_descriptions: false, on_late_answer, latest: None.into() }
    }

    pub fn for_command() -> Self {
        Self { wait: COMMAND_WAIT, keeps_descriptions: true, ..Self::for_agent(Arc::new(|| {})) }
    }

    /// Forgets a failed query, so that a reload asks perf again.
    pub fn forget_failure(&self) {
        let has_failed = |inquiry: &mut Arc<Inquiry>| {
            matches!(inquiry.state.lock().answer, Err(NoTable::Failed(_)))
        };
        self.latest.borrow_mut().take_if(has_failed);
    }

    pub fn table(&self, machine: &Machine, sysroot: &Sysroot) -> Result<Arc<PerfTable>, NoTable> {
        if machine.pmus.iter().all(|pmu| pmu.role == PmuRole::PerCpu) {
            return Err(NoTable::Failed(NO_CORE_PMU.into()));
        }
        let mut latest = self.latest.borrow_mut();
        let earlier = latest.as_ref().and_then(|inquiry| inquiry.state.lock().answer.clone().ok());
        let query = match PerfQuery::new(machine, sysroot) {
            Ok(query) => query,
            // Events that are being counted outlast an upgrade or a removal of perf.
            Err(why) => return earlier.ok_or(NoTable::Failed(why)),
        };
        let (inquiry, wait) = match latest.clone().filter(|inquiry| inquiry.query == query) {
            Some(inquiry) => (inquiry, Duration::ZERO),
            None => {
                (latest.insert(self.start(query, earlier, machine.clone())?).clone(), self.wait)
            }
        };
        let mut state = inquiry.state.lock();
        inquiry.answered.wait_while_for(&mut state, |state| !state.is_answered, wait);
        state.is_late = !state.is_answered || state.answer.is_err();
        state.answer.clone()
    }

    fn start(
        &self,
        query: PerfQuery,
        earlier: Option<Arc<PerfTable>>,
        machine: Machine,
    ) -> Result<Arc<Inquiry>, NoTable> {
        let answer = earlier.ok_or(NoTable::NotYet);
        let state = InquiryState { answer, is_answered: false, is_late: false }.into();
        let inquiry = Arc::new(Inquiry { query, state, answered: Condvar::new() });
        let (theirs, on_late_answer) = (Arc::downgrade(&inquiry), self.on_late_answer.clone());
        let keeps_descriptions = self.keeps_descriptions;
        let read = move |query: &PerfQuery| read_table(query, &machine, keeps_descriptions);
        thread::spawn("perf-list", move || ask(&theirs, read, &on_late_answer))
            .map_err(|error| NoTable::Failed(format!("cannot start a thread: {error}")))?;
        Ok(inquiry)
    }
}

/// Runs perf until it gives an answer that trying again will not change, or nobody wants one.
fn ask(
    inquiry: &Weak<Inquiry>,
    read: impl Fn(&PerfQuery) -> io::Result<PerfTable>,
    on_late_answer: &Callback,
) {
    let mut retries = RETRIES;
    while let Some(inquiry) = inquiry.upgrade() {
        let program = &inquiry.query.program;
        let outcome = read(&inquiry.query);
        // An error of kind `Other` comes from perf itself, and another try would only repeat it.
        let is_final = !outcome.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::Other);
        let answer = outcome
            .map(Arc::new)
            .map_err(|error| NoTable::Failed(format!("{} list: {error}", program.display())));

        let mut state = inquiry.state.lock();
        if answer.is_ok() || state.answer.is_err() {
            state.answer = answer;
        }
        let is_news = state.is_late && (is_final || !state.is_answered);
        state.is_answered = true;
        drop(state);
        inquiry.answered.notify_all();
        if is_news {
            on_late_answer();
        }
        if is_final {
            return;
        }
        drop(inquiry);
        std::thread::sleep(retries.next_wait());
    }
}

fn read_table(
    query: &PerfQuery,
    machine: &Machine,
    keeps_descriptions: bool,
) -> io::Result<PerfTable> {
    let PerfOutput { status, stdout, stderr } =
        query.run(&["list", "--details", "--deprecated", "pmu"])?;
    // The output of a perf that failed is not used, since it might lack one kind of core.
    if !status.success() {
        let complaint = stderr.lines().map(str::trim).find(|line| !line.is_empty());
        let complaint = complaint.map(|line| format!(": {}", shorten(line, 120)));
        return Err(io::Error::other(format!("{status}{}", complaint.unwrap_or_default())));
    }
    let mut events = listing::parse(&stdout);
    wide::complete(&mut events, machine, query)?;
    Ok(PerfTable::new(query.program.clone(), &events, keeps_descriptions))
}
