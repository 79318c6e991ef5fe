//! This module has the compact set in which the table records every fake IP that was ever handed
//! out.

use std::ops::RangeInclusive;

/// A set of IPv4 addresses, as integers, stored as sorted ranges that neither overlap nor touch.
///
/// Addresses are handed out in order, so there are only a few ranges, and a linear search is fast
/// enough.
#[derive(Default)]
pub(super) struct RangeSet(Vec<RangeInclusive<u32>>);

impl RangeSet {
    /// Adds a range, and merges it with any that it overlaps or touches.
    pub(super) fn insert(&mut self, range: RangeInclusive<u32>) {
        let (mut first, mut last) = range.into_inner();
        self.0.retain(|other| {
            let is_separate =
                other.end().saturating_add(1) < first || last.saturating_add(1) < *other.start();
            if !is_separate {
                first = first.min(*other.start());
                last = last.max(*other.end());
            }
            is_separate
        });
        let position = self.0.partition_point(|other| *other.start() < first);
        self.0.insert(position, first..=last);
    }

    /// Returns whether `address` is in the set.
    pub(super) fn contains(&self, address: u32) -> bool {
        self.overlaps(&(address..=address))
    }

    /// Returns whether any address of `range` is in the set.
    pub(super) fn overlaps(&self, range: &RangeInclusive<u32>) -> bool {
        self.0
            .iter()
            .any(|other| other.start() <= range.end() && range.start() <= other.end())
    }

    /// Returns the lowest address of `range` that is not in the set.
    pub(super) fn first_missing(&self, range: &RangeInclusive<u32>) -> Option<u32> {
        let candidate = match self.0.iter().find(|other| other.contains(range.start())) {
            Some(covering) => covering.end().checked_add(1)?,
            None => *range.start(),
        };
        range.contains(&candidate).then_some(candidate)
    }

    /// Returns the ranges, in ascending order.
    pub(super) fn iter(&self) -> impl Iterator<Item = RangeInclusive<u32>> {
        self.0.iter().cloned()
    }
}
