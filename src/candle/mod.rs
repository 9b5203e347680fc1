//! The ops and the layer on [candle](candle_core) tensors, behind the feature `candle`.
//!
//! [`Layer`] is a candle module, and [`with_views`] runs any op of [`ops`](crate::ops). Both use
//! candle's memory where it lies, and compute no gradients. Tensors on a GPU need the feature
//! `candle-cuda`.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use moekit::candle::{Layer, quantize};
//! use moekit::ops::{ExpertWeights, MoeConfig, MoeWeights, RouterWeights};
//!
//! let device = Device::cuda_if_available(0)?;
//! let config = MoeConfig::new(4, 2, 128, 128);
//! let weight = quantize(&Tensor::randn(0f32, 0.1, (4, 128, 128), &device)?, config.format)?;
//! let experts = ExpertWeights::new(weight.clone(), weight.clone(), weight);
//! let router = RouterWeights::new(Tensor::randn(0f32, 0.1, (4, 128), &device)?);
//! let layer = Layer::new(config, MoeWeights::new(experts).router(router))?;
//!
//! let hidden_states = Tensor::ones((2, 5, 128), DType::BF16, &device)?;
//! assert_eq!(layer.forward(&hidden_states)?.dims(), [2, 5, 128]);
//! # Ok::<(), candle_core::Error>(())
//! ```

#[cfg(feature = "candle-cuda")]
mod cuda;
mod layer;
mod locks;
mod memory;
mod quantize;
mod queue;
mod rows;
mod views;

use candle_core::DeviceLocation;

pub use layer::Layer;
pub use quantize::quantize;
pub use queue::Queue;
pub use views::with_views;

use crate::{BackendKind, DType, Device, DeviceId, Error, Result};

/// Opens the device that holds the tensors of a candle device, to plan ops on it.
pub fn device(device: &candle_core::Device) -> Result<Device> {
    const OP: &str = "candle";
    match device.location() {
        DeviceLocation::Cpu => Device::open(DeviceId::CPU),
        DeviceLocation::Cuda { gpu_id } => {
            let id = DeviceId::new(BackendKind::Cuda, gpu_id);
            if cfg!(not(feature = "candle-cuda")) {
                return Err(Error::unsupported(OP, id, "it needs moekit's feature `candle-cuda`"));
            }
            Device::open(id)
        }
        other => Err(Error::invalid(OP, "device", "be the CPU or a CUDA device", other)),
    }
}

/// Lets `?` pass an error on from a function that returns candle's.
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}

fn element_type(
    op: &'static str,
    name: impl std::fmt::Display,
    dtype: candle_core::DType,
) -> Result<DType> {
    use candle_core::DType as Candle;
    Ok(match dtype {
        Candle::F64 => DType::F64,
        Candle::F32 => DType::F32,
        Candle::F16 => DType::F16,
        Candle::BF16 => DType::Bf16,
        Candle::F8E4M3 => DType::E4M3,
        Candle::F4 => DType::E2M1,
        Candle::F8E8M0 => DType::E8M0,
        Candle::I64 => DType::I64,
        // candle's sorts and searches give U32. A value that turns negative was out of range anyway.
        Candle::I32 | Candle::U32 => DType::I32,
        Candle::I16 => DType::I16,
        Candle::U8 => DType::U8,
        other => return Err(Error::invalid(op, name, "have a type that moekit knows", other)),
    })
}
