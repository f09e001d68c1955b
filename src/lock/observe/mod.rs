//! Asks the kernel who uses the files. Nothing here decides anything.

pub mod descriptors;
pub mod inotify;
pub mod query;
pub mod table;
pub mod target;
