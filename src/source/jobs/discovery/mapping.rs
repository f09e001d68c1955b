//! The job-mapping directory of dcgm-exporter and jobstats: a file for each GPU that lists its jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::os::fs::about;
use crate::os::trust;
use crate::slurm::gpus::GpuName;
use crate::text::{printable, shorten};

const MAX_FILES: usize = 1024;
const MAX_QUOTED_CHARACTERS: usize = 40;

#[derive(Debug, Default, PartialEq)]
pub struct Mapping {
    pub assignments: Vec<GpuAssignment>,
    /// A sentence for each file that is ignored, or that has a line that is.
    pub problems: Vec<String>,
}

impl Mapping {
    /// The ids of the jobs that are listed, each with its owner's uid if a line gives that.
    pub fn jobs(&self) -> BTreeMap<&str, Option<u32>> {
        let mut jobs = BTreeMap::<_, Option<u32>>::new();
        for (id, uid) in self.assignments.iter().flat_map(|assignment| &assignment.jobs) {
            let known = jobs.entry(id.as_str()).or_default();
            *known = known.or(*uid);
        }
        jobs
    }
}

/// One file of the directory.
///
/// Beside a GPU's file, hwperf's prolog writes one that ends in `.sluid` and lists the same jobs by
/// their SLUIDs. dcgm-exporter ignores that file.
#[derive(Debug, PartialEq)]
pub struct GpuAssignment {
    pub gpu: GpuName,
    /// The MIG instance, where the file's name gives one after the board's.
    pub gpu_instance: Option<u32>,
    jobs: BTreeMap<String, Option<u32>>,
    /// The lines that are more than one id. Such a line may also be the name of a cgroup.
    other_lines: BTreeSet<String>,
}

impl GpuAssignment {
    pub fn lists(&self, job: &str) -> bool {
        self.jobs.contains_key(job) || self.other_lines.contains(job)
    }

    /// All that [`Self::lists`] is true of.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.jobs.keys().chain(&self.other_lines).map(String::as_str)
    }

    /// Takes the lines of the file, and gives the first that cannot be read, with its number.
    fn take_lines<'a>(&mut self, text: &'a str) -> Option<(usize, &'a str)> {
        let is_noise = |c: char| c.is_whitespace() || matches!(c, '\0' | '\x1a' | '\u{feff}');
        let mut unreadable = None;
        for (number, line) in (1..).zip(text.lines().map(|line| line.trim_matches(is_noise))) {
            let jobs = parse_line(line);
            if !line.is_empty() && !is_id(line) {
                self.other_lines.insert(line.to_owned());
            }
            unreadable = unreadable.or(jobs.is_none().then_some((number, line)));
            let owned = jobs.into_iter().flatten().map(|(id, uid)| (id.to_owned(), uid));
            self.jobs.extend(owned);
        }
        unreadable
    }
}

/// Reads the directory. A missing one counts as empty, since the first prolog may be what makes it.
pub fn read(directory: &Path) -> Result<Mapping, String> {
    let entries = fs::metadata(directory)
        .and_then(|_| trust::check(directory))
        .and_then(|()| fs::read_dir(directory));
    let entries = unless_gone(entries, directory)?.into_iter().flatten().flatten();
    let files = entries.map(|entry| entry.path()).filter(|path| !path.is_dir());
    let files: BTreeSet<_> = files.take(MAX_FILES + 1).collect();
    if files.len() > MAX_FILES {
        return Err(format!("{}: more than {MAX_FILES} GPU files", directory.display()));
    }
    let mut mapping = Mapping::default();
    for path in files {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut complain = |cause: String| {
            mapping.problems.push(printable(&format!("{}: {cause}", path.display())).into_owned());
        };
        let Some(mut assignment) = parse_name(&name) else {
            if !is_temporary(&name) {
                complain("ignored, since its name is not a GPU's index or UUID".into());
            }
            continue;
        };
        let Some(text) = unless_gone(trust::read(&path), &path)? else { continue };
        if let Some((number, line)) = assignment.take_lines(&text) {
            let line = shorten(line, MAX_QUOTED_CHARACTERS);
            complain(format!("line {number} is not a job id, or a job id and a uid: {line}"));
        }
        mapping.assignments.push(assignment);
    }
    Ok(mapping)
}

fn unless_gone<T>(outcome: io::Result<T>, path: &Path) -> Result<Option<T>, String> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        _ => outcome.map(Some).map_err(about(path)),
    }
}

/// Whether this is a file that is about to replace another, such as that of `sed -i`.
fn is_temporary(name: &str) -> bool {
    name.starts_with('.') || name.ends_with(".tmp") || name.starts_with("sed") && name.len() == 9
}

fn parse_number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// What a name such as `0`, `0.3`, `gpu0.gi3`, `nvidia0` or a UUID says. The jobs are left empty.
fn parse_name(name: &str) -> Option<GpuAssignment> {
    let name = name.strip_suffix(".sluid").unwrap_or(name);
    let (board, gpu_instance) = match name.split_once('.') {
        Some((board, part)) => {
            (board, Some(parse_number(part.strip_prefix("gi").unwrap_or(part))?))
        }
        None => (name, None),
    };
    let numbered = |prefix| parse_number(board.to_ascii_lowercase().strip_prefix(prefix)?);
    let gpu = (numbered("").or(numbered("gpu")).map(GpuName::Index))
        .or(numbered("nvidia").map(GpuName::Minor))
        .or_else(|| GpuName::from_uuid(board))?;
    Some(GpuAssignment { gpu, gpu_instance, jobs: BTreeMap::new(), other_lines: BTreeSet::new() })
}

fn is_id(text: &str) -> bool {
    let is_foreign = |c: char| c.is_whitespace() || c.is_control() || ",;=#\"'/".contains(c);
    !text.is_empty() && !text.contains(is_foreign)
}

/// Reads `4711`, `4711,4712`, or jobstats' `4711 1000`, whose second number is the owner's uid.
fn parse_line(line: &str) -> Option<Vec<(&str, Option<u32>)>> {
    let items = line.split('#').next()?.split([',', ';']).filter(|item| !item.trim().is_empty());
    let jobs = items.map(|item| match *item.split_whitespace().collect::<Vec<_>>() {
        [id] if is_id(id) => Some((id, None)),
        [id, uid] if is_id(id) => Some((id, Some(parse_number(uid)?))),
        _ => None,
    });
    jobs.collect()
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let text = crate::text::decode(data);
    parse_name(&text);
    let mut assignment = parse_name("0").unwrap();
    assignment.take_lines(&text);
    for id in assignment.jobs.keys() {
        assert_eq!(parse_line(id), Some(vec![(id.as_str(), None)]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_files(files: &[(&str, &str)]) -> Mapping {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("jobs")).unwrap();
        for (name, text) in files {
            fs::write(directory.path().join(name), text).unwrap();
            fuzz(text.as_bytes());
        }
        read(directory.path()).unwrap()
    }

    #[test]
    fn reads_lines_as_editors_and_other_prologs_write_them() {
        let text = "\u{feff}20 \r\n\r\n 10\r\n20\n# a comment\n4711\t1000\n5, job_6;7,";
        let mapping = read_files(&[("0", text), ("1", "4711\n")]);
        let plain = ["10", "20", "5", "job_6", "7"].map(|id| (id, None));
        assert_eq!(mapping.jobs(), plain.into_iter().chain([("4711", Some(1000))]).collect());
        assert_eq!(mapping.problems, [""; 0]);
        assert_eq!(read(Path::new("/nonexistent/mapping")), Ok(Mapping::default()));
    }

    #[test]
    fn reads_each_way_to_name_a_gpu() {
        for (name, gpu, gpu_instance) in [
            ("2.10", GpuName::Index(2), Some(10)),
            ("1.sluid", GpuName::Index(1), None),
            ("GPU3", GpuName::Index(3), None),
            ("gpu0.gi3", GpuName::Index(0), Some(3)),
            ("nvidia2", GpuName::Minor(2), None),
            ("MIG-265a219d-a49f", GpuName::Uuid("MIG-265a219d-a49f".into()), None),
        ] {
            let assignment = parse_name(name).unwrap();
            assert_eq!((assignment.gpu, assignment.gpu_instance), (gpu, gpu_instance));
        }
    }

    #[test]
    fn names_what_it_cannot_read_but_no_temporary_file() {
        let files = [("+1", "9"), ("0", "1\nmy job\n2 3 4\n5"), ("0.tmp", "8"), ("sedA1b2C3", "8")];
        let mapping = read_files(&files);
        assert_eq!(mapping.jobs(), [("1", None), ("5", None)].into());
        assert!(mapping.assignments[0].lists("my job"));
        let problems: Vec<_> = mapping.problems.iter().flat_map(|p| p.rsplit('/').next()).collect();
        let of_line = "0: line 2 is not a job id, or a job id and a uid: my job";
        assert_eq!(problems, ["+1: ignored, since its name is not a GPU's index or UUID", of_line]);
    }
}
