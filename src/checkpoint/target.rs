//! The parts that some matrices have once they are all in one weight format.

use super::storage::{MX_RUN, NVFP4_RUN, ROW, Scales, Storage, TILE, WHOLE};
use crate::DType;
use crate::format::INT4_GROUP;
use crate::ops::WeightFormat;
use crate::ops::layer::Scaling;
use crate::ops::weight_only::Encoding;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Target {
    pub format: WeightFormat,
    /// BF16 has none.
    pub scales: Option<Scales>,
}

impl Target {
    /// Only INT4 leaves a choice. It gets the scales that hold those of `all` exactly.
    pub fn of(format: WeightFormat, all: impl IntoIterator<Item = Storage>) -> Self {
        let scales = match format.scaling() {
            Scaling::Tile => Some(Scales::new(TILE, DType::F32)),
            Scaling::Mx(_) => Some(Scales::new(MX_RUN, DType::E8M0)),
            Scaling::WeightOnly(Encoding::Bf16) => None,
            Scaling::WeightOnly(Encoding::Fp8Row) => Some(Scales::new(ROW, DType::F32)),
            Scaling::WeightOnly(Encoding::Nvfp4) => Some(Scales::new(NVFP4_RUN, DType::E4M3)),
            Scaling::WeightOnly(Encoding::Int4) => {
                let new = Scales::new([1, INT4_GROUP], DType::Bf16);
                let own = |storage: Storage| match storage.scales.filter(|_| storage.fits(format)) {
                    Some(it) if it.block[1] >= storage.extent[1] => Scales { block: ROW, ..it },
                    stored => stored.unwrap_or(new),
                };
                let both = |one: Scales, other: Scales| Scales {
                    block: one.block.min(other.block),
                    dtype: if one.dtype == other.dtype { one.dtype } else { DType::F32 },
                    zero_points: one.zero_points || other.zero_points,
                };
                Some(all.into_iter().map(own).reduce(both).unwrap_or(new))
            }
        };
        Self { format, scales }
    }

    /// How many codes of a row share a scale.
    pub fn group(self) -> usize {
        self.scales.map_or(WHOLE, |scales| scales.block[1])
    }

    pub fn has_tensor_scale(self) -> bool {
        self.format == WeightFormat::Nvfp4
    }

    /// The memory of one matrix on a device.
    #[cfg(feature = "cli")]
    pub fn bytes(self, [rows, columns]: [usize; 2]) -> usize {
        match self.scales.filter(|_| self.format == WeightFormat::Int4) {
            Some(Scales { block, dtype, zero_points }) => {
                let groups = rows * columns.div_ceil(block[1]);
                DType::I4.bytes(rows * columns)
                    + groups * (dtype.bytes(1) + usize::from(zero_points))
            }
            None => self.format.matrix_bytes(rows, columns),
        }
    }
}
