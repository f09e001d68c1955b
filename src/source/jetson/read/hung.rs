//! Remembers the files whose reads have hung, and when each may be read again.
//!
//! A read that hangs costs the sampler its pass. A file that is always slow would cost it every
//! pass, so such a file is left alone for longer each time.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::os::backoff::Backoff;

const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const PAUSES: Backoff = Backoff::new(Duration::from_secs(1), LONGEST_PAUSE);

#[derive(Default)]
pub struct HungFiles(FxHashMap<PathBuf, Retry>);

struct Retry {
    at: Instant,
    pauses: Backoff,
}

impl HungFiles {
    pub fn note_hang(&mut self, path: &Path, now: Instant) {
        // A file that has gone, as that of a process does, never answers again.
        self.0.retain(|_, retry| now < retry.at + LONGEST_PAUSE);
        let retry = self.0.entry(path.into()).or_insert(Retry { at: now, pauses: PAUSES });
        retry.at = now + retry.pauses.next_wait();
    }

    pub fn note_answer(&mut self, path: &Path) {
        if !self.0.is_empty() {
            self.0.remove(path);
        }
    }

    pub fn is_skipped(&self, path: &Path, now: Instant) -> bool {
        self.0.get(path).is_some_and(|retry| now < retry.at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_skipped_for_longer_after_each_hang_until_it_answers() {
        let (slow, other) = (Path::new("slow"), Path::new("other"));
        let mut hung = HungFiles::default();
        let mut now = Instant::now();
        let mut seconds_skipped = |hung: &mut HungFiles| {
            hung.note_hang(slow, now);
            assert!(!hung.is_skipped(other, now));
            let hung_at = now;
            while hung.is_skipped(slow, now) {
                now += Duration::from_secs(1);
            }
            (now - hung_at).as_secs()
        };
        assert_eq!([(); 8].map(|()| seconds_skipped(&mut hung)), [1, 2, 4, 8, 16, 32, 60, 60]);
        hung.note_answer(slow);
        assert_eq!(seconds_skipped(&mut hung), 1);
    }

    #[test]
    fn a_file_that_is_never_read_again_is_forgotten() {
        let mut hung = HungFiles::default();
        let now = Instant::now();
        hung.note_hang(Path::new("/proc/7/stat"), now);
        hung.note_hang(Path::new("/proc/8/stat"), now + 2 * LONGEST_PAUSE);
        assert_eq!(hung.0.len(), 1);
    }
}
