//! Reads many saved rankings at once, one on each CPU, since parsing them is most of the work.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::SavedRanking;
use crate::os::thread;
use crate::pcp::client::archive::unpack;
use crate::report::judge::JobBrief;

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

enum Message {
    Jobs(Vec<SavedJob>),
    Done(usize, FileOutcome),
}

/// Gives `each` the jobs in no fixed order, but for those of rankings that were over before
/// `since`. The outcomes are in the order of the paths.
pub fn read_files(
    paths: &[PathBuf],
    since: f64,
    keeps_entries: bool,
    mut each: impl FnMut(SavedJob) -> io::Result<()>,
) -> io::Result<Vec<FileOutcome>> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(paths.len());
    let queue = Arc::new(Mutex::new(Vec::from(paths).into_iter().enumerate()));
    let (sender, receiver) = mpsc::sync_channel(4 * threads);
    for _ in 0..threads {
        let (queue, sender) = (queue.clone(), sender.clone());
        thread::spawn("report", move || {
            let next = || queue.lock().next();
            while let Some((file, path)) = next() {
                let (mut ranking, mut jobs) = (SavedRanking::default(), Vec::new());
                let mut add = |brief: JobBrief, entry: &[u8]| {
                    let entry = if keeps_entries { entry.to_vec() } else { Vec::new() };
                    jobs.push(SavedJob { file, brief, entry });
                    if jobs.len() == BATCH {
                        let full = std::mem::replace(&mut jobs, Vec::with_capacity(BATCH));
                        sender.send(Message::Jobs(full)).ok();
                    }
                };
                let read = |input| ranking.read(input, since, &mut add);
                let error = unpack::open(&path, 0).and_then(read).err();
                sender.send(Message::Jobs(jobs)).ok();
                sender.send(Message::Done(file, (ranking, error))).ok();
            }
        })?;
    }
    drop(sender);
    let mut outcomes = Vec::new();
    for message in receiver {
        match message {
            Message::Jobs(jobs) => jobs.into_iter().try_for_each(&mut each)?,
            Message::Done(file, outcome) => outcomes.push((file, outcome)),
        }
    }
    outcomes.sort_by_key(|(file, _)| *file);
    Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
}
