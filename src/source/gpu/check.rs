//! The GPU part of `hwperf check`. It loads no library and starts no engine.

use serde_json::json;

use super::backend::connect;
use super::backend::dcgm::{peer, spawn};
use super::devices::driver::find_gpus;
use super::fields::{self, DcgmField};
use super::selection::Selection;
use super::settings::{EngineChoice, Settings};
use crate::os::fs::with_time_limit;
use crate::os::library;
use crate::os::sysroot::Sysroot;
use crate::os::trust;
use crate::settings::Companions;
use crate::source::CheckReport;

pub fn check(settings: &Settings, companions: &Companions, sysroot: &Sysroot) -> CheckReport {
    let mut report = CheckReport::default();
    if settings.engine == EngineChoice::Off {
        report.lines.push("gpu: off".into());
        return report;
    }
    let selection = Selection::new(settings, |path| {
        let text = companions.text(path)?;
        // The agent would refuse a file that others can write.
        with_time_limit(path, trust::check)
            .map_err(|cause| format!("{}: {cause}", path.display()))?;
        Ok(text)
    });
    let mut causes = Vec::new();
    let engine = if let (true, Err(cause)) = (settings.waits_for_driver(), find_gpus(sysroot)) {
        causes.push(cause.to_owned());
        None
    } else {
        connect::candidates(settings).into_iter().find(|engine| {
            let obstacle = obstacle(engine, settings, sysroot).err();
            let is_usable = obstacle.is_none();
            causes.extend(obstacle.filter(|cause| !causes.contains(cause)));
            is_usable
        })
    };
    let (count, interval) =
        (selection.fields.len(), humantime::format_duration(settings.interval.0));
    report.lines.push(match &engine {
        Some(engine) => format!("gpu: {count} fields every {interval} through {engine}"),
        None => format!("gpu: none of the {count} fields would be collected"),
    });
    report.lines.extend(causes.iter().map(|cause| format!("  {cause}")));
    report.lines.extend(selection.skipped.iter().map(|cause| format!("  skipped: {cause}")));

    let fields = selection.fields.values().map(|field| {
        let label = selection.labels.get(&field.id);
        json!({"id": field.id, "name": fields::names(field.id).next(), "metric": metric_name(field), "label": label})
    });
    report.skipped.clone_from(&selection.skipped);
    if engine.is_none() && find_gpus(sysroot).is_ok() && !selection.named.is_empty() {
        report.skipped.push(format!("the GPU fields: {}", causes.join("; ")));
    }
    let engine = engine.map(|engine| engine.to_string());
    let json = json!({"engine": engine, "reasons": causes, "fields": Vec::from_iter(fields), "skipped": selection.skipped});
    report.json.insert("gpu".into(), json);
    report.errors.extend(selection.error);
    report
}

pub(super) fn metric_name(field: &DcgmField) -> String {
    match field.kinds.first().filter(|_| field.is_in_table()) {
        Some(kind) => format!("{}.{}", kind.prefix(), field.metric),
        None => format!("hwperf.gpu.field.{}", field.id),
    }
}

fn obstacle(engine: &EngineChoice, settings: &Settings, sysroot: &Sysroot) -> Result<(), String> {
    let verified = |name: &str, found: Option<std::path::PathBuf>| {
        let path = found.ok_or(format!("{name} is not installed"))?;
        trust::check(&path).map_err(|cause| format!("{}: {cause}", path.display()))
    };
    let names = if *engine == EngineChoice::Nvml {
        vec![settings.nvml_library()]
    } else {
        settings.dcgm_libraries()
    };
    verified(&names.join(" or "), names.iter().flat_map(|name| library::find(name)).next())?;
    match engine {
        // The sockets of this machine say nothing about another's description.
        EngineChoice::Running(address) if sysroot.is_host() => {
            peer::verify_owner(address).map(drop).map_err(|cause| cause.to_string())
        }
        EngineChoice::Spawn => verified(settings.hostengine(), spawn::find(settings.hostengine())),
        _ => Ok(()),
    }
}
