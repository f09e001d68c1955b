//! The Jetson part of `hwperf check`. It lists what is there, and takes no reading.

use serde_json::{Map, Value, json};

use super::board::{self, Board, NOT_A_JETSON};
use super::metrics::{ALARMS, DLAS, ENGINES, FANS, GPUS, RAILS, THROTTLES, ZONES};
use super::read::{self, DriverFiles, DriverReader};
use super::settings::{SWITCHED_OFF, Settings};
use crate::metric::Indom;
use crate::os::sysroot::Sysroot;
use crate::source::CheckReport;

const DOMAINS: [(Indom, &str); 8] = [
    (GPUS, "gpus"),
    (DLAS, "dlas"),
    (ENGINES, "engines"),
    (RAILS, "rails"),
    (ALARMS, "alarms"),
    (ZONES, "zones"),
    (THROTTLES, "throttles"),
    (FANS, "fans"),
];

pub fn check(settings: &Settings, sysroot: &Sysroot) -> CheckReport {
    let mut lines = Vec::new();
    let mut json = Map::new();
    let is_jetson = board::is_jetson(sysroot);
    let missing = match (is_jetson, settings.enabled) {
        (false, _) => vec![NOT_A_JETSON.to_owned()],
        (true, false) => vec![SWITCHED_OFF.to_owned()],
        (true, true) => describe(settings, sysroot, &mut lines, &mut json),
    };
    let (heading, skipped) = if is_jetson && settings.enabled {
        ("found", &missing[..])
    } else {
        (&*missing[0], &[][..])
    };
    lines.extend(skipped.iter().map(|clause| format!("skipped: {clause}")));
    let details = lines.iter().map(|line| format!("  {line}"));
    let lines = [format!("jetson: {heading}")].into_iter().chain(details).collect();
    json.extend([("present".into(), json!(is_jetson)), ("missing".into(), json!(missing))]);
    CheckReport {
        lines,
        json: Map::from_iter([("jetson".into(), json.into())]),
        ..CheckReport::default()
    }
}

/// Describes the board, and returns what is missing from it.
fn describe(
    settings: &Settings,
    sysroot: &Sysroot,
    lines: &mut Vec<String>,
    json: &mut Map<String, Value>,
) -> Vec<String> {
    let mut reader = DriverReader::default();
    let board = Board::find(sysroot, &DriverFiles::default(), &mut reader, settings);
    for (label, fact) in board.identity.labels() {
        lines.push(format!("{label}: {}", fact.as_str().unwrap_or_default()));
        json.insert(label.into(), fact);
    }
    for (indom, title) in DOMAINS {
        let members =
            board.instances.iter().filter(|(of, _)| *of == indom).flat_map(|(_, all)| all);
        let names: Vec<&str> = members.map(|instance| &*instance.name).collect();
        lines.extend((!names.is_empty()).then(|| format!("{title}: {}", names.join(", "))));
        json.insert(title.into(), json!(names));
    }
    let total = board.total_rails();
    lines.extend(total.map(|rails| format!("total power: {rails}")));
    json.insert("total_rails".into(), json!(total));
    json.insert("files".into(), board.files.iter().map(|f| f.path().to_string_lossy()).collect());

    for file in &board.files {
        if let Err(errno) = nix::unistd::eaccess(file.path(), nix::unistd::AccessFlags::R_OK) {
            reader.note(file.purpose(), file.path(), &errno.into());
        }
    }
    reader.faults.extend(board.faults);
    read::describe(&mut reader.faults)
}
