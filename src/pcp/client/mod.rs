//! PCP as its clients see it: a running pmcd, or an archive.
//!
//! libpcp is loaded by the first [`PcpContext`], so a program that makes none needs no PCP.
//! Archives are read without it.

pub mod archive;
mod constants;
mod ffi;

pub use ffi::PcpContext;

use crate::metric::Unit;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PcpError {
    #[error("PCP's library is needed, from the package libpcp3, libpcp4 or pcp-libs: {0}")]
    NoLibrary(String),
    /// In libpcp's words.
    #[error("{0}")]
    Failed(String),
}

/// A metric's descriptor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MetricInfo {
    /// The whole PMID.
    pub id: u32,
    /// The whole identifier, with the agent's domain.
    pub indom: Option<u32>,
    pub is_counter: bool,
    pub is_text: bool,
    pub unit: Unit,
    /// One of PCP's `PM_TYPE_*`.
    ty: i32,
}

impl MetricInfo {
    /// From the fields of a `pmDesc`.
    fn new(id: u32, ty: i32, indom: u32, semantics: i32, units: u32) -> Self {
        Self {
            id,
            indom: Some(indom).filter(|&indom| indom != constants::PM_INDOM_NULL),
            is_counter: semantics == constants::PM_SEM_COUNTER,
            is_text: ty == constants::PM_TYPE_STRING,
            unit: Unit::from_word(units),
            ty,
        }
    }
}

pub type LabelMap = serde_json::Map<String, serde_json::Value>;
