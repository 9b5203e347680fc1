//! Plans `dispatch.cu`.

use std::sync::Arc;

use super::params::dispatch::DispatchParams;
use super::params::rows::{Integers, Matrices, ROW_THREADS};
use super::rows::row_packs;
use super::{Entry, GpuDriver, Launch};
use crate::backend::{Kernel, Planning};
use crate::format::Fp8Scales;
use crate::ops::Dispatch;
use crate::ops::dispatch::BoundDispatch;
use crate::{Result, Stream};

pub(super) struct DispatchKernel {
    op: Dispatch,
    assign: Entry<DispatchParams>,
    send: Entry<DispatchParams>,
}

pub(super) fn plan(
    driver: &Arc<dyn GpuDriver>,
    op: &Dispatch,
    _: &Planning<'_>,
) -> Result<DispatchKernel> {
    let load = |symbol| Entry::load(driver, "dispatch", symbol);
    Ok(DispatchKernel { op: *op, assign: load("dispatch_assign")?, send: load("dispatch_send")? })
}

impl Kernel<Dispatch> for DispatchKernel {
    unsafe fn enqueue(&self, stream: &Stream, args: &BoundDispatch, _: usize) -> Result<()> {
        let (op, out) = (&self.op, &args.out);
        let params = DispatchParams {
            hidden_states: Matrices::of(&args.hidden_states),
            ids: Integers::optional(Some(&args.ids)),
            weights: args.weights.as_ptr(),
            owners: args.owners.as_ptr(),
            codes: Matrices::of(&out.rows.codes),
            scales: out.rows.scales.as_ptr(),
            scale_strides: [0, 1].map(|axis| out.rows.scales.strides()[axis] as i64),
            row_ids: Matrices::of(&out.ids),
            row_weights: Matrices::of(&out.weights),
            slot_rows: out.slot_rows.as_ptr(),
            slot_weights: out.slot_weights.as_ptr(),
            most_rows: out.most_rows.as_ptr(),
            tokens: op.tokens as i32,
            top_k: op.top_k as i32,
            experts: op.experts as i32,
            hidden: op.hidden as i32,
            ranks: op.ranks as i32,
            capacity: op.capacity as i32,
            power_of_two: (op.scales == Fp8Scales::PowerOfTwo).into(),
        };
        // SAFETY: `bind` checked every operand, and the kernels bound the ids, the ranks and the rows.
        unsafe {
            self.assign.launch(stream, &Launch::new(op.ranks as u32, ROW_THREADS), &params)?;
            self.send.launch(stream, &row_packs(op.tokens, op.hidden), &params)
        }
    }
}
