//! The kernel's CPU list syntax: `0-3,8,10-15`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Above any kernel's `NR_CPUS`; it bounds what a list can make us allocate.
const CPU_LIMIT: u32 = 65_536;

/// A set of CPU numbers, in rising order.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuList(Vec<u32>);

impl CpuList {
    pub fn contains(&self, cpu: u32) -> bool {
        self.0.binary_search(&cpu).is_ok()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.0.iter().copied()
    }

    pub fn as_slice(&self) -> &[u32] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn retain(&mut self, mut keep: impl FnMut(u32) -> bool) {
        self.0.retain(|&cpu| keep(cpu));
    }
}

impl FromIterator<u32> for CpuList {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        let mut cpus: Vec<u32> = cpus.into_iter().collect();
        cpus.sort_unstable();
        cpus.dedup();
        Self(cpus)
    }
}

impl FromStr for CpuList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut ranges = Vec::new();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let cpu = |digits: &str| match digits.trim().parse::<u32>() {
                Ok(cpu) if cpu < CPU_LIMIT => Ok(cpu),
                _ => Err(format!("{part:?} is not a CPU number or a range such as 0-7")),
            };
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (cpu(first)?, cpu(last)?);
            if first > last {
                return Err(format!("the range {part:?} runs backwards"));
            }
            ranges.push((first, last));
        }
        ranges.sort_unstable();
        let mut cpus: Vec<u32> = Vec::new();
        for (first, last) in ranges {
            let unseen = cpus.last().map_or(0, |cpu| cpu + 1);
            cpus.extend(first.max(unseen)..=last);
        }
        Ok(Self(cpus))
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, run) in self.0.chunk_by(|a, b| a + 1 == *b).enumerate() {
            let comma = if index == 0 { "" } else { "," };
            match run {
                [first, .., last] => write!(f, "{comma}{first}-{last}")?,
                _ => write!(f, "{comma}{}", run[0])?,
            }
        }
        Ok(())
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    if let Ok(list) = String::from_utf8_lossy(data).parse::<CpuList>() {
        assert!(list.0.is_sorted_by(|a, b| a < b));
        assert_eq!(list.to_string().parse(), Ok(list));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_and_unordered_ranges_become_one_set() {
        let list: CpuList = "8, 0-2,1-3,\n".parse().unwrap();
        assert_eq!(list.as_slice(), [0, 1, 2, 3, 8]);
        assert_eq!(list.to_string(), "0-3,8");
    }

    #[test]
    fn nonsense_is_named() {
        for bad in ["3-1", "a", "1-", "0-4000000000", "1 2"] {
            assert!(bad.parse::<CpuList>().unwrap_err().contains(bad), "{bad}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_list_survives_printing(text in "[0-9]{1,2}([-, ][0-9]{1,2}){0,6}") {
            fuzz(text.as_bytes());
        }
    }
}
