//! `hwperf prometheus`: the files that Prometheus needs, dcgm-exporter's series included.

mod names;
mod rules;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde_json::json;

use super::options::ConfigOption;
use super::output::file::OutputKind;
use super::output::{CommandResult, print_error, print_lines};
use crate::os::fs::about;
use crate::settings::parse_duration_or_seconds;
use crate::slurm::hostlist;
use crate::source::gpu::exporter::ExporterFields;
use crate::text;

const SCRAPE: &str = include_str!("scrape.yml");
const ALERTS: &str = include_str!("../../../config/prometheus/hwperf-alerts.yml");
const GENERATED: OutputKind = OutputKind {
    name: "an earlier output of `hwperf prometheus`",
    beginning: "# Written by `hwperf prometheus`",
};
const PMPROXY_PORT: u16 = 44322;

/// Write a Prometheus scrape config, alerts, and rules that give dcgm-exporter's series
///
/// hwperf.yml scrapes the nodes through pmproxy. hwperf-dcgm.yml records the DCGM_FI series, with
/// the exporter's names, units and labels, for the GPU fields of the config or of a counter CSV.
/// Both replace an earlier output. hwperf-alerts.yml is yours to edit, and is written only if it is
/// missing.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    config: ConfigOption,

    /// Take the fields from this counter list of dcgm-exporter, and not from the config
    #[arg(long, value_name = "FILE", conflicts_with = "config")]
    csv: Option<PathBuf>,

    /// The directory to write to
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,

    /// One pmproxy that asks every node's pmcd [default: a pmproxy on each node]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = address)]
    proxy: Option<String>,

    /// How often to scrape and to record
    #[arg(short = 't', long, default_value = "30s", value_parser = whole_seconds)]
    interval: Duration,

    /// Put this before each recorded name, such as "hwperf:" while the exporter still runs
    #[arg(long, value_parser = name_prefix)]
    prefix: Option<String>,

    /// Also scrape these metrics or subtrees, such as hwperf.event,kernel.all.load
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = metric_name)]
    names: Vec<String>,

    /// The nodes, each as HOST or HOST:PORT, or lists of them such as n1,n2 or 'node[01-04]'
    #[arg(value_name = "NODE", default_value = "localhost", value_parser = addresses)]
    nodes: Vec<Addresses>,
}

#[derive(Clone)]
struct Addresses(Vec<String>);

impl Options {
    /// Each node once, in the order given.
    fn nodes(&self) -> Vec<&String> {
        let mut seen = BTreeSet::new();
        self.nodes.iter().flat_map(|list| &list.0).filter(|node| seen.insert(*node)).collect()
    }
}

pub fn run(options: Options) -> CommandResult {
    let fields = chosen_fields(&options)?;
    let prefix = options.prefix.as_deref().unwrap_or_default();
    let names = names::list(&fields, &options.names);
    let [scrape, rules, alerts] = ["hwperf.yml", "hwperf-dcgm.yml", "hwperf-alerts.yml"]
        .map(|name| options.output.join(name));
    let mut files = vec![
        (&scrape, scrape_config(&options, &names)),
        (&rules, rules::file(&fields, prefix, options.interval)),
    ];
    files.extend((!alerts.exists()).then(|| (&alerts, ALERTS.to_owned())));
    files.iter().try_for_each(|(path, _)| GENERATED.check(path))?;
    let earlier = text::read_file(&scrape).unwrap_or_default();
    fs::create_dir_all(&options.output).map_err(about(&options.output))?;
    files.iter().try_for_each(|(path, text)| GENERATED.write(path, text))?;
    if let dropped @ [_, ..] = &names::dropped(&earlier, &names)[..] {
        let advice = format!("to keep them, add --names {}", dropped.join(","));
        print_error(format!("warning: {} had more names before; {advice}", scrape.display()));
    }
    print_lines(&Vec::from_iter(files.iter().map(|(path, _)| path.display().to_string())))?;
    Ok(ExitCode::SUCCESS)
}

fn chosen_fields(options: &Options) -> Result<ExporterFields, String> {
    let (chosen, csv) = match &options.csv {
        Some(path) => (None, Some(path.clone())),
        None => {
            let gpu = options.config.file().load()?.gpu;
            (gpu.fields, gpu.fields_csv.map(|path| path.0))
        }
    };
    let Some(path) = csv else { return Ok(ExporterFields::new(chosen.as_deref(), None)) };
    let csv = text::read_file(&path).map_err(about(&path))?;
    let fields = ExporterFields::new(chosen.as_deref(), Some(&csv));
    for (line, cause) in &fields.skipped {
        print_error(format!("warning: {}:{line}: no rule: {cause}", path.display()));
    }
    match fields.series.is_empty() {
        true => Err(format!("{} selects no field that is a number", path.display())),
        false => Ok(fields),
    }
}

fn scrape_config(options: &Options, names: &str) -> String {
    let targets = match &options.proxy {
        None => {
            json!(Vec::from_iter(options.nodes().iter().map(|node| with_port(node)))).to_string()
        }
        Some(proxy) => format!(
            "{}\n    relabel_configs:\n      \
             - {{source_labels: [__address__], target_label: __param_hostspec}}\n      \
             - {{source_labels: [__address__], target_label: instance}}\n      \
             - {{target_label: __address__, replacement: {}}}",
            json!(options.nodes()),
            json!(with_port(proxy)),
        ),
    };
    SCRAPE
        .replace("$NAMES", names)
        .replace("$SECONDS", &options.interval.as_secs().to_string())
        .replace("$NODES", &targets)
}

fn with_port(address: &str) -> String {
    let has_port = address.contains(':') && !address.ends_with(']');
    if has_port { address.to_owned() } else { format!("{address}:{PMPROXY_PORT}") }
}

fn address(text: &str) -> Result<String, &'static str> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse::<u16>().ok()),
        None => (text, Some(PMPROXY_PORT)),
    };
    let is_host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(inner) => inner.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c)),
    };
    (is_host && !host.is_empty() && port.is_some())
        .then(|| text.to_owned())
        .ok_or("expected HOST or HOST:PORT")
}

fn addresses(text: &str) -> Result<Addresses, &'static str> {
    // Brackets at the start are those of an IPv6 address, and not of a range.
    let list = match text.starts_with('[') && text.contains(':') {
        true => Some(text.split(',').map(String::from).collect()),
        false => hostlist::expand(text).filter(|list| !list.is_empty()),
    };
    let list: Vec<String> = list.ok_or("expected hosts such as n1,n2 or node[01-04]")?;
    list.iter().map(|item| address(item.trim())).collect::<Result<_, _>>().map(Addresses)
}

fn metric_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().trim_end_matches(".*");
    let is_part = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    name.split('.')
        .all(is_part)
        .then(|| name.to_owned())
        .ok_or("expected a PCP name such as hwperf.event")
}

fn whole_seconds(text: &str) -> Result<Duration, String> {
    let interval = parse_duration_or_seconds(text)?;
    let is_whole = interval.subsec_nanos() == 0 && !interval.is_zero();
    is_whole.then_some(interval).ok_or_else(|| "expected whole seconds, from 1s".to_owned())
}

fn name_prefix(text: &str) -> Result<String, &'static str> {
    let is_name = text.chars().all(|c| c.is_ascii_alphanumeric() || "_:".contains(c))
        && !text.starts_with(|c: char| c.is_ascii_digit());
    is_name.then(|| text.to_owned()).ok_or("a name has letters, _ and :, and digits after them")
}
