//! The shapes and labels of a page's charts, which its template draws.

mod axis;
pub mod chart;
pub mod scatter;
