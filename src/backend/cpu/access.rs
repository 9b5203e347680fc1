//! Reading and writing operands that lie in host memory.

use crate::tensor::Operand;

impl Operand {
    /// The element at `index`. Axes that `index` leaves out are at 0.
    #[inline(always)]
    pub(super) fn element<T>(&self, index: &[usize]) -> *mut T {
        debug_assert_eq!(8 * size_of::<T>(), self.dtype.bits());
        debug_assert!(index.iter().zip(self.shape()).all(|(i, size)| i < size));
        let strides = &self.strides()[..index.len()];
        let offset = index.iter().zip(strides).map(|(i, stride)| i * stride).sum();
        self.as_ptr::<T>().wrapping_add(offset)
    }

    /// The last axis, at `index` of the others.
    ///
    /// # Safety
    /// The operand was bound on the CPU with a last stride of 1, is not empty and has elements of
    /// `T`'s size; `index` is in range; and nothing writes the row meanwhile.
    pub(super) unsafe fn row<T>(&self, index: &[usize]) -> &[T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.element(index), self.shape()[index.len()]) }
    }

    /// # Safety
    /// As for [`Operand::row`]; it was bound for writing, and nothing else uses the row meanwhile.
    #[expect(clippy::mut_from_ref, reason = "threads write different rows of one operand")]
    pub(super) unsafe fn row_mut<T>(&self, index: &[usize]) -> &mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.element(index), self.shape()[index.len()]) }
    }
}
