//! Borrowed, strided views.

use std::ffi::c_void;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{Allocation, Operand};
use crate::error::require;
use crate::{DType, Device, Result};

/// A read-only view of device memory. Shapes and strides count elements, for 4-bit types too.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(crate) operand: Operand,
    pub(crate) device: Device,
    /// `None` for foreign memory.
    pub(crate) allocation: Option<&'a Arc<Allocation>>,
}

/// An exclusive view of device memory.
#[derive(Debug)]
pub struct ViewMut<'a>(pub(crate) View<'a>);

impl<'a> View<'a> {
    pub(super) fn owned_by(allocation: &'a Arc<Allocation>, operand: Operand) -> Self {
        Self { operand, device: allocation.device, allocation: Some(allocation) }
    }

    /// Views memory that another library owns.
    ///
    /// # Safety
    /// Every element must lie in memory of `device`. Until all work that is given the view has
    /// finished, graph replays included, that memory must stay allocated, and writes to it must be
    /// ordered with that work.
    pub unsafe fn from_raw(
        device: Device,
        address: *const c_void,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        const OP: &str = "from_raw";
        let operand = Operand::strided(OP, address.expose_provenance(), dtype, shape, strides)?;
        require!(operand.is_empty() || !address.is_null(), OP, "address", "not be null", address);
        operand.check_element_alignment(OP)?;
        Ok(Self { operand, device, allocation: None })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.operand.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.operand.shape()
    }

    /// The distance between neighbours along each axis.
    pub fn strides(&self) -> &[usize] {
        self.operand.strides()
    }

    /// The address of the first element, for handing to another library.
    pub fn as_ptr(&self) -> *const c_void {
        self.operand.as_ptr()
    }

    /// Keeps `range` of one axis.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        Ok(Self { operand: self.operand.narrow(axis, range)?, ..self })
    }

    /// Swaps two axes, without moving data.
    pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
        Ok(Self { operand: self.operand.transpose(first, second)?, ..self })
    }

    /// Reads the bytes of a contiguous view with another type, another shape or both.
    pub fn reinterpret(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        Ok(Self { operand: self.operand.reinterpret(dtype, shape)?, ..self })
    }
}

impl ViewMut<'_> {
    /// Views memory that another library owns.
    ///
    /// # Safety
    /// As for [`View::from_raw`]. The memory must also be writable, and no other operand of the
    /// same call may share an element with it.
    pub unsafe fn from_raw(
        device: Device,
        address: *mut c_void,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        // SAFETY: the caller's promise includes that of `View::from_raw`.
        let view = unsafe { View::from_raw(device, address, dtype, shape, strides) }?;
        let disjoint = view.operand.is_disjoint();
        require!(disjoint, "from_raw", "strides", "give each index its own element", strides);
        Ok(Self(view))
    }

    /// Borrows it for reading.
    pub fn view(&self) -> View<'_> {
        self.0
    }

    /// Borrows it again for writing, so that it can be passed on and used afterwards.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.0)
    }

    /// See [`View::narrow`].
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.0.narrow(axis, range).map(Self)
    }

    /// See [`View::transpose`].
    pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
        self.0.transpose(first, second).map(Self)
    }

    /// See [`View::reinterpret`].
    pub fn reinterpret(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        self.0.reinterpret(dtype, shape).map(Self)
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (dtype, shape, strides) = (self.dtype(), self.shape(), self.strides());
        write!(f, "{dtype:?} {shape:?} with strides {strides:?} on {}", self.device.id())
    }
}
