//! One call of one op: borrows its tensors, and runs it on their device and current stream.

use std::cell::{Cell, RefCell};
use std::hash::Hash;
use std::ptr;
use std::sync::Arc;

use dlpark::python::consumer::exchange::ExchangeApi;
use moekit::{BackendKind, DType, Device, DeviceId, Op, Plan, Stream, View, ViewMut};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::dlpack::{Borrowed, Description, Object};
use crate::error::{Error, Result};
use crate::interrupt::interruptibly;
use crate::plans;

/// As [`moekit::Plan::run`] asks.
const WORKSPACE_ALIGNMENT: usize = 256;

/// Views borrow from it, since it keeps their memory allocated.
pub struct Call<'py> {
    pub op: &'static str,
    /// The tensor that names the device, the stream and the allocator.
    anchor: Object<'py>,
    /// That of the anchor's type, which most operands share.
    exchange: Option<ExchangeApi>,
    /// The one that was last asked for, since opening takes a lock.
    device: Cell<Option<Device>>,
    operands: RefCell<Vec<Operand>>,
}

struct Operand {
    name: &'static str,
    tensor: Borrowed,
    written: bool,
}

/// A tensor that an op adds to its result.
pub enum Addend<'a> {
    None,
    /// It is the output itself.
    InPlace,
    Other(View<'a>),
}

impl<'py> Call<'py> {
    /// `anchor` is the operand that will be borrowed first.
    pub fn new<O: Op>(anchor: &Object<'py>) -> Self {
        Self::named(O::NAME, anchor)
    }

    /// For work that is not an op.
    pub fn named(op: &'static str, anchor: &Object<'py>) -> Self {
        Self {
            op,
            anchor: anchor.clone(),
            exchange: exchange_of(anchor),
            device: Cell::new(None),
            operands: RefCell::new(Vec::with_capacity(8)),
        }
    }

    pub fn read(&self, name: &'static str, object: &Object<'_>) -> Result<View<'_>> {
        let tensor = self.borrow(name, object)?;
        self.read_as(name, tensor.dtype(), tensor)
    }

    pub fn read_optional(
        &self,
        name: &'static str,
        object: Option<&Object<'_>>,
    ) -> Result<Option<View<'_>>> {
        object.map(|object| self.read(name, object)).transpose()
    }

    /// A list holds a tensor for each name, or none at all.
    pub fn read_list<const N: usize>(
        &self,
        names: [&'static str; N],
        objects: &[Object<'_>],
    ) -> Result<Option<[View<'_>; N]>> {
        if objects.len() != N && !objects.is_empty() {
            return Err(self.invalid(
                names[0],
                format_args!("be one of {N} tensors"),
                objects.len(),
            ));
        }
        let views = names.into_iter().zip(objects).map(|(name, object)| self.read(name, object));
        Ok(views.collect::<Result<Vec<_>>>()?.try_into().ok())
    }

    pub fn write(&self, name: &'static str, object: &Object<'_>) -> Result<ViewMut<'_>> {
        let tensor = self.borrow_mut(name, object)?;
        self.write_as(name, tensor.dtype(), tensor)
    }

    /// An op's input and its output. The input is `None` if it is the output itself.
    pub fn read_and_write(
        &self,
        (input_name, input): (&'static str, &Object<'_>),
        (out_name, out): (&'static str, &Object<'_>),
    ) -> Result<(Option<View<'_>>, ViewMut<'_>)> {
        let (input, out) = (self.borrow(input_name, input)?, self.borrow_mut(out_name, out)?);
        let apart = identity(&input) != identity(&out);
        let input = apart.then(|| self.read_as(input_name, input.dtype(), input)).transpose()?;
        let name = if apart { out_name } else { input_name };
        Ok((input, self.write_as(name, out.dtype(), out)?))
    }

    /// Comes after the output's [`Call::write`].
    pub fn addend(&self, name: &'static str, object: Option<&Object<'_>>) -> Result<Addend<'_>> {
        let Some(object) = object else { return Ok(Addend::None) };
        let tensor = self.borrow(name, object)?;
        let is_it = |other: &Operand| other.written && identity(&other.tensor) == identity(&tensor);
        if self.operands.borrow().iter().any(is_it) {
            return Ok(Addend::InPlace);
        }
        self.read_as(name, tensor.dtype(), tensor).map(Addend::Other)
    }

    /// With [`Call::read_as`], for an op that picks the element type itself.
    pub fn borrow(&self, name: &'static str, object: &Object<'_>) -> Result<Borrowed> {
        self.with_exchange(object, |api| Borrowed::to_read(self.op, name, object, api))
    }

    /// For a later call's [`Call::may_read_again`].
    pub fn describe(&self, object: &Object<'_>) -> Option<Description> {
        self.with_exchange(object, |api| Description::lent(object, api))
    }

    /// Whether reading `object` would give the view that an earlier call made of a tensor described
    /// as `before`. Comes after the anchor and all outputs, and the caller keeps `object` alive.
    pub fn may_read_again(&self, object: &Object<'_>, before: &Description) -> bool {
        let operands = self.operands.borrow();
        let anchor = &operands[0].tensor;
        let mut outputs = operands.iter().filter(|operand| operand.written);
        before.device == anchor.device
            && self.with_exchange(object, |api| before.confirm(object, api)) == Some(anchor.stream)
            && !outputs.any(|output| output.tensor.footprint.may_overlap(&before.footprint))
    }

    fn with_exchange<T>(
        &self,
        object: &Object<'_>,
        work: impl FnOnce(Option<&ExchangeApi>) -> T,
    ) -> T {
        if object.get_type_ptr() == self.anchor.get_type_ptr() {
            work(self.exchange.as_ref())
        } else {
            work(exchange_of(object).as_ref())
        }
    }

    /// With [`Call::write_as`], likewise.
    pub fn borrow_mut(&self, name: &'static str, object: &Object<'_>) -> Result<Borrowed> {
        Borrowed::new(self.op, name, object)
    }

    pub fn read_as(
        &self,
        name: &'static str,
        dtype: Option<DType>,
        tensor: Borrowed,
    ) -> Result<View<'_>> {
        self.admit(
            Operand { name, tensor, written: false },
            dtype,
            |device, at, dtype, shape, strides| {
                // SAFETY: DLPack describes live memory. `operands` holds it until the work is queued,
                // and the producer orders later writes and its release on the stream that `run` uses.
                unsafe {
                    View::from_raw(device, ptr::with_exposed_provenance(at), dtype, shape, strides)
                }
            },
        )
    }

    pub fn write_as(
        &self,
        name: &'static str,
        dtype: Option<DType>,
        tensor: Borrowed,
    ) -> Result<ViewMut<'_>> {
        if !tensor.is_writable() {
            return Err(self.invalid(name, "be writable", format_args!("a read-only tensor")));
        }
        self.admit(
            Operand { name, tensor, written: true },
            dtype,
            |device, at, dtype, shape, strides| {
                let address = ptr::with_exposed_provenance_mut(at);
                // SAFETY: as in `read_as`. It is writable, and `admit` refuses any overlap with it.
                unsafe { ViewMut::from_raw(device, address, dtype, shape, strides) }
            },
        )
    }

    fn admit<V>(
        &self,
        new: Operand,
        dtype: Option<DType>,
        view: impl FnOnce(Device, usize, DType, &[usize], &[usize]) -> moekit::Result<V>,
    ) -> Result<V> {
        let (name, tensor, at) = (new.name, &new.tensor, &new.tensor.footprint);
        let Some(dtype) = dtype.filter(|dtype| dtype.bits().max(8) == 8 * at.element_bytes) else {
            let seen = tensor.type_name();
            return Err(self.invalid(
                name,
                "have a type that this op takes",
                format_args!("{seen}"),
            ));
        };
        let (mut shape, mut strides) = (at.shape, at.strides);
        let (shape, strides) = (&mut shape[..at.rank], &mut strides[..at.rank]);
        // Producers count 4-bit elements in pairs, and the library counts each one.
        if let (4, [.., size], [outer @ .., last]) = (dtype.bits(), &mut *shape, &mut *strides) {
            if *size > 1 && *last != 1 {
                return Err(self.invalid(name, "have stride 1 along its last axis", *last));
            }
            (*size, *last) = (size.saturating_mul(2), 1);
            outer.iter_mut().for_each(|stride| *stride = stride.saturating_mul(2));
        }
        let view = match view(self.open(tensor.device)?, at.address, dtype, shape, strides) {
            Err(moekit::Error::Invalid { operand, rule, seen, .. }) => {
                let name = format!("{name}.{operand}");
                return Err(self.invalid(&name, rule, format_args!("{seen}")));
            }
            view => view?,
        };
        let mut operands = self.operands.borrow_mut();
        // Work on another library's stream would not be ordered with the op.
        let on_gpu = tensor.device.backend != BackendKind::Cpu;
        let anchor = operands.first().filter(|old| on_gpu && old.tensor.device == tensor.device);
        if let Some(anchor) = anchor.filter(|old| old.tensor.stream != tensor.stream) {
            let rule = format_args!("have the same current stream as `{}`", anchor.name);
            return Err(self.invalid(name, rule, format_args!("{:#x}", tensor.stream)));
        }
        let clashes = |old: &&Operand| {
            (old.written || new.written)
                && old.tensor.device == tensor.device
                && old.tensor.footprint.may_overlap(at)
        };
        if let Some(old) = operands.iter().find(clashes) {
            let rule = format_args!("not overlap `{}`", old.name);
            return Err(self.invalid(name, rule, format_args!("views of the same memory")));
        }
        operands.push(new);
        Ok(view)
    }

    fn open(&self, id: DeviceId) -> Result<Device> {
        let known = self.device.get().filter(|device| device.id() == id);
        let device = known.map_or_else(|| Device::open(id), Ok)?;
        self.device.set(Some(device));
        Ok(device)
    }

    pub fn invalid(
        &self,
        name: &str,
        rule: impl std::fmt::Display,
        seen: impl std::fmt::Debug,
    ) -> Error {
        Error::invalid(self.op, name, rule, seen)
    }

    /// Plans `op`, or finds its plan, and queues it. The GIL is released meanwhile.
    pub fn run<'a, O: Op<Args<'a>: Send> + Eq + Hash>(
        &'a self,
        op: O,
        args: O::Args<'a>,
    ) -> Result {
        self.run_in(op, args, None)
    }

    /// The size of a workspace for [`Call::run_in`], wherever it starts.
    pub fn workspace_bytes<O: Op + Eq + Hash>(&self, op: O) -> Result<usize> {
        Ok(self.plan(op)?.workspace_bytes().saturating_add(WORKSPACE_ALIGNMENT))
    }

    fn plan<O: Op + Eq + Hash>(&self, op: O) -> Result<Arc<Plan<O>>> {
        let id = self.operands.borrow()[0].tensor.device;
        Ok(plans::find(self.open(id)?, op)?)
    }

    /// [`Call::run`] in the caller's workspace, if there is one.
    pub fn run_in<'a, O: Op<Args<'a>: Send> + Eq + Hash>(
        &'a self,
        op: O,
        args: O::Args<'a>,
        workspace: Option<&Object<'_>>,
    ) -> Result {
        let plan = self.plan(op)?;
        let bytes = plan.workspace_bytes();
        let lent = match workspace {
            Some(given) => Some(self.aligned_workspace(given, bytes)?),
            None if bytes > 0 => self.lent_workspace(bytes)?,
            None => None,
        };
        self.on_stream(move |stream| match lent {
            None if bytes > 0 => plan.run(stream, args, stream.workspace(bytes)?.view_mut()),
            lent => plan.run(stream, args, lent),
        })
    }

    /// Lends `work` the anchor's current stream, without the GIL. Only frozen tensors may leave it.
    pub fn on_stream<T: Send>(
        &self,
        work: impl FnOnce(&Stream) -> moekit::Result<T> + Send,
    ) -> Result<T> {
        let (id, handle) = {
            let anchor = &self.operands.borrow()[0].tensor;
            (anchor.device, anchor.stream)
        };
        let device = self.open(id)?;
        self.anchor.py().detach(move || {
            // SAFETY: it is the producer's current stream on this device, and is not kept.
            let stream =
                unsafe { Stream::from_raw(device, ptr::with_exposed_provenance_mut(handle)) };
            // A GPU only queues the work.
            if id.backend == BackendKind::Cpu {
                interruptibly(stream, work)
            } else {
                Ok(work(&stream)?)
            }
        })
    }

    /// Scratch memory from PyTorch's allocator, which is quick and knows about graph capture.
    fn lent_workspace(&self, bytes: usize) -> Result<Option<ViewMut<'_>>> {
        static ALLOCATE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let allocate = ALLOCATE.import(self.anchor.py(), "moekit._interop", "workspace")?;
        // PyTorch aligns a CPU's memory to only 64 bytes.
        let tensor = allocate.call1((&self.anchor, bytes + WORKSPACE_ALIGNMENT))?;
        (!tensor.is_none()).then(|| self.aligned_workspace(&tensor, bytes)).transpose()
    }

    /// Whether a tensor is large enough does not depend on its address.
    fn aligned_workspace(&self, tensor: &Object<'_>, bytes: usize) -> Result<ViewMut<'_>> {
        const NAME: &str = "workspace";
        let whole = self.write(NAME, tensor)?;
        let (seen, needed) = (whole.view(), bytes.saturating_add(WORKSPACE_ALIGNMENT));
        let size = seen.shape().iter().product::<usize>() * seen.dtype().bits() / 8;
        if size < needed {
            return Err(self.invalid(NAME, format_args!("hold {needed} bytes"), size));
        }
        let address = seen.as_ptr().addr();
        let skipped = address.next_multiple_of(WORKSPACE_ALIGNMENT) - address;
        let refuse = |_| self.invalid(NAME, "be contiguous", format_args!("other strides"));
        Ok(whole
            .reinterpret(DType::U8, &[size])
            .map_err(refuse)?
            .narrow(0, skipped..skipped + bytes)?)
    }
}

/// Equal for two tensors that have the same elements in the same places.
fn identity(tensor: &Borrowed) -> impl PartialEq + use<> {
    (tensor.device, tensor.element, tensor.footprint)
}

/// A failure comes up again, with the operand's name, in [`Borrowed::new`].
fn exchange_of(object: &Object<'_>) -> Option<ExchangeApi> {
    ExchangeApi::from_object(object.as_borrowed()).ok().flatten()
}
