//! A step of the layer that brings a caller's routes to the one form that its kernels read.

use crate::bind::Binder;
use crate::ops::MoeLayer;
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{Op, Result};

/// Writes contiguous `I32` ids, with -1 for a dropped slot, and contiguous `F32` weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LocalRoutes(pub MoeLayer);

#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "a run does not allocate")]
pub(crate) enum RouteSource {
    /// The ids and the weights have any strides. Without weights, none are written. With a map, an id
    /// becomes that of the held expert whose index the map gives.
    Ids { ids: Operand, weights: Option<Operand>, map: Option<Operand> },
    /// Of a batched layer: each row in use goes to its matrix's expert, with a weight of 1.
    Counts(Operand),
}

/// Operands and buffers of the layer, which its `bind` and its plan have checked. `ids` may be the
/// source's own.
pub(crate) struct LocalRoutesArgs {
    pub source: RouteSource,
    pub ids: Operand,
    pub weights: Operand,
}

impl Op for LocalRoutes {
    const NAME: &'static str = MoeLayer::NAME;
    type Args<'a> = LocalRoutesArgs;
}

impl Checked for LocalRoutes {
    type Bound = LocalRoutesArgs;

    fn validate(&self) -> Result<()> {
        Ok(())
    }

    fn bind(&self, args: LocalRoutesArgs, _: &mut Binder<'_>) -> Result<LocalRoutesArgs> {
        Ok(args)
    }
}
