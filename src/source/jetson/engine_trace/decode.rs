//! Joins each job's submission, which names the thread, to its hardware timestamps. No I/O.

use std::collections::BTreeMap;

use crate::source::jetson::process::tables::parse_pid;

/// The drivers report nanoseconds shifted right by five.
const NANOSECONDS_PER_TICK: u64 = 32;
/// No engine's watchdog lets a job run this long.
const LONGEST_JOB_NANOSECONDS: u64 = 60_000_000_000;
const MAX_LINE: usize = 1024;
const MAX_WAITING: usize = 4096;
/// How many reads a submission waits for its job to end. JPEG jobs never report an end.
const SUBMISSION_READS: u64 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TracedEngine {
    Dla,
    Nvenc,
    Nvdec,
    Vic,
    Ofa,
}

impl TracedEngine {
    fn of_class(class: u32) -> Option<Self> {
        match class {
            0xf3 | 0xf4 => Some(Self::Dla),
            0x21 | 0x22 => Some(Self::Nvenc),
            0xf0 | 0xf5 => Some(Self::Nvdec),
            0x5d => Some(Self::Vic),
            0xf8 => Some(Self::Ofa),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Submitter {
    pub thread: u32,
    pub engine: TracedEngine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EngineJob {
    pub submitter: Option<Submitter>,
    pub nanoseconds: u64,
}

enum EngineRecord {
    Submitted { id: u32, thread: u32, class: u32 },
    Ended { id: u32, nanoseconds: u64 },
    Lost(u64),
}

/// The submissions of one id that have not ended. The two DLAs number their jobs alike.
struct PendingSubmission {
    /// The submitting thread, or `None` if there were several and an end could belong to any of
    /// them.
    submitter: Option<Submitter>,
    count: u32,
    read: u64,
}

#[derive(Default)]
pub struct EngineDecoder {
    /// The start of a line whose end has not come yet.
    partial: Vec<u8>,
    read: u64,
    waiting: BTreeMap<u32, PendingSubmission>,
    /// Ends that have no submission yet. The drivers log a submission after making it, so a short
    /// job's end can come first.
    early: BTreeMap<u32, (u64, u64)>,
    jobs: Vec<EngineJob>,
    lost: u64,
}

impl EngineDecoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.partial.extend_from_slice(piece);
            // A thread's name takes the first 16 columns, and may hold a newline.
            let is_whole = piece.ends_with(b"\n") && self.partial.len() > 16;
            if is_whole || self.partial.len() > MAX_LINE {
                let record =
                    parse_line(&String::from_utf8_lossy(&self.partial)).filter(|_| is_whole);
                self.take(record.unwrap_or(EngineRecord::Lost(1)));
                self.partial.clear();
            }
        }
    }

    /// Ends a read, giving the jobs that were completed and the number of records lost.
    pub fn finish_read(&mut self) -> (Vec<EngineJob>, u64) {
        let read = self.read;
        self.waiting.retain(|_, waiting| read - waiting.read < SUBMISSION_READS);
        let orphans = self.early.extract_if(.., |_, (_, seen)| *seen < read);
        self.jobs.extend(
            orphans.map(|(_, (nanoseconds, _))| EngineJob { submitter: None, nanoseconds }),
        );
        self.read += 1;
        (std::mem::take(&mut self.jobs), std::mem::take(&mut self.lost))
    }

    fn take(&mut self, record: EngineRecord) {
        match record {
            EngineRecord::Submitted { id, thread, class } => {
                if let Some(engine) = TracedEngine::of_class(class) {
                    self.submit(id, Some(Submitter { thread, engine }));
                }
            }
            EngineRecord::Ended { id, nanoseconds } => self.end(id, nanoseconds),
            EngineRecord::Lost(count) => {
                self.lost = self.lost.saturating_add(count);
                // The ends of the waiting jobs may be among the lost records, and later jobs with
                // the same ids would then be charged to the wrong thread.
                self.waiting.clear();
            }
        }
    }

    fn submit(&mut self, id: u32, submitter: Option<Submitter>) {
        if let Some((nanoseconds, _)) = self.early.remove(&id) {
            self.jobs.push(EngineJob { submitter, nanoseconds });
        } else if let Some(waiting) = self.waiting.get_mut(&id) {
            waiting.submitter = submitter.filter(|_| waiting.submitter == submitter);
            waiting.count = waiting.count.saturating_add(1);
        } else if self.waiting.len() < MAX_WAITING {
            self.waiting.insert(id, PendingSubmission { submitter, count: 1, read: self.read });
        }
    }

    fn end(&mut self, id: u32, nanoseconds: u64) {
        if let Some(waiting) = self.waiting.get_mut(&id) {
            self.jobs.push(EngineJob { submitter: waiting.submitter, nanoseconds });
            waiting.count -= 1;
            if waiting.count == 0 {
                self.waiting.remove(&id);
            }
        } else if self.early.len() < MAX_WAITING && !self.early.contains_key(&id) {
            self.early.insert(id, (nanoseconds, self.read));
        } else {
            self.jobs.push(EngineJob { submitter: None, nanoseconds });
        }
    }
}

/// Reads one of these from the right, since the thread's name could be anything:
///
/// ```text
/// name-812 [003] ..... 5.1: job_submit: 15880000.nvdla0 class=f3 id=7 fences=1 ts=100
/// name-45 [000] ..... 5.2: job_timestamps: job_id=7 begin=110 end=900
/// CPU:2 [LOST 31 EVENTS]
/// ```
fn parse_line(line: &str) -> Option<EngineRecord> {
    let line = line.trim_end();
    if let Some(count) = line.strip_suffix(" EVENTS]") {
        return Some(EngineRecord::Lost(count.rsplit(' ').next()?.parse().unwrap_or(1)));
    }
    let (head, fields) = line.rsplit_once(": ")?;
    let field = |key| fields.split(' ').find_map(|word| word.strip_prefix(key));
    if head.ends_with(" job_timestamps") {
        let ticks = |key| field(key)?.parse::<u64>().ok();
        let span =
            ticks("end=")?.checked_sub(ticks("begin=")?)?.checked_mul(NANOSECONDS_PER_TICK)?;
        let id = field("job_id=")?.parse().ok()?;
        return (span <= LONGEST_JOB_NANOSECONDS)
            .then_some(EngineRecord::Ended { id, nanoseconds: span });
    }
    let (task, _cpu) = head.strip_suffix(" job_submit")?.rsplit_once('[')?;
    Some(EngineRecord::Submitted {
        id: field("id=")?.parse().ok()?,
        thread: parse_pid(task.rsplit_once('-')?.1.split(' ').next()?)?,
        class: u32::from_str_radix(field("class=")?, 16).ok()?,
    })
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let decode = |size: usize| {
        let mut decoder = EngineDecoder::default();
        data.chunks(size).for_each(|piece| decoder.feed(piece));
        assert!(decoder.partial.len() <= MAX_LINE && decoder.waiting.len() <= MAX_WAITING);
        decoder.finish_read()
    };
    let (jobs, lost) = decode(usize::MAX);
    assert!(jobs.iter().all(|job| job.nanoseconds <= LONGEST_JOB_NANOSECONDS));
    if data.len() <= MAX_LINE {
        assert_eq!(decode(7), (jobs, lost), "where reads are cut makes no difference");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn submit(name: &str, thread: u32, class: u32, id: u32) -> String {
        format!(
            "{name:>16}-{thread:<7} [003] ..... 5.100000: job_submit: 15880000.nvdla0 \
             class={class:02x} id={id} fences=1 ts=100\n"
        )
    }

    fn end(id: u32, ticks: u64) -> String {
        format!(
            "   kworker/0:1-45      [000] ..... 5.200000: job_timestamps: job_id={id} \
             begin=1000 end={}\n",
            1000 + ticks
        )
    }

    /// Each job as (thread or 0, ticks), and the loss.
    fn decode(lines: &[String], cut_at: usize) -> (Vec<(u32, u64)>, u64) {
        let mut decoder = EngineDecoder::default();
        lines.concat().as_bytes().chunks(cut_at).for_each(|piece| decoder.feed(piece));
        let (mut jobs, lost) = decoder.finish_read();
        jobs.extend(decoder.finish_read().0);
        let brief =
            |job: EngineJob| (job.submitter.map_or(0, |by| by.thread), job.nanoseconds / 32);
        (jobs.into_iter().map(brief).collect(), lost)
    }

    #[test]
    fn charges_the_submitter_however_the_lines_are_cut() {
        let lines = [
            submit("a", 7, 0xf3, 1),
            submit("x-9 [0]: \ny-3", 8, 0x5d, 2),
            end(2, 100),
            end(1, 300),
            end(3, 50),
            submit("a", 7, 0xf4, 3),
        ];
        for cut_at in [1, 13, 4096] {
            assert_eq!(decode(&lines, cut_at), (vec![(8, 100), (7, 300), (7, 50)], 0));
        }
    }

    #[test]
    fn one_id_on_both_dlas_is_charged_only_if_one_thread_sent_both() {
        let both =
            |thread| [submit("a", 7, 0xf3, 1), submit("b", thread, 0xf4, 1), end(1, 5), end(1, 6)];
        assert_eq!(decode(&both(7), 99).0, [(7, 5), (7, 6)]);
        assert_eq!(decode(&both(8), 99).0, [(0, 5), (0, 6)]);
    }

    #[test]
    fn counts_loss_and_keeps_the_time_of_orphans() {
        let lost = "CPU:2 [LOST 31 EVENTS]\n".to_owned();
        let partial = format!("{}\n", &end(5, 1)[..70]);
        let lines =
            [submit("a", 7, 0xf3, 1), lost, end(1, 9), partial, submit("a", 7, 0xf3, 2), end(2, 4)];
        assert_eq!(decode(&lines, 99), (vec![(7, 4), (0, 9)], 32));
    }

    #[test]
    fn forgets_jobs_that_never_end() {
        let mut decoder = EngineDecoder::default();
        (0..10_000).for_each(|id| decoder.feed(submit("a", 7, 0x21, id).as_bytes()));
        assert_eq!(decoder.waiting.len(), MAX_WAITING);
        (0..=SUBMISSION_READS).for_each(|_| drop(decoder.finish_read()));
        assert!(decoder.waiting.is_empty());
    }
}
