//! The MX ops. They move through every layout one block of 32 elements at a time.

mod convert;

use super::add;
use crate::backend::Registry;
use crate::format::{MX_BLOCK, Mx, e4m3, mx_block};
use crate::ops::mx::Plane;
use crate::{DType, ops};

pub(super) fn register(kernels: &mut Registry) {
    add::<ops::MxQuantize>(kernels, convert::quantize);
    add::<ops::MxDequantize>(kernels, convert::dequantize);
    add::<ops::MxShuffle>(kernels, convert::shuffle);
}

/// The bytes of a row that are adjacent in every layout.
const RUN: usize = 16;

/// A block as it is stored. E2M1 codes fill only the first run.
#[derive(Clone, Copy)]
struct Block {
    codes: [[u8; RUN]; MX_BLOCK / RUN],
    scale: u8,
}

/// One row of an MX tensor in host memory.
#[derive(Clone, Copy)]
struct Row<'a> {
    of: &'a Mx<Plane>,
    codes: DType,
    matrix: usize,
    row: usize,
}

impl Row<'_> {
    fn runs(self, block: usize) -> impl Iterator<Item = *mut [u8; RUN]> {
        let bytes = self.codes.bytes(MX_BLOCK);
        let run = move |run| self.of.codes.locate(self.matrix, self.row, block * bytes + run * RUN);
        (0..bytes / RUN).map(move |index| run(index).cast())
    }

    fn scale(self, block: usize) -> *mut u8 {
        self.of.scales.locate(self.matrix, self.row, block)
    }

    /// # Safety
    /// The tensor was bound on the CPU, and has this block.
    unsafe fn read(self, block: usize) -> Block {
        let mut codes = <[[u8; RUN]; 2]>::default();
        // SAFETY: the caller's promise.
        unsafe {
            codes.iter_mut().zip(self.runs(block)).for_each(|(codes, run)| *codes = *run);
            Block { codes, scale: *self.scale(block) }
        }
    }

    /// # Safety
    /// As for [`Row::read`].
    unsafe fn decode(self, block: usize) -> [f32; MX_BLOCK] {
        // SAFETY: the caller's promise.
        let Block { codes, scale } = unsafe { self.read(block) };
        let values: [f32; MX_BLOCK] = if self.codes == DType::E2M1 {
            let pairs = mx_block::e2m1_pairs();
            bytemuck::cast(codes[0].map(|byte| pairs[usize::from(byte)]))
        } else {
            let values = e4m3::values();
            bytemuck::cast::<_, [u8; MX_BLOCK]>(codes).map(|code| values[usize::from(code)])
        };
        let scale = mx_block::scale_value(scale);
        values.map(|value| value * scale)
    }
}
