//! The only code that knows PCP's agent library and file formats.

mod ffi;
pub mod files;

pub use ffi::{Pipe, Session};

use crate::metric::{Catalog, Entry, Indom, Instance, Values};

pub const DEFAULT_DOMAIN: u32 = 417;

/// What clients have yet to be told.
#[derive(Clone, Copy, Default)]
pub struct Changes {
    pub names: bool,
    pub labels: bool,
}

/// Whatever answers pmcd's requests.
pub trait Provider {
    /// Brings the catalog up to date. Called before each request.
    fn refresh(&mut self) -> Changes;

    fn catalog(&self) -> &Catalog;

    /// `None` if no metric has this domain.
    fn instances(&self, indom: Indom) -> Option<Vec<Instance>>;

    fn begin_fetch(&mut self, client: Option<i32>);

    fn read(&self, entry: &Entry, out: &mut Values);

    fn client_closed(&self, client: i32);
}
