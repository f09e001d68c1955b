//! The config file, as typed settings.

mod error;
mod pmlogger;
pub mod watch;

use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::os::{fs, pcp_env};
use crate::settings::FilePath;
use crate::source::{cuda, gpu, jetson, jobs, perf};
use crate::{lock, privacy, report, text};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub perf: perf::Settings,
    pub gpu: gpu::Settings,
    pub jetson: jetson::Settings,
    pub jobs: jobs::Settings,
    pub cuda: cuda::Settings,
    pub lock: lock::Settings,
    pub privacy: privacy::Settings,
    pub report: report::Settings,
    pub pmlogger: pmlogger::Settings,
    pub perfevent: Option<perf::PerfeventSettings>,
}

impl Config {
    pub fn lock_policy(&self) -> lock::LockPolicy {
        self.lock.policy(self.perfevent.as_ref().map(|_| "perfevent"))
    }

    /// Every lockfile to honour, the main one first.
    pub fn lockfiles(&self) -> Vec<PathBuf> {
        self.lock_policy().paths
    }

    /// The other files that are read with this one, and whose edits call for a reload.
    pub fn companions(&self) -> Vec<PathBuf> {
        let perfevent = self.perfevent.iter().map(|perfevent| perfevent.path());
        perfevent.chain(self.gpu.fields_csv.iter().map(|path| path.0.clone())).collect()
    }

    /// The error is one line: `FILE:LINE: cause`.
    pub fn parse(text: &str, file: &Path) -> Result<Self, String> {
        toml::from_str(text).map_err(|cause| error::describe(&cause, text, file))
    }
}

/// Where the config is. Only the default file may be missing, which counts as empty.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    pub path: PathBuf,
    required: bool,
}

impl ConfigFile {
    pub fn new(given: Option<PathBuf>) -> Self {
        let required = given.is_some();
        let path = given.unwrap_or_else(|| pcp_env::sysconf_dir().join("hwperf/hwperf.toml"));
        Self { path, required }
    }

    pub fn load(&self) -> Result<Config, String> {
        match text::read_file(&self.path) {
            Ok(text) => Config::parse(&text, &self.path),
            Err(error) if error.kind() == io::ErrorKind::NotFound && !self.required => {
                Ok(Config::default())
            }
            Err(error) => Err(self.describe(&error)),
        }
    }

    /// Reads no more than it must, so that an admin's slip elsewhere in the file fails no job.
    pub fn main_lockfile(&self) -> Result<PathBuf, String> {
        let path = match text::read_file(&self.path) {
            Ok(text) => {
                let (table, errors) = toml::de::DeTable::parse_recoverable(&text);
                let path = table.get_ref().get("lock").and_then(|lock| lock.get_ref().get("path"));
                match (path.and_then(|path| path.get_ref().as_str()), errors.first()) {
                    (None, Some(cause)) if self.required => {
                        return Err(error::describe(cause, &text, &self.path));
                    }
                    (path, _) => path.and_then(|path| FilePath::try_from(PathBuf::from(path)).ok()),
                }
            }
            Err(error) if self.required => return Err(self.describe(&error)),
            Err(_) => None,
        };
        Ok(lock::Settings::main_lockfile(path))
    }

    /// `jobs.gpu_mapping_dir` or its default. A slip elsewhere in the file does not hide it.
    pub fn mapping_directory(&self) -> Result<PathBuf, String> {
        let text = match crate::os::trust::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !self.required => {
                String::new()
            }
            read => read.map_err(|error| self.describe(&error))?,
        };
        let (table, _) = toml::de::DeTable::parse_recoverable(&text);
        let jobs = table.get_ref().get("jobs");
        let named = jobs.and_then(|jobs| jobs.get_ref().get("gpu_mapping_dir")?.get_ref().as_str());
        let gpu_mapping_dir = named.map(|path| path.to_owned().try_into()).transpose()?;
        Ok(jobs::Settings { gpu_mapping_dir, ..Default::default() }.mapping_path().into())
    }

    /// As [`Self::load`], for the agent: whoever can write the config commands its privilege.
    pub fn load_trusted(&self) -> Result<Config, String> {
        match crate::os::trust::check(&self.path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(self.describe(&error)),
            _ => self.load(),
        }
    }

    /// From now on, a file that goes missing is an error and not an empty config.
    pub fn require_if_present(&mut self) {
        self.required |= self.path.exists();
    }

    fn describe(&self, error: &io::Error) -> String {
        text::printable(&fs::about(&self.path)(error)).into_owned()
    }
}

#[cfg(fuzzing)]
pub fn fuzz(data: &[u8]) {
    if let Err(message) = Config::parse(&text::decode(data), Path::new("f")) {
        assert!(message.starts_with("f:") && !message.contains(char::is_control), "{message}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse(text, "a.toml".as_ref())
    }

    #[test]
    fn a_value_as_people_type_it_is_the_clean_one() {
        for (key, typed, clean) in [
            ("perf.presets", "['IPC']", "['ipc']"),
            ("perf.presets", "'ipc, Flops'", "['ipc', 'flops']"),
            ("perf.cpus", "'Housekeeping'", "'housekeeping'"),
            ("gpu.engine", "'NVML'", "'nvml'"),
            ("gpu.search", "'unix:/a,b'", "['unix:/a,b']"),
            ("gpu.fields", "'ALL'", "['all']"),
            ("gpu.fields", "155", "[155]"),
            ("gpu.fields", "'default,155'", "['default', 155]"),
            ("jetson.total_rails", "'VDD_IN'", "['VDD_IN']"),
            ("jobs.cgroups", "'/sys/fs/cgroup/job_*'", "['/sys/fs/cgroup/job_*']"),
            ("lock.also", "'/run/a'", "['/run/a']"),
            ("lock.group", "100", "'100'"),
            ("lock.max_hold", "'1-00:00:00'", "'24h'"),
            ("report.archives", "'/a'", "['/a']"),
        ] {
            let [typed, clean] =
                [typed, clean].map(|value| parse(&format!("{key} = {value}")).unwrap());
            assert_eq!(typed, clean, "{key}");
            assert_ne!(typed, Config::default(), "{key}");
        }
    }

    #[test]
    fn a_bad_item_of_a_list_is_named_with_its_line() {
        for (text, cause) in [
            (
                "[perf]\npresets = [\n'ipc',\n'Flop']",
                "a.toml:4: unknown value `flop`; did you mean `flops`?",
            ),
            (
                "[perf]\npresets = true",
                "a.toml:2: invalid type: boolean `true`, expected a value in quotes",
            ),
            ("[jobs]\ncgroups = 'job_*'", "a.toml:2: \"job_*\" is not the absolute path"),
            ("[jobs]\nkeep_ended = '5M'", "a.toml:2: \"5M\" could be minutes or months"),
            ("[lock]\ngroup = -1", "a.toml:2: expected a group's name in quotes, or its gid"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.starts_with(cause), "{error}");
        }
    }
}
