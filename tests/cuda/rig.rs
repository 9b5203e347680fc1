//! Runs a problem with each of its kernels, captured and not.

use std::cell::RefCell;

use moekit::{DType, Op, Plan, PlanOptions, Result, Stream, Tensor, ViewMut};

use crate::driver::{Driver, Launch};

pub struct Rig<'a> {
    driver: &'a Driver,
    pub stream: Stream,
    pub options: PlanOptions,
    pub launches: RefCell<Vec<Launch>>,
}

impl<'a> Rig<'a> {
    pub fn new(driver: &'a Driver, ordinal: usize) -> Result<Self> {
        let (options, launches) = Default::default();
        let stream = driver.device(ordinal).stream()?;
        Ok(Self { driver, stream, options, launches })
    }

    pub fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.stream.zeros(dtype, shape)
    }

    /// With `has_work`, something has to be launched.
    pub fn each_kernel<O: Op>(
        &self,
        op: O,
        has_work: bool,
        mut run: impl FnMut(&Plan<O>, ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let (stream, device) = (&self.stream, self.stream.device());
        for name in device.plan_with(op.clone(), &self.options)?.alternatives() {
            let plan = device.plan_with(op.clone(), &self.options.clone().kernel(name))?;
            let mut workspace = stream.workspace(plan.workspace_bytes())?;
            let graph = stream.capture(|| run(&plan, workspace.view_mut()))?;
            assert_eq!(self.driver.take_launches(), [], "{plan:?} ran while it was captured");
            graph.replay(stream)?;
            let replayed = self.driver.take_launches();
            run(&plan, workspace.view_mut())?;
            assert_eq!(self.driver.take_launches(), replayed, "{plan:?}");
            assert!(!has_work || !replayed.is_empty(), "{plan:?} launched nothing");
            self.launches.borrow_mut().extend(replayed);
        }
        Ok(())
    }
}

/// `[matrices, rows, columns]`, or `[rows, columns]`.
pub fn stacked(matrices: Option<usize>, matrix: [usize; 2]) -> Vec<usize> {
    matrices.into_iter().chain(matrix).collect()
}

pub fn none_is_zero(sizes: &[usize]) -> bool {
    !sizes.contains(&0)
}
