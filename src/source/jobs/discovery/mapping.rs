//! dcgm-exporter's job-mapping directory: a file for each GPU, with a job id on each line.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::os::trust;

const MAX_FILES: usize = 1024;

/// One file of the directory, named `GPU`, or `GPU.INSTANCE` for a MIG instance.
///
/// hwperf's prolog also writes `GPU.sluid`, which lists the same jobs by their SLUIDs.
/// dcgm-exporter ignores that file.
#[derive(Debug, PartialEq)]
pub struct GpuAssignment {
    pub gpu: u32,
    pub gpu_instance: Option<u32>,
    pub jobs: Vec<String>,
}

impl GpuAssignment {
    pub fn lists(&self, job: &str) -> bool {
        self.jobs.binary_search_by(|listed| listed.as_str().cmp(job)).is_ok()
    }
}

/// Reads the directory. A missing one counts as empty, since the first prolog may be what makes it.
pub fn read(directory: &Path) -> Result<Vec<GpuAssignment>, String> {
    let entries = fs::metadata(directory)
        .and_then(|_| trust::check(directory))
        .and_then(|()| fs::read_dir(directory));
    let mut assignments = Vec::new();
    for entry in unless_gone(entries, directory)?.into_iter().flatten().flatten() {
        let Some(named) = entry.file_name().to_str().and_then(parse_name) else {
            continue;
        };
        let path = entry.path();
        if path.is_dir() {
            continue;
        } else if assignments.len() == MAX_FILES {
            return Err(format!("{}: more than {MAX_FILES} GPU files", directory.display()));
        }
        let text = unless_gone(trust::read(&path), &path)?;
        assignments.extend(text.map(|text| GpuAssignment { jobs: parse_jobs(&text), ..named }));
    }
    assignments.sort_by_key(|assignment| assignment.gpu);
    Ok(assignments)
}

fn unless_gone<T>(outcome: io::Result<T>, path: &Path) -> Result<Option<T>, String> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        _ => outcome.map(Some).map_err(|error| format!("{}: {error}", path.display())),
    }
}

/// What a file's name says. The jobs are left empty.
fn parse_name(name: &str) -> Option<GpuAssignment> {
    let name = name.strip_suffix(".sluid").unwrap_or(name);
    let number = |text: &str| text.parse::<u32>().ok().filter(|_| !text.starts_with('+'));
    let (gpu, gpu_instance) = match name.split_once('.') {
        Some((gpu, instance)) => (gpu, Some(number(instance)?)),
        None => (name, None),
    };
    Some(GpuAssignment { gpu: number(gpu)?, gpu_instance, jobs: Vec::new() })
}

fn parse_jobs(text: &str) -> Vec<String> {
    let is_noise = |c: char| c.is_whitespace() || matches!(c, '\0' | '\x1a' | '\u{feff}');
    let ids = text.lines().map(|line| line.trim_matches(is_noise)).filter(|id| !id.is_empty());
    let mut ids: Vec<_> = ids.map(str::to_owned).collect();
    ids.sort();
    ids.dedup();
    ids
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let text = crate::text::decode(data);
    parse_name(&text);
    let jobs = parse_jobs(&text);
    assert_eq!(parse_jobs(&jobs.join("\n")), jobs);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_gpu_files_as_editors_save_them_and_no_others() {
        let directory = tempfile::tempdir().unwrap();
        let written = "\u{feff}20 \r\n\r\n 10\r\n20";
        for (name, text) in [("0", written), ("2.10", "7\n"), ("0.tmp", "8"), ("+1", "9")] {
            fs::write(directory.path().join(name), text).unwrap();
        }
        fs::create_dir(directory.path().join("3")).unwrap();
        let expected = [
            GpuAssignment { gpu: 0, gpu_instance: None, jobs: vec!["10".into(), "20".into()] },
            GpuAssignment { gpu: 2, gpu_instance: Some(10), jobs: vec!["7".into()] },
        ];
        assert_eq!(read(directory.path()).unwrap(), expected);
        assert_eq!(read(&directory.path().join("missing")), Ok(Vec::new()));
        fuzz(written.as_bytes());
    }
}
