//! What dcgm-exporter would serve for a choice of fields, and which of our metrics has each value.

use std::collections::BTreeMap;

use super::check::metric_name;
use super::fields::choice::FieldChoice;
use super::fields::entity_kind::EntityKind;
use super::fields::id::DCGM_FI_DEV_XID_ERROR;
use super::fields::{self, DcgmField, FieldRow, SampleRate, counters_csv};
use super::selection::Selection;
use super::settings::Settings;
use crate::metric::Type;
use crate::text::{printable, shorten};

/// What the exporter works out itself, and DCGM has no field for.
const COMPUTED_PREFIX: &str = "DCGM_EXP_";

pub struct ExporterField {
    id: u16,
    /// Our metric, for each kind of entity that has one.
    pub metrics: Vec<(EntityKind, String)>,
    /// Those metrics, and the counters that a mean is made from.
    pub scraped: Vec<(EntityKind, String)>,
    /// For a profiling field, the counter that accumulates it, below each kind's prefix. The
    /// exporter's value is a mean over its interval, which only that counter gives.
    total: Option<&'static str>,
    /// The NVLink, if the field is one link's share of a metric.
    pub link: Option<u32>,
    /// Our value over the exporter's. For a mean, ours is the growth in a nanosecond.
    pub scale: f64,
}

impl ExporterField {
    /// The counter and the time whose growths give the mean, if the field is one.
    pub fn mean_of(&self, kind: EntityKind) -> Option<[String; 2]> {
        Some([self.total?, "prof.covered"].map(|leaf| format!("{}.{leaf}", kind.prefix())))
    }

    pub fn is_xid(&self) -> bool {
        self.id == DCGM_FI_DEV_XID_ERROR
    }
}

#[derive(Default)]
pub struct ExporterFields {
    /// By the exporter's name.
    pub series: BTreeMap<String, ExporterField>,
    /// Our label, by the exporter's name for it.
    pub labels: BTreeMap<String, String>,
    /// The line and cause of each row of the CSV that gives nothing.
    pub skipped: Vec<(usize, String)>,
}

impl ExporterFields {
    /// A CSV's row gives the name that it has. Any other choice gives all of a field's names.
    pub fn new(chosen: Option<&[FieldChoice]>, csv: Option<&str>) -> Self {
        let mut all = Self::default();
        let default: &[_] = if csv.is_some() { &[] } else { &[FieldChoice::Default] };
        chosen.unwrap_or(default).iter().for_each(|&choice| all.add_choice(choice));
        all.add_csv(csv.unwrap_or_default());
        all
    }

    fn add_choice(&mut self, choice: FieldChoice) {
        let ids = if let FieldChoice::One { id, .. } = choice {
            vec![id]
        } else {
            let mut settings = Settings::default();
            settings.fields = Some(vec![choice]);
            Selection::new(&settings, |_| Ok("")).fields.into_keys().collect()
        };
        for id in ids {
            for name in fields::names(id).filter(|name| name.starts_with("DCGM_FI_")) {
                self.series.extend(numeric_field(id).map(|field| (name, field)));
            }
        }
    }

    fn add_csv(&mut self, csv: &str) {
        let (rows, faults) = counters_csv::parse(csv);
        self.skipped = faults;
        for (line, text) in (1..).zip(csv.lines()) {
            if let Some(start) = text.split('#').next().and_then(|t| t.find(COMPUTED_PREFIX)) {
                let mut words = text[start..].split(|c: char| !c.is_alphanumeric() && c != '_');
                let name = shorten(words.next().unwrap_or_default(), 80);
                self.skipped.push((line, format!("{} is not a field of DCGM", printable(&name))));
            }
        }
        for row in rows.into_iter().filter(|row| !row.name.starts_with(COMPUTED_PREFIX)) {
            let is_exporters = row.name.to_ascii_lowercase().starts_with("dcgm_");
            let (FieldChoice::One { id, .. }, true) = (row.choice, is_exporters) else {
                self.add_choice(row.choice);
                continue;
            };
            let cause = match (row.label, numeric_field(id)) {
                (Some(_), _) if DcgmField::with_id(id).rate == SampleRate::Fast => {
                    "changes too often to be a label"
                }
                (Some(label), _) => {
                    self.labels.insert(row.name, label);
                    continue;
                }
                (None, Some(field)) => {
                    self.series.insert(row.name, field);
                    continue;
                }
                (None, None) => "is text, and can only be a label",
            };
            self.skipped.push((row.line, format!("{} {cause}", row.name)));
        }
        self.skipped.sort();
    }
}

fn numeric_field(id: u16) -> Option<ExporterField> {
    let (field, link) = match *fields::row(id)? {
        FieldRow::Served(field) => (field, None),
        FieldRow::OfLink { field, link } => (DcgmField::with_id(field), Some(link)),
        FieldRow::Blob => return None,
    };
    let metric = |&kind: &EntityKind| (kind, format!("{}.{}", kind.prefix(), field.metric));
    let metrics = Vec::from_iter(field.kinds.iter().map(metric));
    let total = field.total.filter(|_| fields::is_profiling(field.id));
    let scale = match total {
        Some(_) if field.unit.is_share() => 1.0,
        Some(_) => 1e-9,
        None => field.unit.scale,
    };
    let mut exported = ExporterField { id, scraped: metrics.clone(), metrics, total, link, scale };
    for &kind in field.kinds {
        let counters = exported.mean_of(kind).into_iter().flatten();
        exported.scraped.extend(counters.map(|name| (kind, name)));
    }
    (field.unit.ty != Type::String).then_some(exported)
}

/// The names of our metrics for the field that DCGM or the exporter has this name for.
pub fn metrics_of_field(name: &str) -> Vec<String> {
    let Some(FieldRow::Served(field)) = fields::find(name).and_then(fields::row) else {
        return Vec::new();
    };
    field.kinds.iter().map(|kind| format!("{}.{}", kind.prefix(), field.metric)).collect()
}

/// The metric reference's section that leads from the exporter's names to ours.
pub fn reference() -> String {
    let mut text = String::from(
        "\n## Names in DCGM and dcgm-exporter\n\n\
         The factor is hwperf's value over DCGM's. \
         See also [dcgm-exporter](clusters.md#replace-dcgm-exporter).\n\n\
         | Names | Metric | Factor |\n|---|---|---|\n",
    );
    for field in fields::served() {
        let names = Vec::from_iter(fields::names(field.id)).join(", ");
        text += &format!("| {names} | `{}` | {} |\n", metric_name(field), field.unit.scale);
    }
    text
}
