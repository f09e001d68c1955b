//! The table of DCGM's fields, read from `fields.tsv`.

pub mod choice;
pub mod counters_csv;
pub mod entity_kind;
pub mod id;
pub mod round;
mod units;

use std::sync::LazyLock;

use entity_kind::EntityKind;
use id::*;
use units::FieldUnit;

const NAME_PREFIX: &str = "DCGM_FI_";
/// DCGM numbers its profiling fields from 1001. This leaves room for those newer than the table.
const LAST_PROFILING_ID: u16 = 1099;

/// A value for each of a GPU's loads: kernels, memory, the encoder and the decoder.
pub type ByLoad<T> = [T; 4];

/// The fields that give the loads, in percent of the time.
pub const LOAD_FIELDS: ByLoad<u16> = [
    DCGM_FI_DEV_GPU_UTIL_RATIO,
    DCGM_FI_DEV_MEM_COPY_UTIL,
    DCGM_FI_DEV_ENC_UTIL,
    DCGM_FI_DEV_DEC_UTIL,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleRate {
    /// At every interval.
    Fast,
    /// At the slow interval: it seldom changes, or is expensive to read.
    Slow,
    /// At the slow interval, but DCGM never reads the field more often than every 30 seconds.
    Rare,
    /// At the slow interval, for a field that is not expected to change at all.
    Fixed,
    /// The field holds the latest event of some kind, such as an XID, and so does not go stale.
    Event,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DcgmField {
    pub id: u16,
    pub kinds: &'static [EntityKind],
    pub metric: &'static str,
    pub unit: &'static FieldUnit,
    pub rate: SampleRate,
    /// The name of the counter that accumulates this gauge, if it has one.
    pub total: Option<&'static str>,
    /// How NVML gives the field, in the notation of `NvmlRoute`.
    pub nvml: &'static str,
    pub help: &'static str,
}

/// What a field id stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldRow {
    Served(DcgmField),
    /// One link's value of `field`. Older DCGM has an id for each link, which is asked of the GPU.
    OfLink {
        field: u16,
        link: u32,
    },
    Blob,
}

struct TableLine {
    id: u16,
    row: FieldRow,
    names: &'static str,
}

static TABLE: LazyLock<Vec<TableLine>> = LazyLock::new(|| lines().filter_map(parse).collect());

fn lines() -> impl Iterator<Item = &'static str> {
    include_str!("fields.tsv").lines().filter(|line| !line.starts_with('#'))
}

fn parse(line: &'static str) -> Option<TableLine> {
    let columns: [&str; 9] = line.split('\t').collect::<Vec<_>>().try_into().ok()?;
    let [id, entity, metric, unit, rate, total, nvml, help, names] = columns;
    let id = id.parse().ok()?;
    let row = if let Some(kinds) = EntityKind::served_for(entity) {
        let rate = match rate {
            "fast" => SampleRate::Fast,
            "slow" => SampleRate::Slow,
            "rare" => SampleRate::Rare,
            "fixed" => SampleRate::Fixed,
            "event" => SampleRate::Event,
            _ => return None,
        };
        let (unit, total) = (FieldUnit::named(unit)?, Some(total).filter(|name| !name.is_empty()));
        FieldRow::Served(DcgmField { id, kinds, metric, unit, rate, total, nvml, help })
    } else if entity == "blob" {
        FieldRow::Blob
    } else {
        FieldRow::OfLink {
            field: metric.parse().ok()?,
            link: entity.strip_prefix("link")?.parse().ok()?,
        }
    };
    Some(TableLine { id, row, names })
}

fn entry(id: u16) -> Option<&'static TableLine> {
    TABLE.binary_search_by_key(&id, |entry| entry.id).ok().map(|index| &TABLE[index])
}

pub fn row(id: u16) -> Option<&'static FieldRow> {
    entry(id).map(|entry| &entry.row)
}

pub fn served() -> impl Iterator<Item = &'static DcgmField> {
    TABLE.iter().filter_map(|entry| match &entry.row {
        FieldRow::Served(field) => Some(field),
        _ => None,
    })
}

/// The GPU field that gives one link's value of a link field in every version of DCGM.
pub fn link_alias(field: u16, link: u32) -> Option<u16> {
    TABLE.iter().find(|entry| entry.row == FieldRow::OfLink { field, link }).map(|entry| entry.id)
}

/// A field's names in DCGM and dcgm-exporter, the current one first.
pub fn names(id: u16) -> impl Iterator<Item = String> {
    entry(id).into_iter().flat_map(|entry| entry.names.split(' ')).map(|name| {
        let is_whole = name.starts_with("dcgm_") || name.starts_with("DCGM_");
        if is_whole { name.to_owned() } else { format!("{NAME_PREFIX}{name}") }
    })
}

pub fn all_names() -> Vec<String> {
    TABLE.iter().flat_map(|entry| names(entry.id)).collect()
}

/// The field with this DCGM name, in either case, or with this metric of ours.
pub fn find(name: &str) -> Option<u16> {
    let upper = name.to_ascii_uppercase();
    let short = upper.strip_prefix(NAME_PREFIX).unwrap_or(&upper);
    let is_named =
        |entry: &&TableLine| entry.names.split(' ').any(|n| n.eq_ignore_ascii_case(short));
    let is_served = |field: &&DcgmField| {
        field.kinds.iter().any(|kind| {
            let leaf = name.strip_prefix(kind.prefix()).and_then(|n| n.strip_prefix('.'));
            leaf.is_some() && (leaf == Some(field.metric) || leaf == field.total)
        })
    };
    TABLE.iter().find(is_named).map(|entry| entry.id).or_else(|| Some(served().find(is_served)?.id))
}

/// How messages refer to a field.
pub fn describe(id: u16) -> String {
    names(id).next().unwrap_or_else(|| format!("field {id}"))
}

/// Whether reading a field takes the hardware that profilers need.
pub fn is_profiling(id: u16) -> bool {
    matches!(
        id,
        DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO
            ..=LAST_PROFILING_ID
                | DCGM_FI_PROF_NVLINK_TX_BYTES_PER_LINK
                | DCGM_FI_PROF_NVLINK_RX_BYTES_PER_LINK
    )
}

impl DcgmField {
    /// The table's field, or a stand-in for one that is newer than the table.
    pub fn with_id(id: u16) -> Self {
        match row(id) {
            Some(FieldRow::Served(field)) => *field,
            _ => Self {
                id,
                kinds: &[EntityKind::Gpu],
                metric: "",
                unit: &units::RAW,
                rate: SampleRate::Fast,
                total: None,
                nvml: "",
                help: "",
            },
        }
    }

    pub fn is_in_table(&self) -> bool {
        !self.metric.is_empty()
    }

    /// Whether the field is read from entities of this kind. Node-wide fields are read from GPUs.
    pub fn is_read_from(&self, kind: EntityKind) -> bool {
        self.kinds.contains(&kind) || kind == EntityKind::Gpu && self.kinds == [EntityKind::System]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_line_parses_and_is_in_order() {
        for line in lines() {
            assert!(parse(line).is_some(), "{line}");
        }
        assert_eq!(TABLE.len(), 643);
        assert!(TABLE.is_sorted_by(|a, b| a.id < b.id));
    }

    #[test]
    fn each_id_constant_has_the_tables_value() {
        let constants = Vec::from_iter(include_str!("id.rs").lines().filter_map(|line| {
            line.strip_prefix("pub const ")?.strip_suffix(';')?.split_once(": u16 = ")
        }));
        assert!(constants.len() > 100);
        for (name, id) in constants {
            assert_eq!(find(name), Some(id.parse().unwrap()), "{name}");
        }
    }

    #[test]
    fn no_name_is_ambiguous() {
        let mut seen = HashSet::new();
        for name in all_names() {
            assert!(seen.insert(name.to_uppercase()), "{name}");
        }
    }

    #[test]
    fn finds_a_field_by_any_of_its_names() {
        let names = ["DCGM_FI_DEV_GPU_TEMP_CELSIUS", "DCGM_FI_DEV_GPU_TEMP", "dcgm_gpu_temp"];
        for name in names.into_iter().chain(["hwperf.gpu.temperature"]) {
            assert_eq!(find(name), Some(150), "{name}");
        }
        assert_eq!(find("dcgm_fi_prof_sm_active"), Some(1002));
        assert_eq!(find("hwperf.mig.prof.time.sm_active"), Some(1002));
        assert_eq!(find("hwperf.mig.temperature"), None);
        assert_eq!(find(""), None);
    }

    #[test]
    fn each_link_field_with_aliases_has_all_eighteen() {
        for field in 1525..=1533 {
            assert!((0..18).all(|link| link_alias(field, link).is_some()), "{field}");
        }
        assert_eq!(link_alias(1529, 12), Some(446));
    }

    #[test]
    #[ignore = "needs a dump of DCGM's field metadata, under HWPERF_TEST_DATA"]
    fn agrees_with_the_metadata_of_the_real_library() {
        let data = std::env::var_os("HWPERF_TEST_DATA").expect("HWPERF_TEST_DATA is not set");
        let text =
            std::fs::read_to_string(std::path::Path::new(&data).join("dcgm/fields.tsv")).unwrap();
        assert!(text.lines().count() > 600);
        for line in text.lines().skip(1) {
            let columns: Vec<&str> = line.split('\t').collect();
            let id = columns[0].parse().unwrap();
            for name in columns[1..3].iter().flat_map(|names| names.split(',')) {
                let is_bound = ["FI_MAX_", "FIRST", "LAST"].iter().any(|word| name.contains(word));
                if name.starts_with(NAME_PREFIX) && !is_bound {
                    assert_eq!(find(name), Some(id), "{name}");
                }
            }
            let is_text =
                matches!(row(id), Some(FieldRow::Served(field)) if field.unit.name == "text");
            assert_eq!(is_text, columns[3] == "s", "{line}");
            assert_eq!(row(id) == Some(&FieldRow::Blob), columns[3] == "b", "{line}");
        }
    }
}
