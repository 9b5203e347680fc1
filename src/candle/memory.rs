//! Where a locked storage lies, and which part of it a tensor covers.

use std::fmt::Display;
use std::marker::PhantomData;

use candle_core::{CpuStorage, Layout, Storage};

use super::locks::Guard;
use crate::error::require;
use crate::tensor::Operand;
use crate::{DType, Result};

/// The bytes of a storage, which stay in place for `'a`.
pub(super) struct Memory<'a> {
    pub address: usize,
    pub bytes: usize,
    pub lock: PhantomData<&'a ()>,
    /// Dropping it tells candle's other streams of the work that has been queued.
    #[cfg(feature = "candle-cuda")]
    pub _use: Option<super::cuda::Use<'a>>,
}

/// Evaluates `$body` with `$buffer` bound to the buffer of a CPU or CUDA storage of any type.
macro_rules! with_buffer {
    ($kind:ident, $storage:expr, |$buffer:ident| $body:expr) => {
        match $storage {
            $kind::U8($buffer)
            | $kind::F4($buffer)
            | $kind::F6E2M3($buffer)
            | $kind::F6E3M2($buffer)
            | $kind::F8E8M0($buffer) => $body,
            $kind::U32($buffer) => $body,
            $kind::I16($buffer) => $body,
            $kind::I32($buffer) => $body,
            $kind::I64($buffer) => $body,
            $kind::BF16($buffer) => $body,
            $kind::F16($buffer) => $body,
            $kind::F32($buffer) => $body,
            $kind::F64($buffer) => $body,
            $kind::F8E4M3($buffer) => $body,
        }
    };
}
#[cfg(feature = "candle-cuda")]
pub(super) use with_buffer;

impl<'a> Memory<'a> {
    /// `None` if the storage is on another device.
    pub fn on_host(guard: &'a mut Guard<'_>) -> Option<Self> {
        let (address, bytes) = match guard {
            Guard::Read(storage) => {
                let Storage::Cpu(storage) = &**storage else { return None };
                with_buffer!(CpuStorage, storage, |values| {
                    (values.as_ptr().expose_provenance(), size_of_val(&values[..]))
                })
            }
            Guard::Write(storage) => {
                let Storage::Cpu(storage) = &mut **storage else { return None };
                with_buffer!(CpuStorage, storage, |values| {
                    let bytes = size_of_val(&values[..]);
                    (values.as_mut_ptr().expose_provenance(), bytes)
                })
            }
        };
        Some(Self {
            address,
            bytes,
            lock: PhantomData,
            #[cfg(feature = "candle-cuda")]
            _use: None,
        })
    }

    /// Safe candle code can pair a storage with any shape, so the layout is not trusted.
    pub fn operand(
        &self,
        op: &'static str,
        name: impl Display,
        dtype: DType,
        layout: &Layout,
    ) -> Result<Operand> {
        let mut operand =
            Operand::strided(op, self.address, dtype, layout.dims(), layout.stride())?;
        if operand.is_empty() {
            return Ok(operand);
        }
        let (first, held) = (layout.start_offset(), self.bytes.saturating_mul(8) / dtype.bits());
        let reach: usize = operand.long_axes().map(|(size, stride)| (size - 1) * stride).sum();
        let inside = first.saturating_add(reach) < held;
        require!(inside, op, name, "lie within its storage of {held} elements", layout);
        let skipped_bits = first * dtype.bits();
        require!(skipped_bits.is_multiple_of(8), op, name, "start on a whole byte", layout);
        operand.address += skipped_bits / 8;
        Ok(operand)
    }
}
