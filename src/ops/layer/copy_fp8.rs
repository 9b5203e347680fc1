//! A step of the layer that puts FP8 input where the GEMMs expect the tokens that it quantized.

use crate::bind::Binder;
use crate::format::{BLOCK, Fp8Operand};
use crate::ops::MoeLayer;
use crate::plan::Checked;
use crate::tensor::Operand;
use crate::{Op, Result};

/// Copies rows of codes, with their 1x128 scales.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CopyFp8;

/// Operands and buffers of the layer, which its `bind` and its plan have checked. All have three
/// axes, and a row's width is a multiple of 16.
#[derive(Clone, Copy)]
pub(crate) struct CopyFp8Args {
    /// Its tokens count through all matrices.
    pub from: Fp8Operand,
    /// One matrix, whose rows are aligned to 16 bytes. A row that it does not have is left out.
    pub to: Fp8Operand,
    /// `I32`: the row of each slot of each token. Without it, a token's row has its index.
    pub slot_rows: Option<Operand>,
    /// Whether `to.codes` is instead `[blocks, rows, 128]`, filled out with zeros, in the swizzle of
    /// Hopper's TMA: the index of 16 bytes within their 128 is XORed with the row's last three bits.
    pub swizzled: bool,
}

impl CopyFp8Args {
    pub fn tokens(&self) -> usize {
        self.from.codes.shape()[..2].iter().product()
    }

    /// The rows that are copied.
    pub fn slots(&self) -> usize {
        self.slot_rows.map_or(self.tokens(), |rows| rows.len())
    }

    /// The distances between the rows of `to.codes`, and between their blocks.
    pub fn code_strides(&self) -> [usize; 2] {
        let strides = self.to.codes.strides();
        [strides[1], if self.swizzled { strides[0] } else { BLOCK }]
    }

    /// The codes that are written to a row.
    pub fn written_columns(&self) -> usize {
        let columns = self.from.codes.shape()[2];
        if self.swizzled { columns.next_multiple_of(BLOCK) } else { columns }
    }
}

impl Op for CopyFp8 {
    const NAME: &'static str = MoeLayer::NAME;
    type Args<'a> = CopyFp8Args;
}

impl Checked for CopyFp8 {
    type Bound = CopyFp8Args;

    fn validate(&self) -> Result<()> {
        Ok(())
    }

    fn bind(&self, args: CopyFp8Args, _: &mut Binder<'_>) -> Result<CopyFp8Args> {
        Ok(args)
    }
}
