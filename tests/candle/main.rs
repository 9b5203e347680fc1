//! The candle bridge. With the feature `candle-cuda` it runs on the default device, so
//! `MOEKIT_DEVICE=cuda` insists on a GPU.

mod layer;
mod refusals;
mod threads;
mod views;

use std::fmt::{Debug, Display};

use candle_core::{DType, Device, Result, Shape, Tensor};
use moekit::BackendKind;

fn device() -> Result<Device> {
    let best = moekit::Device::auto()?.id();
    match best.backend {
        BackendKind::Cuda if cfg!(feature = "candle-cuda") => Device::new_cuda(best.ordinal),
        _ => Ok(Device::Cpu),
    }
}

/// Converts on the host, since candle's GPU kernels lack some types.
fn tensor(values: &[f32], shape: impl Into<Shape>, dtype: DType, on: &Device) -> Result<Tensor> {
    Tensor::from_slice(values, shape.into(), &Device::Cpu)?.to_dtype(dtype)?.to_device(on)
}

fn full(value: f32, shape: impl Into<Shape>, dtype: DType, on: &Device) -> Result<Tensor> {
    let shape = shape.into();
    tensor(&vec![value; shape.elem_count()], shape, dtype, on)
}

fn random(seed: u64, shape: impl Into<Shape>, dtype: DType, on: &Device) -> Result<Tensor> {
    use rand::{Rng, SeedableRng};
    let (shape, mut rng) = (shape.into(), rand::rngs::SmallRng::seed_from_u64(seed));
    let values: Vec<_> = (0..shape.elem_count()).map(|_| rng.random_range(-0.5..0.5)).collect();
    tensor(&values, shape, dtype, on)
}

/// In row-major order, whatever the strides.
fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

#[track_caller]
fn assert_refused<T: Debug, E: Display>(outcome: std::result::Result<T, E>, message: &str) {
    match outcome {
        Ok(value) => panic!("expected {message:?}, but got {value:?}"),
        Err(error) => {
            assert!(error.to_string().contains(message), "{message:?} is not in: {error}")
        }
    }
}
