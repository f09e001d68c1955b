//! Where the names come from that sysfs does not have: perf, tracefs and libpfm.

use std::cell::OnceCell;
use std::sync::Arc;

use super::super::machine::Machine;
use super::Encoding;
use super::libpfm::Libpfm;
use super::perf_tool::{NoTable, PerfTable, PerfTool};
use super::tracepoints::Tracefs;
use crate::os::sysroot::Sysroot;
use crate::text::SuggestionLimit;

/// The sources of event names other than sysfs. Each is consulted only when a name needs it.
pub trait EventDatabase {
    /// libpfm's encoding of `name`, whose `kind` is a type on `machine`; or why there is none.
    fn encode(&self, name: &str, machine: &Machine) -> Result<Encoding, String>;

    /// libpfm's names for the PMUs that it detects.
    fn pmus(&self) -> Result<Vec<String>, String>;

    fn perf_table(&self, _machine: &Machine) -> Result<Arc<PerfTable>, NoTable> {
        Err(NoTable::Failed("perf is not asked".into()))
    }

    fn tracefs(&self) -> Result<&Tracefs, String> {
        Err("tracefs is not read".into())
    }

    /// Whether a name has been left out only because perf has not answered yet.
    fn is_waiting(&self) -> bool {
        false
    }

    /// Whether a spelling may still be sought for an unknown name. Each call uses up one try.
    fn may_suggest(&self) -> bool {
        true
    }
}

/// What is installed on this node, for as long as one plan is being made.
pub struct InstalledNames<'a> {
    sysroot: &'a Sysroot,
    perf: &'a PerfTool,
    /// perf's table, asked for once so that every name of a plan gets the same answer.
    table: OnceCell<Result<Arc<PerfTable>, NoTable>>,
    tracefs: OnceCell<Result<Tracefs, String>>,
    suggestions: SuggestionLimit,
}

impl<'a> InstalledNames<'a> {
    pub fn new(sysroot: &'a Sysroot, perf: &'a PerfTool) -> Self {
        Self {
            sysroot,
            perf,
            table: OnceCell::new(),
            tracefs: OnceCell::new(),
            suggestions: SuggestionLimit::default(),
        }
    }

    /// perf's table, if a name has needed it.
    pub fn used_table(&self) -> Option<&PerfTable> {
        self.table.get()?.as_deref().ok()
    }
}

impl EventDatabase for InstalledNames<'_> {
    fn encode(&self, name: &str, machine: &Machine) -> Result<Encoding, String> {
        Libpfm::encode(name, machine)
    }

    fn pmus(&self) -> Result<Vec<String>, String> {
        Libpfm::pmus()
    }

    fn perf_table(&self, machine: &Machine) -> Result<Arc<PerfTable>, NoTable> {
        self.table.get_or_init(|| self.perf.table(machine, self.sysroot)).clone()
    }

    fn tracefs(&self) -> Result<&Tracefs, String> {
        self.tracefs.get_or_init(|| Tracefs::find(self.sysroot)).as_ref().map_err(String::clone)
    }

    fn is_waiting(&self) -> bool {
        matches!(self.table.get(), Some(Err(NoTable::NotYet)))
    }

    fn may_suggest(&self) -> bool {
        self.suggestions.admit()
    }
}
