//! The layer as a candle module.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use candle_core::{DType as Candle, Module, Result, Tensor};

use super::rows;
use super::views::lend;
use crate::ops::{MoeConfig, MoeLayer, MoeLayerArgs, MoeWeights};
use crate::{Device, Error, Op, Plan, PlanOptions, View, ViewMut};

const OP: &str = MoeLayer::NAME;

/// A server sees a new number of tokens with most batches, so the cache has to have a limit.
const MAX_PLANS: usize = 1024;

/// A [`MoeLayer`] with its weights, for batches of any size. Threads can share it.
///
/// [`Module::forward`] takes BF16, F16 or F32 hidden states, `[.., hidden]`, routes them by the
/// router, and returns a new tensor of the same shape and type. They are read in place if their rows
/// are evenly spaced, as after narrowing a matrix; transposed or broadcast ones are copied first.
pub struct Layer {
    config: MoeConfig,
    weights: Weights,
    home: candle_core::Device,
    device: Device,
    options: PlanOptions,
    plans: Mutex<HashMap<MoeLayer, Plan<MoeLayer>>>,
}

enum Weights {
    /// Each weight is an index into `tensors`.
    Candle { tensors: Vec<Tensor>, indices: MoeWeights<usize> },
    #[cfg(feature = "checkpoint")]
    Loaded(crate::checkpoint::LoadedLayer),
}

impl Layer {
    /// Checks the weights against the config, and shares them with no copy. Quantized ones come from
    /// [`quantize`](super::quantize), or are tensors that already hold codes and scales.
    ///
    /// It waits for this thread's work on their device, so that any thread can then use them.
    pub fn new(config: MoeConfig, weights: MoeWeights<Tensor>) -> Result<Self> {
        let tensors = RefCell::new(Vec::new());
        let indices = weights.map(|tensor| {
            let mut tensors = tensors.borrow_mut();
            tensors.push(tensor.clone());
            tensors.len() - 1
        });
        let tensors = tensors.into_inner();
        let home = tensors[0].device().clone();
        home.synchronize()?;
        Self::checked(config, Weights::Candle { tensors, indices }, home)
    }

    /// Reads a layer of a [`Checkpoint`](crate::checkpoint::Checkpoint) onto a candle device. A
    /// hash-routed one runs only with [`Layer::forward_ids`] or [`Layer::forward_routes`].
    #[cfg(feature = "checkpoint")]
    pub fn load(
        stored: &crate::checkpoint::StoredLayer,
        device: &candle_core::Device,
    ) -> Result<Self> {
        let loaded = stored.load(&super::device(device)?.stream()?)?;
        Self::checked(loaded.config, Weights::Loaded(loaded), device.clone())
    }

    /// Runs no tokens, which checks all that does not depend on the batch.
    fn checked(config: MoeConfig, weights: Weights, home: candle_core::Device) -> Result<Self> {
        config.validate(OP)?;
        let device = super::device(&home)?;
        let (options, plans) = Default::default();
        let layer = Self { config, weights, home, device, options, plans };
        let empty = |width, dtype| Tensor::zeros((0, width), dtype, &layer.home);
        let (ids, weights) = (empty(config.top_k, Candle::I64)?, empty(config.top_k, Candle::F32)?);
        layer.forward_routes(&empty(config.hidden, Candle::BF16)?, &ids, &weights)?;
        Ok(layer)
    }

    /// Plans every batch with these options, such as [`PlanOptions::batch_invariant`].
    #[must_use]
    pub fn options(self, options: PlanOptions) -> Self {
        Self { options, plans: Mutex::default(), ..self }
    }

    /// The layer's sizes, routing and formats.
    pub fn config(&self) -> &MoeConfig {
        &self.config
    }

    /// Like `forward`, with these experts, weighted by the router's scores. `ids` is U32, I32 or
    /// I64, `[.., top_k]`; those outside `0..experts` are dropped.
    pub fn forward_ids(&self, hidden_states: &Tensor, ids: &Tensor) -> Result<Tensor> {
        self.run(hidden_states, &[ids])
    }

    /// Like [`Layer::forward_ids`], with these float weights of the same shape, and no router.
    pub fn forward_routes(
        &self,
        hidden_states: &Tensor,
        ids: &Tensor,
        weights: &Tensor,
    ) -> Result<Tensor> {
        self.run(hidden_states, &[ids, weights])
    }

    /// `routes` is nothing, the ids, or the ids and their weights.
    fn run(&self, hidden_states: &Tensor, routes: &[&Tensor]) -> Result<Tensor> {
        let names = &["hidden_states", "ids", "weights"][..=routes.len()];
        self.check_batch(names, hidden_states, routes)?;
        let dtype = super::element_type(OP, names[0], hidden_states.dtype())?;
        let tokens = rows::count(hidden_states.dims());
        let op = MoeLayer::new(self.config, tokens).dtype(dtype);
        let plan = self.plan(op.expect_routes(routes.len() == 2))?;

        let mut batch = vec![rows::evenly_spaced(hidden_states)?];
        for tensor in routes {
            batch.push(tensor.contiguous()?);
        }
        let inputs: Vec<_> = batch.iter().chain(self.weights.tensors()).collect();
        let mut out = Tensor::zeros(hidden_states.shape(), hidden_states.dtype(), &self.home)?;
        let name = |index: usize| names.get(index).map_or("each weight", |name| name).to_owned();
        lend(OP, name, &inputs, [&mut out], |queue, inputs, [out]| {
            let (batch, weights) = inputs.split_at(batch.len());
            let matrix = |index: usize| rows::matrix(OP, batch[index]);
            let out = ViewMut(rows::matrix(OP, out.0)?);
            let args = MoeLayerArgs::new(matrix(0)?, self.weights.view(weights), out);
            let args = match routes.len() {
                0 => args,
                1 => args.ids(matrix(1)?),
                _ => args.routes(matrix(1)?, matrix(2)?),
            };
            queue.run(&plan, args)
        })?;
        Ok(out)
    }

    /// The op sees only matrices, so it cannot compare the leading axes.
    fn check_batch(
        &self,
        names: &[&str],
        hidden_states: &Tensor,
        routes: &[&Tensor],
    ) -> crate::Result<()> {
        let (shape, MoeConfig { hidden, top_k, .. }) = (hidden_states.dims(), self.config);
        let Some(leading) = shape.strip_suffix(&[hidden]) else {
            return Err(Error::invalid(OP, names[0], format!("have shape [.., {hidden}]"), shape));
        };
        if !hidden_states.device().same_device(&self.home) {
            let rule = format!("be on {:?}", self.home);
            return Err(Error::invalid(OP, names[0], rule, hidden_states.device()));
        }
        for (name, tensor) in names[1..].iter().zip(routes) {
            if tensor.dims().strip_suffix(&[top_k]) != Some(leading) {
                let rule = format!("have shape {:?}", [leading, &[top_k]].concat());
                return Err(Error::invalid(OP, name, rule, tensor.dims()));
            }
        }
        if routes.is_empty() && self.weights.are_hash_routed() {
            return Err(Error::invalid(OP, "ids", "be given to a hash-routed layer", None::<()>));
        }
        Ok(())
    }

    fn plan(&self, op: MoeLayer) -> crate::Result<Plan<MoeLayer>> {
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plan) = plans.get(&op) {
            return Ok(plan.clone());
        }
        let plan = self.device.plan_with(op, &self.options)?;
        if plans.len() == MAX_PLANS {
            plans.clear();
        }
        plans.insert(op, plan.clone());
        Ok(plan)
    }
}

impl Module for Layer {
    fn forward(&self, hidden_states: &Tensor) -> Result<Tensor> {
        self.run(hidden_states, &[])
    }
}

impl std::fmt::Debug for Layer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Layer({:?} on {})", self.config, self.device.id())
    }
}

impl Weights {
    /// Those that have to be lent for a run.
    fn tensors(&self) -> &[Tensor] {
        match self {
            Self::Candle { tensors, .. } => tensors,
            #[cfg(feature = "checkpoint")]
            Self::Loaded(_) => &[],
        }
    }

    fn view<'a>(&'a self, lent: &[View<'a>]) -> MoeWeights<View<'a>> {
        match self {
            Self::Candle { indices, .. } => indices.map(|&index| lent[index]),
            #[cfg(feature = "checkpoint")]
            Self::Loaded(loaded) => loaded.weights.view(),
        }
    }

    fn are_hash_routed(&self) -> bool {
        match self {
            Self::Candle { .. } => false,
            #[cfg(feature = "checkpoint")]
            Self::Loaded(loaded) => loaded.token_table.is_some(),
        }
    }
}
