//! Lending candle tensors as views.

use candle_core::Tensor;

use super::Queue;
use super::locks::{Access, Aliased, lock_all};
use crate::error::require;
use crate::{Error, Result, View, ViewMut};

/// Lends tensors of one candle device to `action` as views, with a [`Queue`] that runs plans on them.
///
/// Nothing is copied: a view has its tensor's offset and strides, and an op that cannot take them
/// says so. `U32` passes for [`DType::I32`](crate::DType::I32). Outputs are written in place, which
/// their clones see too, and each must be the only tensor of the call in its storage.
///
/// The storages are locked meanwhile, so `action` must not use them through other tensors: that
/// can wait for ever. On a GPU, the work is ordered like that of candle's own ops.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use moekit::candle::with_views;
/// use moekit::ops::{SwiGlu, SwiGluArgs};
///
/// let device = Device::cuda_if_available(0)?;
/// let plan = moekit::candle::device(&device)?.plan(SwiGlu::new(3, 16))?;
/// let gate_up = Tensor::ones((3, 64), DType::BF16, &device)?.narrow(1, 32, 32)?;
/// let mut out = Tensor::zeros((3, 16), DType::BF16, &device)?;
/// with_views([&gate_up], [&mut out], |queue, [gate_up], [out]| {
///     queue.run(&plan, SwiGluArgs::new(gate_up, out))
/// })?;
/// let silu_of_one = moekit::bf16::from_f32(0.731);
/// assert_eq!(out.to_vec2::<moekit::bf16>()?, [[silu_of_one; 16]; 3]);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// A view cannot leave the call:
///
/// ```compile_fail
/// # let x = candle_core::Tensor::new(1f32, &candle_core::Device::Cpu).unwrap();
/// let view = moekit::candle::with_views([&x], [], |_, [view], []| Ok(view));
/// ```
pub fn with_views<const INPUTS: usize, const OUTPUTS: usize, T>(
    inputs: [&Tensor; INPUTS],
    outputs: [&mut Tensor; OUTPUTS],
    action: impl for<'a> FnOnce(&'a Queue, [View<'a>; INPUTS], [ViewMut<'a>; OUTPUTS]) -> Result<T>,
) -> Result<T> {
    let name = |index: usize| match index.checked_sub(INPUTS) {
        Some(output) => format!("outputs[{output}]"),
        None => format!("inputs[{index}]"),
    };
    lend("with_views", name, &inputs, outputs, |queue, inputs, outputs| {
        action(queue, std::array::from_fn(|index| inputs[index]), outputs)
    })
}

/// [`with_views`] for any number of inputs. `name` counts the inputs and then the outputs.
pub(super) fn lend<const OUTPUTS: usize, T>(
    op: &'static str,
    name: impl Fn(usize) -> String,
    inputs: &[&Tensor],
    outputs: [&mut Tensor; OUTPUTS],
    action: impl for<'a> FnOnce(&'a Queue, &[View<'a>], [ViewMut<'a>; OUTPUTS]) -> Result<T>,
) -> Result<T> {
    let read = inputs.iter().map(|tensor| Access { tensor, writes: false });
    let written = outputs.iter().map(|tensor| Access { tensor, writes: true });
    let accesses: Vec<_> = read.chain(written).collect();
    let Some(device) = accesses.first().map(|first| first.tensor.device()) else {
        return Err(Error::invalid(op, "inputs", "hold a tensor if outputs does not", inputs));
    };
    let queue = Queue::new(device)?;
    let mut guards = lock_all(&accesses).map_err(|Aliased(other, written)| {
        let rule = format!("not share its storage with `{}`", name(other));
        Error::invalid(op, name(written), rule, format_args!("views of the same memory"))
    })?;

    let (mut memories, mut views) = (Vec::new(), Vec::new());
    for (index, (Access { tensor, writes }, guard)) in accesses.iter().zip(&mut guards).enumerate()
    {
        let name = Name { of: &name, index };
        // An in-place op can replace a storage, so its type may no longer be the tensor's.
        let dtype = super::element_type(op, name, guard.storage().dtype())?;
        // Two candle devices of one GPU may have different streams.
        let Some(memory) = queue.memory(guard).filter(|_| tensor.device().same_device(device))
        else {
            return Err(Error::invalid(op, name, format!("be on {device:?}"), tensor.device()));
        };
        let (layout, operand) =
            (tensor.layout(), memory.operand(op, name, dtype, tensor.layout())?);
        let own_elements = !writes || operand.is_disjoint();
        require!(own_elements, op, name, "give each index its own element", layout);
        memories.push(memory);
        // SAFETY: `Memory::operand` checked the extent, and no view can outlive `action`.
        views.push(unsafe { queue.view(operand) });
    }
    // `lock_all` has made each output's storage exclusive.
    let (inputs, outputs) = views.split_at(inputs.len());
    action(&queue, inputs, std::array::from_fn(|index| ViewMut(outputs[index])))
}

/// Is spelled out only if there is an error.
#[derive(Clone, Copy)]
struct Name<'a> {
    of: &'a dyn Fn(usize) -> String,
    index: usize,
}

impl std::fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&(self.of)(self.index))
    }
}
