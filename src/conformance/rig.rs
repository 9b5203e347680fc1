//! What a case runs on: a stream, and outputs that reveal missing and stray writes.

use super::Outcome;
use crate::{DType, Device, Element, Error, Op, Plan, PlanOptions, Stream, Tensor, View, ViewMut};

/// As a float of any width this is NaN, and as an integer -1.
const POISON: u8 = 0xFF;
const GUARD: u8 = 0xA5;
const GUARD_BYTES: usize = 1024;

pub struct Rig {
    pub device: Device,
    pub stream: Stream,
}

impl Rig {
    pub fn new(device: Device) -> crate::Result<Self> {
        Ok(Self { device, stream: device.stream()? })
    }

    /// Runs `check` once for each kernel that can run `op`, and names the one that fails.
    pub fn each_kernel<O: Op>(&self, op: O, check: impl FnMut(&Plan<O>) -> Outcome) -> Outcome {
        self.each_kernel_with(op, &PlanOptions::new(), check)
    }

    pub fn each_kernel_with<O: Op>(
        &self,
        op: O,
        options: &PlanOptions,
        mut check: impl FnMut(&Plan<O>) -> Outcome,
    ) -> Outcome {
        for name in self.device.plan_with(op.clone(), options)?.alternatives() {
            let plan = self.device.plan_with(op.clone(), &options.clone().kernel(&name))?;
            check(&plan).map_err(|error| format!("kernel {name}: {error}"))?;
        }
        Ok(())
    }

    /// Runs a plan with a poisoned, guarded workspace of exactly the size that it asks for.
    pub fn run<O: Op>(&self, plan: &Plan<O>, args: O::Args<'_>) -> Outcome {
        let mut workspace = self.output(DType::U8, &[plan.workspace_bytes()])?;
        plan.run(&self.stream, args, workspace.view_mut())?;
        workspace.check_guards(self).map_err(|error| format!("workspace: {error}").into())
    }

    /// A poisoned tensor between guard bytes.
    pub fn output(&self, dtype: DType, shape: &[usize]) -> Outcome<Guarded> {
        let bytes = shape.iter().product::<usize>() * dtype.bits() / 8;
        let mut whole = self.stream.zeros(DType::U8, &[bytes + 2 * GUARD_BYTES])?;
        self.stream.fill(whole.view_mut(), GUARD)?;
        let mut guarded = Guarded { whole, bytes, dtype, shape: shape.to_vec() };
        self.stream.fill(guarded.view_mut(), POISON)?;
        Ok(guarded)
    }
}

pub struct Guarded {
    whole: Tensor,
    bytes: usize,
    dtype: DType,
    shape: Vec<usize>,
}

impl Guarded {
    pub fn view(&self) -> View<'_> {
        let inner = self.whole.view().narrow(0, GUARD_BYTES..GUARD_BYTES + self.bytes);
        inner
            .and_then(|inner| inner.reinterpret(self.dtype, &self.shape))
            .expect("sized by `output`")
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let inner = self.whole.view_mut().narrow(0, GUARD_BYTES..GUARD_BYTES + self.bytes);
        inner
            .and_then(|inner| inner.reinterpret(self.dtype, &self.shape))
            .expect("sized by `output`")
    }

    /// Checks the guards, and downloads what lies between them.
    pub fn read<T: Element>(&self, rig: &Rig) -> Outcome<Vec<T>> {
        self.check_guards(rig)?;
        Ok(rig.stream.download(self.view())?)
    }

    pub fn read_bytes(&self, rig: &Rig) -> Outcome<Vec<u8>> {
        self.check_guards(rig)?;
        Ok(rig.stream.download_bytes(self.view())?)
    }

    pub fn check_guards(&self, rig: &Rig) -> Outcome {
        for (side, start) in [("before", 0), ("after", GUARD_BYTES + self.bytes)] {
            let guard = rig
                .stream
                .download::<u8>(self.whole.view().narrow(0, start..start + GUARD_BYTES)?)?;
            let hit = guard.iter().position(|&byte| byte != GUARD);
            ensure!(
                hit.is_none(),
                "byte {hit:?} of the guard {side} {:?} was written",
                self.view()
            );
        }
        Ok(())
    }
}

/// Checks for [`Error::Invalid`] on `operand`, with a rule and a value that contain these texts.
pub fn expect_invalid<T>(
    result: crate::Result<T>,
    operand: &str,
    rule: &str,
    seen: &str,
) -> Outcome {
    match result {
        Err(Error::Invalid { operand: o, rule: r, seen: s, .. })
            if o == operand && r.contains(rule) && s.contains(seen) =>
        {
            Ok(())
        }
        Err(other) => {
            Err(format!("expected `{operand}`, {rule:?} and {seen:?} in: {other}").into())
        }
        Ok(_) => Err(format!("a bad `{operand}` was accepted").into()),
    }
}
