//! The `[gpu]` section of the config.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde::de::Deserializer;

use super::fields::SampleRate;
use super::fields::choice::FieldChoice;
use crate::settings::{AbsolutePath, duration_within};
use crate::source::nvml;

/// Where a packaged nv-hostengine listens with `-d`, and without.
const USUAL_ENGINES: [&str; 2] = ["unix:/tmp/nv-hostengine", "127.0.0.1:5555"];
const DCGM_LIBRARIES: [&str; 2] = ["libdcgm.so.4", "libdcgm.so.3"];
pub const GPM_LEAST_GAP: Duration = Duration::from_millis(120);
/// What fits in a `sockaddr_un`.
const LONGEST_SOCKET_PATH: usize = 107;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub engine: EngineChoice,
    /// Where `auto` looks for a running engine.
    #[serde(deserialize_with = "crate::settings::list")]
    pub search: Vec<EngineAddress>,
    library: Option<Program>,
    nvml_library: Option<Program>,
    hostengine: Option<Program>,
    pub interval: Interval,
    #[serde(deserialize_with = "fields")]
    pub fields: Option<Vec<FieldChoice>>,
    pub fields_csv: Option<AbsolutePath>,
    /// Unless it is written, health is checked as far as the engine in use can.
    pub health: Option<bool>,
    pub processes: bool,
    pub policy: PolicyLimits,
}

fn fields<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<FieldChoice>>, D::Error> {
    crate::settings::names(input).map(Some)
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            engine: EngineChoice::Auto,
            search: USUAL_ENGINES.iter().flat_map(|text| text.to_string().try_into()).collect(),
            library: None,
            nvml_library: None,
            hostengine: None,
            interval: Interval(Duration::from_secs(1)),
            fields: None,
            fields_csv: None,
            health: None,
            processes: true,
            policy: PolicyLimits::default(),
        }
    }
}

impl Settings {
    pub fn dcgm_libraries(&self) -> Vec<&str> {
        self.library.as_ref().map_or(DCGM_LIBRARIES.to_vec(), |library| vec![&library.0])
    }

    pub fn nvml_library(&self) -> &str {
        self.nvml_library.as_ref().map_or(nvml::DEFAULT_LIBRARY, |library| &library.0)
    }

    pub fn hostengine(&self) -> &str {
        self.hostengine.as_ref().map_or("nv-hostengine", |program| &program.0)
    }

    pub fn checks_health(&self) -> bool {
        self.health != Some(false)
    }

    /// Whether there is nothing to try until this node has NVIDIA's driver. A config that points
    /// at an engine or at a library's file is taken at its word.
    pub fn waits_for_driver(&self) -> bool {
        let is_path = |library: &Option<Program>| library.as_ref().is_some_and(Program::is_path);
        !matches!(self.engine, EngineChoice::Running(_))
            && !is_path(&self.library)
            && !is_path(&self.nvml_library)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum EngineChoice {
    Auto,
    Embedded,
    Spawn,
    Running(EngineAddress),
    Nvml,
    Off,
}

impl TryFrom<String> for EngineChoice {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(match text.to_lowercase().as_str() {
            "auto" => Self::Auto,
            "embedded" => Self::Embedded,
            "spawn" => Self::Spawn,
            "nvml" => Self::Nvml,
            "off" => Self::Off,
            _ if text.contains(':') => Self::Running(text.try_into()?),
            _ => {
                let known = "auto, embedded, spawn, nvml, off, unix:/PATH or HOST:PORT";
                return Err(format!("{text:?} is not an engine; expected {known}"));
            }
        })
    }
}

impl fmt::Display for EngineChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Embedded => "embedded",
            Self::Spawn => "spawn",
            Self::Nvml => "nvml",
            Self::Off => "off",
            Self::Running(address) => return address.fmt(f),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum EngineAddress {
    Unix(PathBuf),
    /// An IPv6 host keeps its brackets.
    Tcp {
        host: String,
        port: u16,
    },
}

impl TryFrom<String> for EngineAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let address = match text.strip_prefix("unix:") {
            Some(path) => {
                // dcgmi writes unix:///path.
                let path = path.strip_prefix("//").filter(|p| p.starts_with('/')).unwrap_or(path);
                (path.starts_with('/') && path.len() <= LONGEST_SOCKET_PATH && !path.contains('\0'))
                    .then(|| Self::Unix(path.into()))
            }
            None => text.rsplit_once(':').and_then(|(host, port)| {
                let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_:[]".contains(c);
                let port = port.parse().ok().filter(|&port| port != 0)?;
                (!host.is_empty() && host.chars().all(is_plain))
                    .then(|| Self::Tcp { host: host.into(), port })
            }),
        };
        address.ok_or(format!("{text:?} is neither unix:/PATH, of up to 107 bytes, nor HOST:PORT"))
    }
}

impl fmt::Display for EngineAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
        }
    }
}

/// A library or program: a name to search for, or an absolute path.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct Program(String);

impl Program {
    fn is_path(&self) -> bool {
        self.0.starts_with('/')
    }
}

impl TryFrom<String> for Program {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.is_empty() || text.contains('/') && !text.starts_with('/') {
            return Err(format!("expected a file name or an absolute path, not {text:?}"));
        }
        Ok(Self(text))
    }
}

/// The time between samples, from which every other period follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval(pub Duration);

impl Interval {
    /// The period of the fields that seldom change, and of health checks.
    pub fn slow(self) -> Duration {
        self.times(30)
    }

    /// The period of the search for lost GPUs, new MIG instances and changed links.
    pub fn discovery(self) -> Duration {
        self.times(10)
    }

    /// For how long `auto` waits for a shared engine that has stopped, and leaves the GPUs free.
    pub fn engine_wait(self) -> Duration {
        self.times(600)
    }

    /// The longest time between rounds of loads. The driver's ring holds 14 s, and 12.3 s makes
    /// five rounds in a logger's minute.
    pub fn loads(self) -> Duration {
        self.0.min(Duration::from_secs(1)).mul_f64(12.3)
    }

    /// The time after which everything is read although no client has asked. It is a little over a
    /// minute, so that it adds no round to those of a logger.
    pub fn unattended(self) -> Duration {
        self.times(65)
    }

    /// How long before a client's next fetch its round begins.
    pub fn read_ahead(self) -> Duration {
        self.0.min(Duration::from_secs(1)) / 2
    }

    /// The least time between two rounds that clients ask for. It is a little under the interval,
    /// so that rounds keep step with a client that fetches once in every interval.
    pub fn nearly(self) -> Duration {
        self.0 - self.read_ahead() / 5
    }

    /// The period of the profiling fields. GPM gives zeros, and no error, for samples that are not
    /// more than 100 ms apart.
    pub fn profiling(self) -> Duration {
        self.0.max(GPM_LEAST_GAP)
    }

    /// For how long a reading that is taken on demand is good, as long as the worker goes on.
    pub fn on_demand_lifetime(self) -> Duration {
        self.unattended() + self.loads() + self.lifetime(SampleRate::Slow)
    }

    /// `count` intervals, capped at `count` seconds, and never less than one interval.
    pub fn times(self, count: u32) -> Duration {
        (self.0 * count).min(Duration::from_secs(count.into())).max(self.0)
    }

    pub fn period(self, rate: SampleRate) -> Duration {
        match rate {
            SampleRate::Fast => self.0,
            SampleRate::Slow | SampleRate::Fixed | SampleRate::Event => self.slow(),
            SampleRate::Rare => self.slow().max(Duration::from_secs(30)),
        }
    }

    /// For how long a reading is good. That is over two periods, because the engine may sample just
    /// after the agent has read its cache.
    pub fn lifetime(self, rate: SampleRate) -> Duration {
        2 * self.period(rate) + self.0 + Duration::from_secs(2)
    }
}

impl<'de> Deserialize<'de> for Interval {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        duration_within(deserializer, Duration::from_millis(1)..=Duration::from_secs(3600))
            .map(Self)
    }
}

/// What counts as a violation. Without a limit, the GPU's own is used.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyLimits {
    pub max_celsius: Option<u16>,
    pub max_watts: Option<u16>,
    pub max_retired_pages: u16,
}

impl Default for PolicyLimits {
    fn default() -> Self {
        // The driver can retire no more than 64.
        Self { max_celsius: None, max_watts: None, max_retired_pages: 60 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Settings, String> {
        toml::from_str(text).map_err(|error| error.message().to_owned())
    }

    #[test]
    fn reads_every_form_of_engine() {
        for engine in ["auto", "embedded", "spawn", "nvml", "off", "unix:/a", "h:1", "[::1]:5555"] {
            assert_eq!(parse(&format!("engine = '{engine}'")).unwrap().engine.to_string(), engine);
        }
        assert_eq!(parse("engine = 'unix:///a'").unwrap().engine.to_string(), "unix:/a");
        assert_eq!(Settings::default().search.len(), USUAL_ENGINES.len());
    }

    #[test]
    fn names_the_cause_of_a_bad_value() {
        for (text, cause) in [
            ("engine = 'embeded'", "is not an engine"),
            ("engine = 'unix:here'", "neither unix:/PATH"),
            ("engine = 'host:99999'", "nor HOST:PORT"),
            ("interval = '0s'", "from 1ms to 1h"),
            ("library = 'lib/libdcgm.so'", "absolute path"),
            ("fields_csv = 'a.csv'", "absolute path"),
            ("fields = ['DCGM_FI_DEV_GPU_TMEP']", "did you mean DCGM_FI_DEV_GPU_TEMP?"),
            ("fields = [-3]", "from 1 to 8191"),
            ("fields = [70000]", "from 1 to 8191"),
            ("fields = [130]", "neither a number nor text"),
            ("fields = [1.5]", "name or id"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
