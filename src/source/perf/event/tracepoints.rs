//! The kernel's tracepoints, from tracefs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use glob::Pattern;

use crate::os::sysroot::Sysroot;
use crate::text::{SuggestionLimit, nearest};

/// Where tracefs is mounted: by itself, or with debugfs.
const MOUNTS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

/// A view of tracefs that lists each directory once, however many names of a config need it.
pub struct Tracefs {
    events: PathBuf,
    subdirectories: RefCell<HashMap<PathBuf, Rc<[String]>>>,
    suggestions: SuggestionLimit,
}

impl Tracefs {
    pub fn find(sysroot: &Sysroot) -> Result<Self, String> {
        for mount in MOUNTS {
            let events = sysroot.join(format!("{mount}/events"));
            match events.read_dir() {
                Ok(_) => {
                    return Ok(Self {
                        events,
                        subdirectories: RefCell::default(),
                        suggestions: SuggestionLimit::default(),
                    });
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(format!("cannot read {mount}: {error}")),
            }
        }
        Err(format!("tracefs is not mounted on {}", MOUNTS[0]))
    }

    /// The `SYSTEM:EVENT` names that match a pattern of that form, in order.
    pub fn matching(&self, pattern: &str) -> Vec<String> {
        let Some((systems, events)) = pattern.split_once(':') else { return Vec::new() };
        let mut found = Vec::new();
        for system in self.matching_in(&self.events, systems) {
            let directory = self.events.join(&system);
            // Some of ftrace's own events have no id, and cannot be counted.
            let has_id = |event: &String| directory.join(event).join("id").exists();
            let events = self.matching_in(&directory, events).into_iter().filter(has_id);
            found.extend(events.map(|event| format!("{system}:{event}")));
        }
        found
    }

    /// The ids of the tracepoints that match. Empty if there is no such system.
    pub fn ids(&self, pattern: &str) -> Result<Vec<u64>, String> {
        let names = self.matching(pattern);
        if let (true, Some((system, event))) = (names.is_empty(), pattern.split_once(':')) {
            let others = self.list(&self.events.join(system));
            if !others.is_empty() {
                let known = others.iter().map(String::as_str);
                let near = if self.suggestions.admit() { nearest(event, known) } else { None };
                let hint = near.map(|near| format!(" (did you mean {system}:{near}?)"));
                return Err(format!(
                    "this kernel has no such tracepoint{}",
                    hint.unwrap_or_default()
                ));
            }
        }
        let id = |name: &String| {
            let file = self.events.join(name.replacen(':', "/", 1)).join("id");
            let id = crate::text::read_file(&file)
                .and_then(|text| text.trim().parse().map_err(io::Error::other));
            id.map_err(|error| format!("cannot read the id of {name}: {error}"))
        };
        names.iter().map(id).collect()
    }

    fn matching_in(&self, parent: &Path, pattern: &str) -> Vec<String> {
        if !pattern.contains(['*', '?', '[']) {
            return vec![pattern.to_owned()];
        }
        let Ok(pattern) = Pattern::new(pattern) else { return Vec::new() };
        self.list(parent).iter().filter(|name| pattern.matches(name)).cloned().collect()
    }

    fn list(&self, parent: &Path) -> Rc<[String]> {
        let read = || {
            let entries = parent.read_dir().into_iter().flatten().flatten();
            let mut names: Vec<String> = entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .filter_map(|entry| entry.file_name().into_string().ok())
                .collect();
            names.sort();
            names.into()
        };
        self.subdirectories.borrow_mut().entry(parent.into()).or_insert_with(read).clone()
    }
}

/// Whether `name` has the form `SYSTEM:EVENT`, with or without wildcards.
pub fn is_tracepoint_form(name: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-*?[]!".contains(c))
    };
    name.split_once(':').is_some_and(|(system, event)| is_word(system) && is_word(event))
}
