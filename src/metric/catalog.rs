//! Every metric on offer, found by id or by name.

use rustc_hash::FxHashMap;

use super::{Metric, MetricId};

/// Subtrees whose names depend on the config. They exist even when empty.
pub const DYNAMIC_SUBTREES: [&str; 4] =
    ["hwperf.event", "hwperf.gpu.field", "hwperf.job.event", "perfevent"];

pub struct Entry {
    pub metric: Metric,
    /// The index of the table that it came from.
    pub table: usize,
}

#[derive(Default)]
pub struct Catalog {
    by_name: Vec<Entry>,
    by_id: FxHashMap<MetricId, u32>,
}

impl Catalog {
    pub fn new(tables: impl IntoIterator<Item = Vec<Metric>>) -> Self {
        let mut by_name = Vec::new();
        for (table, metrics) in tables.into_iter().enumerate() {
            by_name.reserve_exact(metrics.len());
            by_name.extend(metrics.into_iter().map(|metric| Entry { metric, table }));
        }
        by_name.sort_unstable_by(|a, b| a.metric.name.cmp(&b.metric.name));
        let by_id = by_name.iter().map(|entry| entry.metric.id).zip(0..).collect();
        Self { by_name, by_id }
    }

    /// In the order of their names.
    pub fn entries(&self) -> &[Entry] {
        &self.by_name
    }

    pub fn get(&self, id: MetricId) -> Option<&Entry> {
        self.by_id.get(&id).map(|&index| &self.by_name[index as usize])
    }

    pub fn named(&self, name: &str) -> Option<&Entry> {
        let found = self.by_name.binary_search_by(|entry| (*entry.metric.name).cmp(name));
        found.ok().map(|index| &self.by_name[index])
    }

    /// The metric called `name`, or all those below it. `None` if there is no such name.
    pub fn subtree(&self, name: &str) -> Option<&[Entry]> {
        if let Some(entry) = self.named(name) {
            return Some(std::slice::from_ref(entry));
        }
        let prefix = format!("{name}.");
        let start = self.by_name.partition_point(|entry| *entry.metric.name < *prefix);
        let rest = &self.by_name[start..];
        let below = &rest[..rest.partition_point(|entry| entry.metric.name.starts_with(&prefix))];
        (!below.is_empty() || DYNAMIC_SUBTREES.contains(&name)).then_some(below)
    }

    /// The next components after `name`, each with its metric if it is a leaf.
    pub fn children(&self, name: &str) -> Option<Vec<(&str, Option<&Metric>)>> {
        let leaves = self.subtree(name)?.iter().map(|e| (&*e.metric.name, Some(&e.metric)));
        let mut children: Vec<_> = leaves
            .chain(DYNAMIC_SUBTREES.map(|subtree| (subtree, None)))
            .filter_map(|(path, metric)| {
                let rest = path.strip_prefix(name)?.strip_prefix('.')?;
                Some(rest.split_once('.').map_or((rest, metric), |(first, _)| (first, None)))
            })
            .collect();
        children.sort_by_key(|child| child.0);
        children.dedup_by_key(|child| child.0);
        Some(children)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metric::{Semantics, Type, Unit};

    #[test]
    fn walks_names_by_whole_components() {
        let names = ["hwperf.a_b", "hwperf.a.y.z", "hwperf.a.x", "hwperf.a.y.w"];
        let metrics = names.into_iter().zip(0..).map(|(name, item)| {
            Metric::new(MetricId::new(0, item), name, Type::U32, Semantics::Instant, Unit::NONE)
        });
        let catalog = Catalog::new([metrics.collect()]);
        let children = catalog.children("hwperf.a").unwrap();
        let children: Vec<_> =
            children.iter().map(|(name, leaf)| (*name, leaf.is_some())).collect();
        assert_eq!(children, [("x", true), ("y", false)]);
        assert_eq!(catalog.subtree("hwperf.a").unwrap().len(), 3);
        assert!(catalog.subtree("hwperf.event").unwrap().is_empty());
        assert!(catalog.subtree("hwperf.a_").is_none());
    }
}
