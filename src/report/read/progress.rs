//! How far the reading of archives has come.

use std::io;

/// In archives.
#[derive(Clone, Copy)]
pub struct ReadProgress {
    pub stage: &'static str,
    pub done: usize,
    pub total: usize,
}

/// A worker has finished one more archive.
pub(super) struct ArchiveDone;

/// Counts the archives that the workers of one stage finish, and tells each new state.
pub(super) fn count(
    stage: &'static str,
    total: usize,
    tell: &mut dyn FnMut(ReadProgress),
) -> impl FnMut(Option<ArchiveDone>) -> io::Result<()> {
    let mut done = 0;
    move |step| {
        done += usize::from(step.is_some());
        tell(ReadProgress { stage, done, total });
        Ok(())
    }
}
