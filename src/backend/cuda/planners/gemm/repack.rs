//! The passes that make operands readable by TMA and the tensor cores.

use std::sync::Arc;

use crate::backend::WorkspaceLayout;
use crate::backend::cuda::planners::params::gemm::*;
use crate::backend::gpu::{Entry, GpuDriver, Launch};
use crate::tensor::Operand;
use crate::{DType, Result, Stream};

/// Copies codes that are stored with `k` first into the workspace: the tensor cores need `k` last.
pub struct Transpose {
    entry: Entry<TransposeParams>,
    /// The copy, with its offset in the workspace for an address.
    copy: Operand,
}

impl Transpose {
    /// `shape` is `[matrices, rows, k]`.
    pub fn new(
        driver: &Arc<dyn GpuDriver>,
        op: &'static str,
        shape: [usize; 3],
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        let mut copy = Operand::dense(op, 0, DType::E4M3, &shape)?;
        copy.address = workspace.reserve(copy.bytes());
        Ok(Self { entry: Entry::load(driver, "transpose", "nv_transpose")?, copy })
    }

    /// Returns the copy.
    ///
    /// # Safety
    /// `codes` was bound with the planned shape, and `workspace` is the plan's.
    pub unsafe fn enqueue(
        &self,
        stream: &Stream,
        codes: &Operand,
        workspace: usize,
    ) -> Result<Operand> {
        let mut copy = self.copy;
        copy.address += workspace;
        let [matrices, rows, k] = [0, 1, 2].map(|axis| copy.shape()[axis]);
        let params = TransposeParams {
            from: codes.as_ptr(),
            to: copy.as_ptr(),
            matrix_stride: codes.strides()[0] as i64,
            k_stride: codes.strides()[2] as i64,
            rows: rows as i32,
            k: k as i32,
        };
        let tiles = |size: usize| size.div_ceil(TRANSPOSE_TILE as usize);
        // The driver refuses a grid that is too large, so that is an error and not a short copy.
        let blocks = u32::try_from(matrices * tiles(rows) * tiles(k)).unwrap_or(u32::MAX);
        // SAFETY: the caller's promise; `k` is a multiple of 16, so the copy's rows are whole words.
        unsafe { self.entry.launch(stream, &Launch::new(blocks, TRANSPOSE_THREADS), &params) }?;
        Ok(copy)
    }
}

/// Writes TMA descriptors of `a` and `b` for each group of a K-grouped GEMM whose parts are stored in turn.
pub struct GroupDescriptors {
    entry: Entry<GroupDescriptorsParams>,
    offset: usize,
}

impl GroupDescriptors {
    pub fn new(
        driver: &Arc<dyn GpuDriver>,
        groups: usize,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        let offset = workspace.reserve(2 * groups * size_of::<TmaDescriptor>());
        Ok(Self {
            entry: Entry::load(driver, "group_descriptors", "sm90_group_descriptors")?,
            offset,
        })
    }

    /// Returns the descriptors.
    ///
    /// # Safety
    /// `gemm` describes these contiguous `codes` of `a` and `b`, and `workspace` is the plan's.
    pub unsafe fn enqueue(
        &self,
        stream: &Stream,
        gemm: &GemmParams,
        codes: [&Operand; 2],
        workspace: usize,
    ) -> Result<*const TmaDescriptor> {
        let params = GroupDescriptorsParams {
            whole: [gemm.a, gemm.b],
            codes: codes.map(|codes| codes.as_ptr::<u8>().cast_const()),
            rows: [gemm.work.m, gemm.work.n],
            work: gemm.work,
            descriptors: (workspace + self.offset) as *mut TmaDescriptor,
        };
        // SAFETY: the caller's promise; `new` reserved two descriptors for each group.
        unsafe { self.entry.launch(stream, &Launch::new(1, 32), &params) }?;
        Ok(params.descriptors)
    }
}
