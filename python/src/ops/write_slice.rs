//! Writing a slab into a larger tensor.

use moekit::ops::{WriteSlice, WriteSliceArgs};
use pyo3::prelude::*;

use crate::call::Call;
use crate::dlpack::Object;
use crate::error::Result;

#[pyfunction]
pub fn write_slice(
    source: &Object<'_>,
    position: Option<&Object<'_>>,
    dest: &Object<'_>,
    starts: Vec<i64>,
    axis: i64,
) -> Result {
    let call = Call::new::<WriteSlice>(dest);
    let (dest, source) = (call.borrow_mut("dest", dest)?, call.borrow("source", source)?);
    if source.element != dest.element {
        let rule = format_args!("have the type of `dest`, {}", dest.type_name());
        return Err(call.invalid("source", rule, format_args!("{}", source.type_name())));
    }
    let dtype = dest.same_size_integer();
    let (dest, source) =
        (call.write_as("dest", dtype, dest)?, call.read_as("source", dtype, source)?);

    let rank = source.shape().len();
    if starts.len() != rank || starts.iter().any(|&start| start < 0) {
        let rule = format_args!("be {rank} indices that are not negative");
        return Err(call.invalid("starts", rule, starts));
    }
    let range = |(&start, size)| start as usize..start as usize + size;
    let window: Vec<_> = starts.iter().zip(source.shape()).map(range).collect();
    let mut op = WriteSlice::new(source.dtype(), dest.view().shape(), &window);
    let mut args = WriteSliceArgs::new(dest, source);
    if let Some(position) = call.read_optional("position", position)? {
        let from_front = if axis < 0 { axis + rank as i64 } else { axis };
        let Ok(axis) = from_front.try_into() else {
            return Err(call.invalid("axis", format_args!("be at least -{rank}"), axis));
        };
        (op, args) = (op.moving_along(axis), args.position(position));
    }
    call.run(op, args)
}
