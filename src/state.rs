//! Writes the files that outlive the agent, so that a crash leaves the old one or the new.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

pub fn replace(file: &Path, text: &str) -> io::Result<()> {
    let draft = file.with_extension("new");
    let write = || {
        // A draft left by a crash may belong to another user.
        fs::remove_file(&draft).ok();
        let mut out = File::create_new(&draft)?;
        out.write_all(text.as_bytes())?;
        out.sync_all()?;
        fs::rename(&draft, file)
    };
    write().map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", file.display())))
}
