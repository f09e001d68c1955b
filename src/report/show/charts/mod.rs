//! The shapes and labels of a page's charts, which its template draws.
//!
//! `contents` says what is charted. A `chart` is a `band`, a `heat_map` or both, in one `frame`.

mod axis;
mod band;
pub mod chart;
pub mod contents;
pub mod frame;
mod heat_map;
pub mod scatter;
