//! A set of IPv4 addresses, as numbers, kept as runs.

use std::ops::RangeInclusive;

/// Runs that neither overlap nor touch, in order. Addresses are handed out in order, so there are only a few.
#[derive(Default)]
pub(super) struct RangeSet(Vec<RangeInclusive<u32>>);

impl RangeSet {
    pub(super) fn insert(&mut self, span: RangeInclusive<u32>) {
        let (mut first, mut last) = span.into_inner();
        self.0.retain(|other| {
            let is_apart = other.end().saturating_add(1) < first || last.saturating_add(1) < *other.start();
            if !is_apart {
                first = first.min(*other.start());
                last = last.max(*other.end());
            }
            is_apart
        });
        let position = self.0.partition_point(|other| *other.start() < first);
        self.0.insert(position, first..=last);
    }

    pub(super) fn contains(&self, address: u32) -> bool {
        self.overlaps(&(address..=address))
    }

    pub(super) fn overlaps(&self, span: &RangeInclusive<u32>) -> bool {
        self.0.iter().any(|other| other.start() <= span.end() && span.start() <= other.end())
    }

    /// The lowest address of `range` that is not in the set.
    pub(super) fn first_gap(&self, range: &RangeInclusive<u32>) -> Option<u32> {
        let gap = match self.0.iter().find(|span| span.contains(range.start())) {
            Some(span) => span.end().checked_add(1)?,
            None => *range.start(),
        };
        range.contains(&gap).then_some(gap)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = RangeInclusive<u32>> {
        self.0.iter().cloned()
    }
}
