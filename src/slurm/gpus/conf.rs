//! What `gres.conf` and `slurm.conf` say of one node's GPUs.

use std::io::ErrorKind;
use std::path::Path;

use crate::os::fs::about;
use crate::os::sysroot::Sysroot;
use crate::slurm::hostlist;
use crate::text::read_file;

/// The most files that one config may consist of, which also ends a loop of `Include`s.
const MAX_FILES: usize = 256;

#[derive(Debug, Default)]
pub struct GpuConf {
    /// The value of `AutoDetect` in lower case, unless it is off.
    pub autodetect: Option<String>,
    /// The GPUs that `gres.conf` gives files for, in the order in which slurmd reads them.
    pub devices: Vec<Device>,
    /// The GPU items of the node's `Gres` in `slurm.conf`. It is empty if they were not found.
    pub counts: Vec<TypeCount>,
}

#[derive(Clone, Debug)]
pub struct Device {
    /// The `Type` in lower case, or empty.
    pub kind: String,
    /// A device has several files only with `MultipleFiles`.
    pub files: Vec<String>,
}

/// An item such as `gpu:a100:4`.
#[derive(Debug)]
pub struct TypeCount {
    pub kind: String,
    pub count: usize,
}

impl GpuConf {
    /// Reads the config that has this `slurm.conf`. The result is `None` if it has no `gres.conf`.
    pub fn read(slurm_conf: &Path, node: &str, sysroot: &Sysroot) -> Result<Option<Self>, String> {
        let directory = slurm_conf.parent().unwrap_or(slurm_conf);
        let gres_conf = directory.join("gres.conf");
        if sysroot.join(&gres_conf).metadata().is_err_and(|e| e.kind() == ErrorKind::NotFound) {
            return Ok(None);
        }
        let lines = read_lines(&gres_conf, directory, sysroot)?;
        // slurmd takes the lines without a NodeName first.
        let general = lines.iter().filter(|line| line.get("NodeName").is_none());
        let own = lines.iter().filter(|line| line.is_for(node));
        let mut conf = Self::default();
        for line in general.chain(own) {
            conf.autodetect = line.get("AutoDetect").map(str::to_lowercase).or(conf.autodetect);
            if line.get("Name").is_some_and(|name| name.eq_ignore_ascii_case("gpu")) {
                let malformed = || format!("{}: a list of files is malformed", gres_conf.display());
                conf.devices.extend(line.devices().ok_or_else(malformed)?);
            }
        }
        conf.autodetect.take_if(|method| method == "off");
        let lines = read_lines(slurm_conf, directory, sysroot).unwrap_or_default();
        conf.counts = gres_of(node, &lines).and_then(parse_counts).unwrap_or_default();
        Ok(Some(conf))
    }
}

/// The `Gres` of a node's line, or of the `NodeName=DEFAULT` before it.
fn gres_of<'a>(node: &str, lines: &'a [Line]) -> Option<&'a str> {
    let mut default = None;
    for line in lines {
        if line.get("NodeName").is_some_and(|name| name.eq_ignore_ascii_case("DEFAULT")) {
            default = line.get("Gres").or(default);
        } else if line.is_for(node) {
            return line.get("Gres").or(default);
        }
    }
    None
}

fn parse_counts(gres: &str) -> Option<Vec<TypeCount>> {
    let mut counts = Vec::new();
    for item in gres.to_lowercase().split(',') {
        let item = item.split('(').next()?;
        let (kind, count) =
            match *item.split(':').filter(|part| *part != "no_consume").collect::<Vec<_>>() {
                ["gpu"] => ("", 1),
                ["gpu", last] => last.parse().map_or((last, 1), |count| ("", count)),
                ["gpu", kind, count] => (kind, count.parse().ok()?),
                _ => continue,
            };
        counts.push(TypeCount { kind: kind.to_owned(), count });
    }
    Some(counts)
}

/// The `Key=value` pairs of one line.
struct Line(Vec<(String, String)>);

impl Line {
    fn parse(mut text: &str) -> Self {
        let mut pairs = Vec::new();
        while let Some((key, rest)) = text.split_once('=') {
            let rest = rest.trim_start();
            let quoted = rest.strip_prefix('"').and_then(|rest| rest.split_once('"'));
            let (value, after) =
                quoted.or_else(|| rest.split_once(char::is_whitespace)).unwrap_or((rest, ""));
            pairs.push((key.trim().to_owned(), value.to_owned()));
            text = after;
        }
        Self(pairs)
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(own, _)| own.eq_ignore_ascii_case(key)).map(|(_, value)| &**value)
    }

    fn is_for(&self, node: &str) -> bool {
        let names = self.get("NodeName").and_then(hostlist::expand);
        names.is_some_and(|names| names.iter().any(|name| name == node))
    }

    fn devices(&self) -> Option<Vec<Device>> {
        let kind = self.get("Type").unwrap_or_default().to_lowercase();
        let device = |files| Device { kind: kind.clone(), files };
        if let Some(files) = self.get("MultipleFiles") {
            return Some(vec![device(hostlist::expand(files)?)]);
        }
        let files = hostlist::expand(self.get("File").or(self.get("Files")).unwrap_or_default())?;
        Some(files.into_iter().map(|file| device(vec![file])).collect())
    }
}

/// The lines of a file and of those that it includes, whose paths are relative to `directory`.
fn read_lines(file: &Path, directory: &Path, sysroot: &Sysroot) -> Result<Vec<Line>, String> {
    let open = |file: &Path| match read_file(&sysroot.join(file)) {
        Ok(text) => Ok(logical_lines(&text).into_iter()),
        Err(error) => Err(about(file)(error)),
    };
    let (mut lines, mut open_files, mut opened) = (Vec::<Line>::new(), vec![open(file)?], 1);
    while let Some(innermost) = open_files.last_mut() {
        let Some(text) = innermost.next() else {
            open_files.pop();
            continue;
        };
        let mut words = text.split_whitespace();
        if !words.next().is_some_and(|word| word.eq_ignore_ascii_case("Include")) {
            lines.push(Line::parse(&text));
            continue;
        } else if opened == MAX_FILES {
            return Err(format!("{}: it includes more than {MAX_FILES} files", file.display()));
        }
        let cluster = lines.iter().find_map(|line| line.get("ClusterName")).unwrap_or_default();
        let name = words.next().unwrap_or_default().replace("%c", cluster);
        open_files.push(open(&directory.join(name))?);
        opened += 1;
    }
    Ok(lines)
}

/// Drops comments and empty lines, and joins a line that ends in a backslash to the next.
fn logical_lines(text: &str) -> Vec<String> {
    let (mut lines, mut current) = (Vec::new(), String::new());
    for line in text.lines().chain([""]) {
        let line = line.split('#').next().unwrap_or_default().trim_end();
        current += line.strip_suffix('\\').unwrap_or(line);
        if !line.ends_with('\\') && !current.is_empty() {
            lines.push(std::mem::take(&mut current));
        }
    }
    lines
}
