//! Who holds the lock and since when, and each user's totals. Nothing here does I/O or reads a
//! clock to decide anything.

pub mod holder;
pub mod holders;
pub mod inheritance;
pub mod users;
