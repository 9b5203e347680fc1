//! Plans: the only route from safe code to a kernel.

use std::fmt;
use std::sync::Arc;

use crate::backend::{ALLOCATION_ALIGNMENT, Kernel, Planning, Ranking};
use crate::bind::Binder;
use crate::error::require;
use crate::{Device, Error, Result, Stream, ViewMut};

/// A descriptor: the sizes and types of one problem. See [`ops`](crate::ops) for all of them.
#[expect(private_bounds, reason = "sealed: memory safety rests on `Checked::bind`")]
pub trait Op: Checked + Clone + fmt::Debug + Send + Sync + 'static {
    /// The op's name in errors.
    const NAME: &'static str;
    /// The operands of one run.
    type Args<'a>;
}

/// The checks that an op makes once for every backend.
pub(crate) trait Checked {
    /// The operands as checked addresses.
    type Bound;

    /// Checks the descriptor's sizes and types.
    fn validate(&self) -> Result<()>;

    /// Checks every operand against the descriptor. Kernels trust the result, except for the values
    /// in device memory, which they bound themselves.
    fn bind(&self, args: <Self as Op>::Args<'_>, binder: &mut Binder<'_>) -> Result<Self::Bound>
    where
        Self: Op;
}

/// Controls which kernel [`Device::plan_with`] picks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PlanOptions {
    pub(crate) kernel: Option<String>,
    pub(crate) max_compute_units: Option<usize>,
    pub(crate) batch_invariant: bool,
    pub(crate) without_pdl: bool,
}

impl PlanOptions {
    /// Leaves every choice to the planner.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forces one of [`Plan::alternatives`]. Kernel names may change between releases.
    #[must_use]
    pub fn kernel(mut self, name: impl Into<String>) -> Self {
        self.kernel = Some(name.into());
        self
    }

    /// Keeps GPU GEMMs to this many multiprocessors, leaving the rest for communication.
    #[must_use]
    pub fn max_compute_units(mut self, units: usize) -> Self {
        self.max_compute_units = Some(units);
        self
    }

    /// Whether to use only kernels that give a row the same bits whatever the number of rows and
    /// whatever the others hold. On a GPU that is slower for block-FP8 GEMMs with few rows, for
    /// layers with few tokens, and on Hopper for MXFP4 layers with many. Everything else has this
    /// property anyway.
    #[must_use]
    pub fn batch_invariant(mut self, invariant: bool) -> Self {
        self.batch_invariant = invariant;
        self
    }

    /// Whether a kernel may set itself up while the one before it on the stream still runs, which
    /// NVIDIA calls programmatic dependent launch. It is on by default, and changes no result.
    #[must_use]
    pub fn pdl(mut self, allowed: bool) -> Self {
        self.without_pdl = !allowed;
        self
    }
}

/// A checked descriptor and the kernel chosen for it. Immutable, so threads and streams can share
/// it.
#[derive(Clone)]
pub struct Plan<O: Op> {
    op: O,
    device: Device,
    kernel: Arc<dyn Kernel<O>>,
    pdl: bool,
}

impl<O: Op> Plan<O> {
    pub(crate) fn new(device: Device, op: O, options: &PlanOptions) -> Result<Self> {
        op.validate()?;
        let units = options.max_compute_units;
        require!(units != Some(0), O::NAME, "max_compute_units", "be at least 1", 0);
        let kernel = device.kernels().plan(&op, &Planning { device, options })?;
        let plan = Self { op, device, kernel: kernel.into(), pdl: !options.without_pdl };
        if let Some(forced) = options.kernel.as_ref().filter(|forced| *forced != plan.kernel()) {
            let reason = format!("kernel {forced:?} is none of {:?}", plan.alternatives());
            return Err(Error::unsupported(O::NAME, device.id(), reason));
        }
        Ok(plan)
    }

    /// The descriptor that was planned.
    pub fn op(&self) -> &O {
        &self.op
    }

    /// The name of the chosen kernel.
    pub fn kernel(&self) -> &str {
        self.kernel.name()
    }

    /// Every kernel of this device that can run the problem, the preferred one first.
    pub fn alternatives(&self) -> Vec<String> {
        self.kernel.ranking().map_or_else(|| vec![self.kernel().to_owned()], Ranking::names)
    }

    /// Why this kernel was chosen, with the planner's estimate for each alternative. It is text for
    /// people, and its form may change between releases.
    pub fn explanation(&self) -> String {
        let only = || format!("{} is the only kernel for this op", self.kernel());
        self.kernel.ranking().map_or_else(only, Ranking::to_string)
    }

    /// The scratch memory that [`Plan::run`] needs. It differs between devices and releases, except
    /// for the [ops that never need any](crate::ops#workspaces).
    pub fn workspace_bytes(&self) -> usize {
        self.kernel.workspace_bytes()
    }

    /// Checks the operands and queues the op on `stream`.
    ///
    /// `workspace` is a contiguous view of at least [`Plan::workspace_bytes`], aligned to 256 bytes,
    /// or `None` if that is 0. Its contents do not matter, and are not kept.
    pub fn run<'w>(
        &self,
        stream: &Stream,
        args: O::Args<'_>,
        workspace: impl Into<Option<ViewMut<'w>>>,
    ) -> Result<()> {
        // SAFETY: `with_bound` checked every operand against the planned descriptor.
        self.with_bound(stream, args, workspace.into(), |kernel, bound, workspace| unsafe {
            kernel.enqueue(stream, bound, workspace)
        })
    }

    /// Calls `action` with the kernel, its checked operands and its workspace.
    #[inline]
    pub(crate) fn with_bound<T>(
        &self,
        stream: &Stream,
        args: O::Args<'_>,
        workspace: Option<ViewMut<'_>>,
        action: impl FnOnce(&dyn Kernel<O>, &<O as Checked>::Bound, usize) -> Result<T>,
    ) -> Result<T> {
        let device = self.device.id();
        require!(stream.device().id() == device, O::NAME, "stream", "be on {device}", stream);
        stream.pdl.set(self.pdl);
        let mut binder = Binder::new(O::NAME, stream);
        // `?` would copy the operands, which take a kilobyte.
        match self.op.bind(args, &mut binder) {
            Ok(ref bound) => {
                action(&*self.kernel, bound, self.bind_workspace(workspace, &mut binder)?)
            }
            Err(error) => Err(error),
        }
    }

    fn bind_workspace(&self, view: Option<ViewMut<'_>>, binder: &mut Binder<'_>) -> Result<usize> {
        const NAME: &str = "workspace";
        let needed = self.workspace_bytes();
        if needed == 0 {
            return Ok(ALLOCATION_ALIGNMENT);
        }
        let given = view.map(|view| binder.whole_bytes(NAME, view.0)).transpose()?;
        let (address, bytes) = given.map_or((0, 0), |given| (given.address, given.bytes()));
        require!(bytes >= needed, O::NAME, NAME, "hold {needed} bytes", bytes);
        let aligned = address.is_multiple_of(ALLOCATION_ALIGNMENT);
        let seen = format_args!("{address:#x}");
        require!(aligned, O::NAME, NAME, "be aligned to {ALLOCATION_ALIGNMENT} bytes", seen);
        Ok(address)
    }
}

impl<O: Op> fmt::Debug for Plan<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({:?} by {} on {})", self.op, self.kernel(), self.device.id())
    }
}
