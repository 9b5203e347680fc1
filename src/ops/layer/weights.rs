//! A layer's parameters. In every type `T` is [`Frozen`] for owned ones, or [`View`].

use super::{MoeConfig, Scaling, WeightFormat};
use crate::bind::{Binder, Expected};
use crate::format::{Fp8, Mx, MxLayout, ScaleBlock, WeightOnly};
use crate::ops::RouterWeights;
use crate::ops::batch::Batch;
use crate::ops::mx::MxSpec;
use crate::tensor::Operand;
use crate::{Error, Frozen, Result, View};

/// One quantized projection, stored as `[outputs, inputs]`. [`Weight::quantize`] makes one from
/// floats, and `into` from codes and scales.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Weight<T = Frozen> {
    /// For [`WeightFormat::Fp8`]: [`ScaleBlock::Tile`] scales, and rows aligned to 16 bytes.
    Fp8(Fp8<T>),
    /// For [`WeightFormat::Mxfp8`] and [`WeightFormat::Mxfp4`]: in [`MxLayout::ShuffledB`], as
    /// [`Mx::shuffled`] makes it. Shuffled tensors are contiguous, so gate and up are two tensors.
    Mx(Mx<T>),
    /// For [`WeightFormat::Bf16`], [`WeightFormat::Fp8Row`], [`WeightFormat::Nvfp4`] and
    /// [`WeightFormat::Int4`].
    WeightOnly(WeightOnly<T>),
}

impl<T> From<Fp8<T>> for Weight<T> {
    fn from(weight: Fp8<T>) -> Self {
        Self::Fp8(weight)
    }
}

impl<T> From<Mx<T>> for Weight<T> {
    fn from(weight: Mx<T>) -> Self {
        Self::Mx(weight)
    }
}

impl<T> From<WeightOnly<T>> for Weight<T> {
    fn from(weight: WeightOnly<T>) -> Self {
        Self::WeightOnly(weight)
    }
}

impl<T> Weight<T> {
    pub(crate) fn map<'s, U>(&'s self, convert: impl Fn(&'s T) -> U) -> Weight<U> {
        match self {
            Self::Fp8(fp8) => Fp8::new(convert(&fp8.codes), convert(&fp8.scales), fp8.block).into(),
            Self::Mx(mx) => Mx::new(convert(&mx.codes), convert(&mx.scales), mx.layout).into(),
            Self::WeightOnly(weight) => weight.map(convert).into(),
        }
    }
}

impl Weight<View<'_>> {
    fn bind(
        self,
        name: &'static str,
        format: WeightFormat,
        shape: &[usize],
        binder: &mut Binder<'_>,
    ) -> Result<Weight<Operand>> {
        let refuse = |seen| {
            let rule = format_args!("be in the planned format, {format:?}");
            Err(Error::invalid(binder.op, name, rule, format_args!("{seen} weights")))
        };
        let (leading, matrix) = shape.split_at(shape.len() - 2);
        let (matrices, rows, k) = (leading.first().copied(), matrix[0], matrix[1]);
        match (format.scaling(), self) {
            (Scaling::Tile, Self::Fp8(given)) => {
                let codes = Expected::rows(format.codes(), shape, 16);
                binder.read_fp8(name, given, ScaleBlock::Tile, codes).map(Weight::Fp8)
            }
            (Scaling::Mx(_), Self::Mx(given)) => {
                let (codes, layout) = (format.codes(), MxLayout::ShuffledB);
                let spec = MxSpec { matrices, rows, k, codes, layout };
                spec.read(name, given, binder)?;
                Ok(self.map(|view| view.operand))
            }
            (Scaling::WeightOnly(encoding), Self::WeightOnly(given)) => {
                let shape = Batch { matrices, rows, columns: k };
                encoding.bind(name, given, shape, binder).map(Weight::WeightOnly)
            }
            (Scaling::Mx(_) | Scaling::WeightOnly(_), Self::Fp8(_)) => refuse("block FP8"),
            (Scaling::Tile | Scaling::WeightOnly(_), Self::Mx(_)) => refuse("MX"),
            (Scaling::Tile | Scaling::Mx(_), Self::WeightOnly(_)) => refuse("weight-only"),
        }
    }
}

/// The three projections of experts. Those of routed experts have a leading axis of experts; the
/// shared expert's do not. A fused FP8 tensor can be [narrowed](View::narrow) into gate and up.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExpertWeights<T = Frozen> {
    /// `[intermediate, hidden]`.
    pub gate: Weight<T>,
    /// `[intermediate, hidden]`.
    pub up: Weight<T>,
    /// `[hidden, intermediate]`.
    pub down: Weight<T>,
}

impl<T> ExpertWeights<T> {
    /// Groups the three.
    pub fn new(
        gate: impl Into<Weight<T>>,
        up: impl Into<Weight<T>>,
        down: impl Into<Weight<T>>,
    ) -> Self {
        Self { gate: gate.into(), up: up.into(), down: down.into() }
    }

    fn map<'s, U>(&'s self, convert: impl Fn(&'s T) -> U) -> ExpertWeights<U> {
        ExpertWeights::new(self.gate.map(&convert), self.up.map(&convert), self.down.map(&convert))
    }
}

impl ExpertWeights<View<'_>> {
    fn bind(
        self,
        [gate, up, down]: [&'static str; 3],
        format: WeightFormat,
        experts: Option<usize>,
        [hidden, intermediate]: [usize; 2],
        binder: &mut Binder<'_>,
    ) -> Result<ExpertWeights<Operand>> {
        let (count, skip) = (experts.unwrap_or(1), usize::from(experts.is_none()));
        let (inward, outward) = ([count, intermediate, hidden], [count, hidden, intermediate]);
        Ok(ExpertWeights {
            gate: self.gate.bind(gate, format, &inward[skip..], binder)?,
            up: self.up.bind(up, format, &inward[skip..], binder)?,
            down: self.down.bind(down, format, &outward[skip..], binder)?,
        })
    }
}

/// The routed experts' biases, each BF16, F16 or FP32, with any row stride.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExpertBiases<T = Frozen> {
    /// `[experts, intermediate]`.
    pub gate: T,
    /// `[experts, intermediate]`.
    pub up: T,
    /// `[experts, hidden]`. It is added before the routing weight is applied.
    pub down: T,
}

impl<T> ExpertBiases<T> {
    /// Groups the three.
    pub fn new(gate: T, up: T, down: T) -> Self {
        Self { gate, up, down }
    }
}

/// All the parameters of a [`MoeLayer`](crate::ops::MoeLayer). With the default `T` they are owned,
/// cheap to clone, and usable on every stream.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MoeWeights<T = Frozen> {
    /// The routed experts.
    pub experts: ExpertWeights<T>,
    /// Their biases, if the model has any.
    pub biases: Option<ExpertBiases<T>>,
    /// Needed unless the caller gives both ids and weights.
    pub router: Option<RouterWeights<T>>,
    /// Present exactly if the config has a shared expert.
    pub shared: Option<ExpertWeights<T>>,
    /// `[1, hidden]`, in BF16, F16 or FP32. Present exactly if the shared expert is
    /// [`gated`](crate::ops::SharedExpert::gated).
    pub shared_gate: Option<T>,
}

impl<T> MoeWeights<T> {
    /// The routed experts alone.
    pub fn new(experts: ExpertWeights<T>) -> Self {
        Self { experts, biases: None, router: None, shared: None, shared_gate: None }
    }

    /// Sets [`biases`](field@MoeWeights::biases).
    #[must_use]
    pub fn biases(self, biases: impl Into<Option<ExpertBiases<T>>>) -> Self {
        Self { biases: biases.into(), ..self }
    }

    /// Sets [`router`](field@MoeWeights::router).
    #[must_use]
    pub fn router(self, router: impl Into<Option<RouterWeights<T>>>) -> Self {
        Self { router: router.into(), ..self }
    }

    /// Sets [`shared`](field@MoeWeights::shared).
    #[must_use]
    pub fn shared(self, shared: impl Into<Option<ExpertWeights<T>>>) -> Self {
        Self { shared: shared.into(), ..self }
    }

    /// Sets [`shared_gate`](field@MoeWeights::shared_gate).
    #[must_use]
    pub fn shared_gate(self, gate: impl Into<Option<T>>) -> Self {
        Self { shared_gate: gate.into(), ..self }
    }

    pub(crate) fn map<'s, U>(&'s self, convert: impl Fn(&'s T) -> U) -> MoeWeights<U> {
        let biases = |given: &'s ExpertBiases<T>| {
            ExpertBiases::new(convert(&given.gate), convert(&given.up), convert(&given.down))
        };
        MoeWeights {
            experts: self.experts.map(&convert),
            biases: self.biases.as_ref().map(biases),
            router: self.router.as_ref().map(|router| router.map(&convert)),
            shared: self.shared.as_ref().map(|shared| shared.map(&convert)),
            shared_gate: self.shared_gate.as_ref().map(&convert),
        }
    }
}

impl MoeWeights<Frozen> {
    /// Borrows them for reading.
    pub fn view(&self) -> MoeWeights<View<'_>> {
        self.map(Frozen::view)
    }
}

impl MoeWeights<View<'_>> {
    /// `held` is the number of routed experts that have weights here.
    pub(super) fn bind(
        self,
        config: &MoeConfig,
        held: usize,
        binder: &mut Binder<'_>,
    ) -> Result<MoeWeights<Operand>> {
        let MoeConfig { hidden, intermediate, format, .. } = *config;
        let names = ["experts.gate", "experts.up", "experts.down"];
        let experts =
            self.experts.bind(names, format, Some(held), [hidden, intermediate], binder)?;
        let bind_biases = |given: ExpertBiases<View<'_>>| -> Result<_> {
            Ok(ExpertBiases {
                gate: binder.floats("biases.gate", given.gate, &[held, intermediate])?,
                up: binder.floats("biases.up", given.up, &[held, intermediate])?,
                down: binder.floats("biases.down", given.down, &[held, hidden])?,
            })
        };
        let biases = self.biases.map(bind_biases).transpose()?;
        let router = self.router.map(|r| r.bind(config.experts, hidden, binder)).transpose()?;
        let shared = match (config.shared, self.shared) {
            (None, None) => None,
            (Some(shared), Some(given)) => {
                let names = ["shared.gate", "shared.up", "shared.down"];
                Some(given.bind(
                    names,
                    shared.format,
                    None,
                    [hidden, shared.intermediate],
                    binder,
                )?)
            }
            (planned, given) => {
                let rule = format_args!("match the config's shared expert, {planned:?}");
                return Err(Error::invalid(binder.op, "shared", rule, given));
            }
        };
        if self.shared_gate.is_some() != config.has_shared_gate() {
            let rule = "be given exactly if the config's shared expert is gated";
            return Err(Error::invalid(binder.op, "shared_gate", rule, self.shared_gate));
        }
        let bind_gate = |gate| binder.floats("shared_gate", gate, &[1, hidden]);
        let shared_gate = self.shared_gate.map(bind_gate).transpose()?;
        Ok(MoeWeights { experts, biases, router, shared, shared_gate })
    }
}
