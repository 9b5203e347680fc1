//! The sending side of expert parallelism with a fixed capacity.

use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::{Dispatch, DispatchArgs, Dispatched};
use pyo3::prelude::*;

use super::quantize::fp8_scales;
use crate::call::Call;
use crate::dlpack::Object;
use crate::error::Result;

/// `most_rows` gives the number of ranks.
#[pyfunction]
pub fn dispatch(
    hidden_states: &Object<'_>,
    ids: &Object<'_>,
    weights: &Object<'_>,
    owners: &Object<'_>,
    codes: &Object<'_>,
    scales: &Object<'_>,
    row_ids: &Object<'_>,
    row_weights: &Object<'_>,
    slot_rows: &Object<'_>,
    slot_weights: &Object<'_>,
    most_rows: &Object<'_>,
    capacity: i64,
    power_of_two: bool,
) -> Result {
    let call = Call::new::<Dispatch>(hidden_states);
    let (hidden_states, ids) = (call.read("hidden_states", hidden_states)?, call.read("ids", ids)?);
    let (weights, owners) = (call.read("weights", weights)?, call.read("owners", owners)?);
    let out = Dispatched::new(
        Fp8::new(call.write("codes", codes)?, call.write("scales", scales)?, ScaleBlock::Row),
        call.write("row_ids", row_ids)?,
        call.write("row_weights", row_weights)?,
        call.write("slot_rows", slot_rows)?,
        call.write("slot_weights", slot_weights)?,
        call.write("most_rows", most_rows)?,
    );
    let [tokens, hidden] = call.sizes("hidden_states", hidden_states)?;
    let ([_, top_k], [experts]) = (call.sizes("ids", ids)?, call.sizes("owners", owners)?);
    let [ranks] = call.sizes("most_rows", out.most_rows.view())?;
    let op =
        Dispatch::new(tokens, top_k, experts, hidden, ranks, call.count("capacity", capacity)?);
    let op = op.dtype(hidden_states.dtype()).scales(fp8_scales(power_of_two));
    call.run(op, DispatchArgs::new(hidden_states, ids, weights, owners, out))
}
