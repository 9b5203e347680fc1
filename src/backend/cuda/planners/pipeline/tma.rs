//! Describes operands to TMA.

use cudarc::driver::sys::{
    CUtensorMapDataType as DataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave,
    CUtensorMapL2promotion, CUtensorMapSwizzle,
};

use crate::backend::cuda::context::call;
use crate::backend::cuda::planners::params::gemm::TmaDescriptor;
use crate::tensor::Operand;
use crate::{DType, Result};

/// On an H200, fetching wide saves 1% of the time to read matrices of 14 MiB. It costs up to 7% with those of 3 MiB or less.
const WIDELY_FETCHED_BYTES: usize = 8 << 20;

/// What one TMA instruction copies.
#[derive(Clone, Copy)]
pub struct Boxes {
    matrices: usize,
    rows: usize,
    bytes: usize,
    swizzle: CUtensorMapSwizzle,
    /// Whether a miss in L2 fetches 256 bytes, and not 128.
    fetches_wide: bool,
}

impl Boxes {
    /// Rows of 128 bytes, arranged as WGMMA reads them.
    pub fn swizzled(rows: usize) -> Self {
        Self { swizzle: CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B, ..Self::plain(rows, 128) }
    }

    /// Rows of 64 bytes, arranged so that eight of them fall in different banks.
    pub fn half_swizzled(rows: usize) -> Self {
        Self { swizzle: CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B, ..Self::plain(rows, 64) }
    }

    /// At most 256 elements wide.
    pub fn plain(rows: usize, bytes: usize) -> Self {
        let swizzle = CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE;
        Self { matrices: 1, rows, bytes, swizzle, fetches_wide: true }
    }

    /// For weights that come from memory, in matrices of this size. What is fetched for boxes of
    /// half a line would wait too long in L2 for its turn.
    pub fn of_weights(self, matrix_bytes: usize) -> Self {
        Self { fetches_wide: self.bytes >= 128 && matrix_bytes >= WIDELY_FETCHED_BYTES, ..self }
    }

    /// For the decode layer, in which fetching wide gains nothing at any size.
    pub fn fetched_narrow(self) -> Self {
        Self { fetches_wide: false, ..self }
    }

    /// The same part of this many adjacent matrices.
    pub fn across(self, matrices: usize) -> Self {
        Self { matrices, ..self }
    }
}

impl TmaDescriptor {
    /// Stands in where nothing will be loaded.
    pub const UNUSED: Self = Self { opaque: [0; 16] };

    /// A descriptor of `[matrices, rows, blocks]` scales in boxes of `rows`, if they are column-major and
    /// aligned for TMA. The context must be current.
    pub fn of_scales(scales: &Operand, rows: usize) -> Result<Option<Self>> {
        let lines = scales.matrices(true);
        let (&[matrices, blocks, length], &[matrix_stride, stride, 1]) =
            (lines.shape(), lines.strides())
        else {
            return Ok(None);
        };
        let fits =
            |stride: usize, least| stride.is_multiple_of(4) && (least..1 << 38).contains(&stride);
        let suits = lines.address.is_multiple_of(16)
            && !lines.is_empty()
            && fits(stride, length)
            && (matrices == 1 || fits(matrix_stride, blocks * stride));
        suits.then(|| Self::new(&lines, Boxes::plain(1, DType::F32.bytes(rows)))).transpose()
    }

    /// A descriptor of `[matrices, rows, columns]`. Loads outside
    /// the operand give zeros, and stores there are dropped. The context must be current.
    pub fn new(operand: &Operand, boxes: Boxes) -> Result<Self> {
        let (&[matrices, rows, columns], &[matrix_stride, row_stride, _], false) =
            (operand.shape(), operand.strides(), operand.is_empty())
        else {
            return Ok(Self::UNUSED);
        };
        let (data_type, width) = match operand.dtype {
            DType::F32 => (DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 4),
            DType::F64 => (DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT64, 8),
            DType::Bf16 => (DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2),
            _ => (DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8, 1),
        };
        let matrix_stride = if matrices > 1 { matrix_stride } else { rows * row_stride };
        let sizes = [columns, rows, matrices].map(|size| size as u64);
        let strides = [row_stride, matrix_stride].map(|stride| (stride * width) as u64);
        let extent = [boxes.bytes / width, boxes.rows, boxes.matrices].map(|size| size as u32);
        let promotion = match boxes.fetches_wide {
            true => CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            false => CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        };
        let mut map = Self::UNUSED;
        // SAFETY: `map` has the size and at least the alignment of a `CUtensorMap`, and each array
        // has the length that three axes need. The operand is not accessed.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                data_type,
                3,
                operand.as_ptr(),
                sizes.as_ptr(),
                strides.as_ptr(),
                extent.as_ptr(),
                [1; 3].as_ptr(),
                CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                boxes.swizzle,
                promotion,
                CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        }?;
        Ok(map)
    }
}
