//! The GPU part of `hwperf check`. It starts no engine, and opens NVML only to learn what `auto`
//! would take.

use std::cell::LazyCell;

use serde_json::json;

use super::backend::connect::{OwnCandidates, shared_candidates};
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
    let own = LazyCell::new(|| OwnCandidates::new(settings, &selection, sysroot));
    let engine = if let (true, Err(cause)) = (settings.waits_for_driver(), find_gpus(sysroot)) {
        causes.push(cause.to_owned());
        None
    } else {
        let own_engines = std::iter::once(&own).flat_map(|own| own.engines.clone());
        shared_candidates(settings).into_iter().chain(own_engines).find(|engine| {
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
    let why = engine.as_ref().map(|engine| explain(engine, settings, || own.purpose.clone()));
    report.lines.extend(why.iter().chain(&causes).map(|cause| format!("  {cause}")));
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
    let json = json!({"engine": engine, "why": why, "reasons": causes, "fields": Vec::from_iter(fields), "skipped": selection.skipped});
    report.json.insert("gpu".into(), json);
    report.errors.extend(selection.error);
    report
}

/// Why this engine is the one. `purpose` gives what `auto` needs DCGM for.
fn explain(
    engine: &EngineChoice,
    settings: &Settings,
    purpose: impl FnOnce() -> Option<String>,
) -> String {
    match engine {
        _ if settings.engine != EngineChoice::Auto => "the config names this engine".into(),
        EngineChoice::Running(_) => "an engine is running there, so it is joined".into(),
        _ => match (engine == &EngineChoice::Nvml, purpose()) {
            (true, None) => "NVML gives all that is selected, so no engine is started".into(),
            (true, Some(purpose)) => format!("DCGM is needed for {purpose}, but cannot be started"),
            (false, None) => "DCGM is started because NVML cannot be loaded".into(),
            (false, Some(purpose)) => format!("DCGM is started for {purpose}"),
        },
    }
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
        // The sockets of this machine say nothing about an engine that another's config names.
        EngineChoice::Running(_) if !sysroot.is_host() && settings.engine != EngineChoice::Auto => {
            Ok(())
        }
        EngineChoice::Running(address) => {
            peer::verify_owner(address).map(drop).map_err(|cause| cause.to_string())
        }
        EngineChoice::Spawn => verified(settings.hostengine(), spawn::find(settings.hostengine())),
        _ => Ok(()),
    }
}
