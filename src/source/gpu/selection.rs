//! Which fields to collect: from the config's list, a counter CSV, or the default set.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::fields::choice::FieldChoice;
use super::fields::counters_csv;
use super::fields::entity_kind::EntityKind;
use super::fields::id::*;
use super::fields::{self, DcgmField, FieldRow, SampleRate};
use super::settings::Settings;
use crate::settings::Companions;

/// dcgm-exporter's defaults, and what it takes to explain a slow or faulty GPU.
const DEFAULT_FIELDS: &[u16] = &[
    DCGM_FI_SYSTEM_DRIVER_VERSION,
    // Clocks and throttling
    DCGM_FI_DEV_SM_CLOCK,
    DCGM_FI_DEV_MEM_CLOCK,
    DCGM_FI_DEV_CLOCKS_EVENT_REASONS,
    DCGM_FI_DEV_MAX_SM_CLOCK,
    DCGM_FI_DEV_GPU_PSTATE,
    DCGM_FI_DEV_POWER_VIOLATION,
    DCGM_FI_DEV_THERMAL_VIOLATION,
    DCGM_FI_DEV_SYNC_BOOST_VIOLATION,
    DCGM_FI_DEV_BOARD_LIMIT_VIOLATION,
    DCGM_FI_DEV_LOW_UTIL_VIOLATION,
    DCGM_FI_DEV_RELIABILITY_VIOLATION,
    DCGM_FI_DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP_NS,
    DCGM_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN_NS,
    DCGM_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN_NS,
    DCGM_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN_NS,
    // Temperature and power
    DCGM_FI_DEV_MEMORY_TEMP_CELSIUS,
    DCGM_FI_DEV_GPU_TEMP_CELSIUS,
    DCGM_FI_DEV_BOARD_POWER_WATTS,
    DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION,
    DCGM_FI_DEV_GPU_TEMP_SLOWDOWN_CELSIUS,
    DCGM_FI_DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS,
    DCGM_FI_DEV_FAN_SPEED,
    // Load and memory
    DCGM_FI_DEV_GPU_UTIL_RATIO,
    DCGM_FI_DEV_MEM_COPY_UTIL,
    DCGM_FI_DEV_ENC_UTIL,
    DCGM_FI_DEV_DEC_UTIL,
    DCGM_FI_DEV_FB_TOTAL,
    DCGM_FI_DEV_FB_FREE,
    DCGM_FI_DEV_FB_USED,
    DCGM_FI_DEV_FB_RESERVED,
    // Errors
    DCGM_FI_DEV_XID_ERROR,
    DCGM_FI_DEV_ECC_SBE_VOL_TOTAL,
    DCGM_FI_DEV_ECC_DBE_VOL_TOTAL,
    DCGM_FI_DEV_ECC_SBE_AGG_TOTAL,
    DCGM_FI_DEV_ECC_DBE_AGG_TOTAL,
    DCGM_FI_DEV_PAGE_RETIRED_SBE_TOTAL,
    DCGM_FI_DEV_PAGE_RETIRED_DBE_TOTAL,
    DCGM_FI_DEV_PAGE_RETIRED_PENDING,
    DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL,
    DCGM_FI_DEV_ROW_REMAP_CORRECTABLE_TOTAL,
    DCGM_FI_DEV_ROW_REMAP_FAILED,
    DCGM_FI_DEV_ROW_REMAP_PENDING,
    DCGM_FI_DEV_GPU_RECOVERY_ACTION,
    // PCIe and NVLink
    DCGM_FI_DEV_PCIE_REPLAY_TOTAL,
    DCGM_FI_DEV_PCIE_MAX_LINK_GEN,
    DCGM_FI_DEV_PCIE_MAX_LINK_WIDTH,
    DCGM_FI_DEV_PCIE_LINK_GEN,
    DCGM_FI_DEV_PCIE_LINK_WIDTH,
    DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_CRC_DATA_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_REPLAY_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_THROUGHPUT_TOTAL,
    // NVLink 5 has these in place of the errors above
    DCGM_FI_DEV_NVLINK_RX_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_INTEGRITY_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_RECOVERY_EVENT_TOTAL,
    DCGM_FI_DEV_NVLINK_RX_SYMBOL_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_EFFECTIVE_ERROR_TOTAL,
    // vGPU licence and NVSwitch
    DCGM_FI_DEV_VGPU_LICENSE_STATUS,
    DCGM_FI_DEV_SXID_FATAL_ERROR,
    DCGM_FI_DEV_SXID_NON_FATAL_ERROR,
    DCGM_FI_DEV_NVSWITCH_TEMP_CELSIUS,
    // Profiling
    DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO,
    DCGM_FI_PROF_SM_UTIL_RATIO,
    DCGM_FI_PROF_SM_OCCUPANCY_RATIO,
    DCGM_FI_PROF_TENSOR_UTIL_RATIO,
    DCGM_FI_PROF_DRAM_UTIL_RATIO,
    DCGM_FI_PROF_FP64_UTIL_RATIO,
    DCGM_FI_PROF_FP32_UTIL_RATIO,
    DCGM_FI_PROF_FP16_UTIL_RATIO,
    DCGM_FI_PROF_PCIE_TX_BYTES,
    DCGM_FI_PROF_PCIE_RX_BYTES,
    DCGM_FI_PROF_NVLINK_TX_BYTES,
    DCGM_FI_PROF_NVLINK_RX_BYTES,
];

/// The settings, with the fields that they and their CSV select.
#[derive(Debug, PartialEq)]
pub struct GpuConfig {
    pub settings: Settings,
    pub selection: Selection,
}

impl GpuConfig {
    pub fn new(settings: &Settings, companions: &Companions) -> Self {
        Self {
            settings: settings.clone(),
            selection: Selection::new(settings, |path| companions.text(path)),
        }
    }

    pub fn wants_xids(&self) -> bool {
        self.selection.fields.contains_key(&DCGM_FI_DEV_XID_ERROR)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub fields: BTreeMap<u16, DcgmField>,
    /// The fields that the config or the CSV names one by one. It is a fault if one is lacking.
    pub named: BTreeSet<u16>,
    /// The fields that are also served as `hwperf.gpu.field.ID`.
    pub raw: BTreeSet<u16>,
    /// The fields that are also instance labels, with the label's name.
    pub labels: BTreeMap<u16, String>,
    /// What was left out, and why.
    pub skipped: Vec<String>,
    /// Why the CSV could not be read at all.
    pub error: Option<String>,
}

impl Selection {
    pub fn new<'a>(
        settings: &Settings,
        csv_text: impl FnOnce(&Path) -> Result<&'a str, String>,
    ) -> Self {
        let mut selection = Self::default();
        settings.fields.iter().flatten().for_each(|&choice| selection.add(choice));
        if let Some(path) = settings.fields_csv.as_ref().map(|path| &path.0) {
            match csv_text(path) {
                Ok(csv) => selection.add_csv(csv, &path.display().to_string()),
                Err(cause) => selection.error = Some(cause),
            }
        }
        if settings.fields.is_none() && (settings.fields_csv.is_none() || selection.error.is_some())
        {
            selection.add(FieldChoice::Default);
        }
        selection
    }

    /// How many fields the config names, or selects beyond the default set.
    pub fn added_count(&self) -> usize {
        let is_added = |id: &&u16| self.named.contains(id) || !DEFAULT_FIELDS.contains(id);
        self.fields.keys().filter(is_added).count()
    }

    pub fn wants(&self, kind: EntityKind) -> bool {
        self.fields.values().any(|field| field.kinds.contains(&kind))
    }

    fn add(&mut self, choice: FieldChoice) {
        let ids = match choice {
            FieldChoice::Default => DEFAULT_FIELDS.to_vec(),
            FieldChoice::All => fields::served().map(|field| field.id).collect(),
            FieldChoice::One { id, by_number } => {
                let served = match fields::row(id) {
                    Some(&FieldRow::OfLink { field, .. }) => field,
                    _ => id,
                };
                // An id that is in the table is served raw as well, so that a metric does not
                // vanish when a later table adds its field.
                if by_number && DcgmField::with_id(served).kinds.contains(&EntityKind::Gpu) {
                    self.raw.insert(id);
                }
                self.named.insert(served);
                vec![served]
            }
        };
        self.fields.extend(ids.into_iter().map(|id| (id, DcgmField::with_id(id))));
    }

    fn add_csv(&mut self, csv: &str, file: &str) {
        let (rows, faults) = counters_csv::parse(csv);
        self.skipped.extend(faults.iter().map(|(line, cause)| format!("{file}:{line}: {cause}")));
        for row in &rows {
            self.add(row.choice);
            let (FieldChoice::One { id, .. }, Some(label)) = (row.choice, &row.label) else {
                continue;
            };
            // Each change of a label makes pmlogger write all of them again.
            if self.fields.get(&id).is_some_and(|field| field.rate != SampleRate::Fast) {
                self.labels.insert(id, label.clone());
            } else {
                let name = fields::describe(id);
                let cause = "changes too often to be a label, and is only served as a metric";
                self.skipped.push(format!("{file}:{}: {name} {cause}", row.line));
            }
        }
        if rows.is_empty() {
            self.skipped.push(format!("{file} selects no field"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(text: &str) -> Selection {
        let settings: Settings = toml::from_str(text).unwrap();
        let paths = Vec::from_iter(settings.fields_csv.iter().map(|path| path.0.clone()));
        GpuConfig::new(&settings, &Companions::load_unchecked(&paths)).selection
    }

    #[test]
    fn the_default_set_is_all_in_the_table() {
        assert!(select("").fields.values().all(DcgmField::is_in_table));
        assert_eq!(select("").fields.len(), DEFAULT_FIELDS.len());
    }

    #[test]
    fn a_list_replaces_the_default_set_unless_it_names_it() {
        assert!(select("fields = ['dcgm_gpu_temp', 155]").fields.keys().eq(&[150, 155]));
        assert_eq!(select("fields = ['default', 102]").fields.len(), DEFAULT_FIELDS.len() + 1);
        assert!(select("fields = []").fields.is_empty());
    }

    #[test]
    fn numbers_are_also_served_raw() {
        assert!(
            select("fields = [155, 1600, 400, 858, 'dcgm_fb_used']").raw.iter().eq(&[155, 1600])
        );
    }

    #[test]
    fn one_links_field_selects_all_links() {
        assert!(select("fields = ['DCGM_FI_DEV_NVLINK_BANDWIDTH_L3']").fields.keys().eq(&[1529]));
    }

    #[test]
    fn a_missing_csv_leaves_the_default_set() {
        let selection = select("fields_csv = '/nonexistent/a.csv'");
        assert!(selection.error.unwrap().starts_with("/nonexistent/a.csv: No such file"));
        assert_eq!(selection.fields.len(), DEFAULT_FIELDS.len());
    }
}
