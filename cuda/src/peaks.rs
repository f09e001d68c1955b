//! Keeps each row's peaks, in bounded room.
//!
//! A row whose kernels vary at random has about a dozen peaks after a day. Only kernels that keep
//! getting shorter add one with each table.

use crate::table::{MAX_PEAKS, MAX_ROWS, Peak};

pub struct Peaks {
    /// Each row's are in the order of their times, and so get shorter.
    rows: [Vec<Peak>; MAX_ROWS],
    count: usize,
}

impl Peaks {
    pub const fn new() -> Self {
        Self { rows: [const { Vec::new() }; MAX_ROWS], count: 0 }
    }

    /// Takes the longest kernel that a row has finished since the last table.
    pub fn add(&mut self, peak: Peak) {
        let row = &mut self.rows[usize::from(peak.row)];
        let longer = row.partition_point(|earlier| earlier.duration > peak.duration);
        self.count = self.count - row.len() + longer + 1;
        row.truncate(longer);
        row.push(peak);
        if self.count > MAX_PEAKS {
            self.merge_two();
        }
    }

    /// Joins the most alike neighbours in the older half of the row that has the most. The longer
    /// one stands for both, so that a long kernel is never missed.
    fn merge_two(&mut self) {
        let Some(row) = self.rows.iter_mut().max_by_key(|row| row.len()) else { return };
        // The second may stand for shorter ones already, and those are longer than the third.
        let error = |first: usize| row[first].duration as f64 / row[first + 2].duration as f64;
        if let Some(first) = (0..row.len() / 2).min_by(|&a, &b| error(a).total_cmp(&error(b))) {
            row[first].microsecond = row.remove(first + 1).microsecond;
            self.count -= 1;
        }
    }

    pub fn all(&self) -> Vec<Peak> {
        self.rows.concat()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::table::SharedTable;

    /// The table after these kernels, as row and duration, of which one comes in each microsecond.
    fn table_after(kernels: &[(u8, u64)]) -> SharedTable {
        let mut peaks = Peaks::new();
        for (&(row, duration), microsecond) in kernels.iter().zip(1..) {
            peaks.add(Peak { row, microsecond, duration });
        }
        SharedTable { peaks: Some(peaks.all()), ..SharedTable::default() }
    }

    proptest::proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(417), failure_persistence: None, ..Config::default()
        })]

        #[test]
        fn gives_the_longest_after_any_moment(kernels in vec((0..3_u8, 1..30_u64), 0..40)) {
            let table = table_after(&kernels);
            for after in 0..=kernels.len() {
                let longest = table.longest_kernels(after as u64).unwrap();
                for row in 0..3 {
                    let own = kernels[after..].iter().filter(|kernel| kernel.0 == row);
                    assert_eq!(longest[usize::from(row)], own.map(|k| k.1).max().unwrap_or(0));
                }
            }
        }
    }

    #[test]
    fn kernels_that_keep_getting_shorter_fit_and_are_never_understated() {
        let kernels = Vec::from_iter((0..6000).map(|number| (7, 12_000 - number)));
        let table = table_after(&kernels);
        assert_eq!(table.peaks.as_ref().unwrap().len(), MAX_PEAKS);
        for (after, &(_, truth)) in kernels.iter().enumerate().step_by(50) {
            let served = table.longest_kernels(after as u64).unwrap()[7];
            let is_recent = after > kernels.len() - 1000;
            assert!((truth..=truth + if is_recent { 0 } else { truth / 100 }).contains(&served));
        }
    }
}
