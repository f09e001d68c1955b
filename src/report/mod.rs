//! What a job did and what it wasted, from the archives alone.
//!
//! `read` turns records into the [`run`]s of jobs, `judge` draws totals and findings from those,
//! `rank` sorts and sums them together with the jobs of `saved` rankings, and `show` writes them as
//! text, JSON, CSV or a page. None of these knows the one after it.

mod account;
mod board;
pub mod judge;
mod parallel;
pub mod rank;
pub mod read;
pub mod run;
pub mod saved;
mod series;
mod settings;
pub mod show;
pub mod words;

pub use series::TimeSpan;
pub use settings::Settings;
