//! Reads many saved rankings at once, one on each CPU, since parsing them is most of the work.

use std::io;
use std::path::PathBuf;

use super::SavedRanking;
use crate::pcp::client::archive::unpack;
use crate::report::judge::JobBrief;
use crate::report::parallel;

/// Jobs are passed between threads this many at a time, so that passing them costs little.
const BATCH: usize = 256;

/// A job of a saved ranking.
pub struct SavedJob {
    /// The place of its file among those that are read.
    pub file: usize,
    pub brief: JobBrief,
    /// Its JSON, or nothing if that was not asked for.
    pub entry: Vec<u8>,
}

/// What a file said besides its jobs, and the error that ended its reading, if one did.
pub type FileOutcome = (SavedRanking, Option<io::Error>);

/// Gives `each` the jobs in no fixed order, but for those of rankings that were over before
/// `since`. The outcomes are in the order of the paths.
pub fn read_files(
    paths: &[PathBuf],
    since: f64,
    keeps_entries: bool,
    mut each: impl FnMut(SavedJob) -> io::Result<()>,
) -> io::Result<Vec<FileOutcome>> {
    let read_file = move |(file, path): (usize, PathBuf), send: &dyn Fn(Vec<SavedJob>)| {
        let (mut ranking, mut jobs) = (SavedRanking::default(), Vec::new());
        let mut add = |brief: JobBrief, entry: &[u8]| {
            let entry = if keeps_entries { entry.to_vec() } else { Vec::new() };
            jobs.push(SavedJob { file, brief, entry });
            if jobs.len() == BATCH {
                send(std::mem::replace(&mut jobs, Vec::with_capacity(BATCH)));
            }
        };
        let read = |input| ranking.read(input, since, &mut add);
        let error = unpack::open(&path, 0).and_then(read).err();
        send(jobs);
        (ranking, error)
    };
    let files = paths.iter().cloned().enumerate().collect();
    parallel::map(files, read_file, |jobs| jobs.into_iter().flatten().try_for_each(&mut each))
}
