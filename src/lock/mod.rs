//! Both ends of the lockfile protocol.
//!
//! Users lock the lockfile, which the agent only ever looks at. The agent answers through the
//! agent file beside it: it write-locks one byte for each resource that it is using, so a read
//! lock on that byte is granted once it has released the resource, or died.
//!
//! The agent's end is a loop in `watcher`. Each pass builds an `Observation` from `files` and
//! `observe`, gives it to the pure function `state::step`, and carries out the `Actions`.
//!
//! | Word | Meaning |
//! |---|---|
//! | lock | One of the kernel's locks on one of our files. |
//! | owner | What the kernel says a lock belongs to. It may not be a living process. |
//! | holder | A process that is known to have a lock, or else all the owners that have no name. |
//! | hold | The time for which a holder has the lock without a break. |
//! | hand-over | The time for which the agent has given up a resource, to any number of holders. |
//! | look-up | A slow question to `/proc`: a reading of the lock table, or a scan of descriptors. |
//! | mark | The agent's write lock on a resource's byte of the agent file. |

pub mod client;
mod control;
mod files;
mod gate;
mod locks;
mod log_lines;
mod observation;
mod observe;
mod place;
mod protocol;
mod record;
mod settings;
mod state;
mod stats;
mod sys;
mod ticket;
mod watcher;

pub use control::Control;
pub use files::agent_file;
pub use files::revoke::revoke_all;
pub use gate::{Gate, Permit};
#[cfg(fuzzing)]
pub use observe::table::fuzz;
pub use protocol::{JOB_THREAD_PREFIX, Resource, Resources};
pub use record::holder::Holder;
pub use record::users::UserRecord;
pub use settings::{LockPolicy, Settings};
pub use stats::LockStats;
pub use watcher::{Watcher, WatcherHooks};
