//! Experts whose width is not one that their format takes, as tensor-parallel shards often are.

use super::{ExpertWeights, MoeLayer, Weight, WeightFormat};
use crate::error::require;
use crate::ops::{WriteSlice, WriteSliceArgs};
use crate::{Op, Result, Stream, View};

impl ExpertWeights {
    /// [`Weight::quantize`] for the three projections of experts of any width. They are filled out
    /// with zeros to the next multiple of [`WeightFormat::width_multiple`], which changes no result.
    /// That is then the config's `intermediate`, and the width of the gate's and the up's biases.
    pub fn quantize(
        stream: &Stream,
        gate: View<'_>,
        up: View<'_>,
        down: View<'_>,
        format: WeightFormat,
    ) -> Result<Self> {
        const OP: &str = MoeLayer::NAME;
        let (shape, rank) = (gate.shape(), gate.shape().len());
        require!(matches!(rank, 2 | 3), OP, "gate", "have 2 or 3 axes", shape);
        let transposed = gate.transpose(rank - 2, rank - 1)?;
        for (name, given, shape) in [("up", up, shape), ("down", down, transposed.shape())] {
            require!(given.shape() == shape, OP, name, "have shape {shape:?}", given.shape());
        }
        let convert = |x: View<'_>, axis: usize| {
            let mut padded = x.shape().to_vec();
            padded[axis] = padded[axis].next_multiple_of(format.width_multiple());
            if padded == x.shape() {
                return Weight::quantize(stream, x, format);
            }
            let mut whole = stream.zeros(x.dtype(), &padded)?;
            let window: Vec<_> = x.shape().iter().map(|&size| 0..size).collect();
            let plan = stream.device().plan(WriteSlice::new(x.dtype(), &padded, &window))?;
            plan.run(stream, WriteSliceArgs::new(whole.view_mut(), x), None)?;
            Weight::quantize(stream, whole.view(), format)
        };
        Ok(Self::new(convert(gate, rank - 2)?, convert(up, rank - 2)?, convert(down, rank - 1)?))
    }
}
