//! Owned device memory, and views of it.

mod allocation;
mod operand;
mod view;

use std::fmt;
use std::sync::Arc;

pub(crate) use allocation::{Allocation, Releases};
pub(crate) use operand::{MAX_RANK, Operand};
pub use view::{View, ViewMut};

use crate::{DType, Result};

/// A dense, row-major array that belongs to the [`Stream`](crate::Stream) that made it.
///
/// Work is asynchronous, so a borrow ends before the kernel does. Stream order makes that sound:
/// only the owning stream may use the tensor, and dropping it queues the free there.
pub struct Tensor {
    pub(crate) allocation: Arc<Allocation>,
    pub(crate) operand: Operand,
}

impl Tensor {
    /// The element type.
    pub fn dtype(&self) -> DType {
        self.operand.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.operand.shape()
    }

    /// Borrows all of it for reading.
    pub fn view(&self) -> View<'_> {
        View::owned_by(&self.allocation, self.operand)
    }

    /// Borrows all of it for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.view())
    }

    /// All of its memory, the spare half of a last 4-bit byte included.
    pub(crate) fn whole_bytes(&mut self) -> Result<ViewMut<'_>> {
        let Allocation { address, bytes, .. } = *self.allocation;
        let operand = Operand::dense("allocate", address, DType::U8, &[bytes])?;
        Ok(ViewMut(View::owned_by(&self.allocation, operand)))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tensor").field(&self.view()).finish()
    }
}

/// A read-only tensor that every stream of its device may use, made by
/// [`Stream::freeze`](crate::Stream::freeze). Clones share the memory; dropping the last one waits
/// for the device.
#[derive(Debug, Clone)]
pub struct Frozen(pub(crate) Arc<Tensor>);

impl Frozen {
    /// Borrows all of it for reading.
    pub fn view(&self) -> View<'_> {
        self.0.view()
    }
}
