//! Which bytes a tensor touches, to tell whether two of them overlap.

pub const MAX_RANK: usize = 8;

/// Strides count elements of `element_bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    pub address: usize,
    pub element_bytes: usize,
    pub rank: usize,
    pub shape: [usize; MAX_RANK],
    pub strides: [usize; MAX_RANK],
}

impl Footprint {
    /// Never misses a shared byte. It accepts tensors that lie apart, and ones that take turns
    /// within a common stride, as column slices or the keys and values of one cache do.
    ///
    /// Both were accepted by `View::from_raw`, so their extents do not overflow.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let empty = |side: &Self| side.shape[..side.rank].contains(&0);
        let (low, high) = if self.address <= other.address { (self, other) } else { (other, self) };
        let gap = high.address - low.address;
        if empty(self) || empty(other) || low.span(usize::MAX) <= gap {
            return false;
        }
        let take_turns = |period: usize| {
            low.span(period) <= gap % period && gap % period + high.span(period) <= period
        };
        let periods = self.axes().chain(other.axes()).map(|(_, stride)| stride);
        !periods.filter(|&period| period > 0).any(take_turns)
    }

    /// The size and the stride in bytes of each axis that has more than one index.
    fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        let axes = self.shape.iter().zip(&self.strides).take(self.rank);
        axes.filter(|(size, _)| **size > 1)
            .map(|(&size, stride)| (size, stride * self.element_bytes))
    }

    /// The length of a run, from its address on, that holds all of its bytes modulo `period`.
    fn span(&self, period: usize) -> usize {
        let reach = self.axes().map(|(size, stride)| (size - 1) * (stride % period));
        self.element_bytes + reach.sum::<usize>()
    }
}
