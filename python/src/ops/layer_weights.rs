//! Reading a layer's weights, which are most of its operands and the same from call to call.
//!
//! Each thread remembers the views that it made. It uses them again only if every tensor still has
//! the same address, type, shape and strides, so it holds no tensor and cannot miss a change.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::{ExpertBiases, ExpertWeights, MoeConfig, MoeLayer, MoeWeights, WeightFormat};
use moekit::{Op, View};

use super::routing::router_weights;
use crate::call::Call;
use crate::dlpack::{Description, Object};
use crate::error::{Error, Result};

/// Far more layers than a model has. Weights that are made anew for each call need a limit.
const CAPACITY: usize = 1024;

thread_local! {
    /// By the address of the gate's codes.
    static REMEMBERED: RefCell<BTreeMap<usize, Remembered>> = RefCell::default();
}

/// The names of an expert's tensors, in the order of `moekit._types.flatten_experts`. The last three
/// are zero points or tensor scales, which most formats lack.
macro_rules! projections {
    ($owner:literal) => {
        projections!($owner: "gate", "gate.scales", "up", "up.scales", "down", "down.scales", "gate.extra", "up.extra", "down.extra")
    };
    ($owner:literal: $($part:literal),*) => { [$(concat!($owner, ".", $part)),*] };
}

pub struct Tensors<'a, 'py> {
    pub experts: &'a [Object<'py>],
    pub biases: &'a [Object<'py>],
    /// The projections, and then the gate if there is one.
    pub shared: &'a [Object<'py>],
    /// The weight, the logit bias and the correction bias.
    pub router: [Option<&'a Object<'py>>; 3],
    pub format: WeightFormat,
    pub shared_format: Option<WeightFormat>,
}

pub struct Parameters<'a> {
    pub weights: MoeWeights<View<'a>>,
    pub held: usize,
    pub intermediate: usize,
    /// How many experts the router chooses from.
    pub routed_experts: Option<usize>,
    /// The shared expert's width and format.
    shared: Option<(usize, WeightFormat)>,
}

impl Parameters<'_> {
    /// Adds the shared expert, if there is one.
    pub fn with_shared(&self, config: MoeConfig) -> MoeConfig {
        match (self.shared, self.weights.shared_gate) {
            (Some((width, format)), Some(_)) => config.gated_shared(width, format),
            (Some((width, format)), None) => config.shared(width, format),
            (None, _) => config,
        }
    }
}

/// The formats, the length of each list, and which of the router's tensors are there.
type Arrangement = (WeightFormat, Option<WeightFormat>, [usize; 3], [bool; 3]);

#[derive(Clone)]
struct Remembered {
    arrangement: Arrangement,
    tensors: Rc<[Description]>,
    parameters: Rc<Parameters<'static>>,
}

impl<'a, 'py> Tensors<'a, 'py> {
    /// Comes after the call's anchor and output.
    pub fn read(&self, call: &'a Call<'_>) -> Result<Rc<Parameters<'a>>> {
        let gate = self.experts.first().and_then(|gate| call.describe(gate));
        let Some(key) = gate.map(|gate| gate.footprint.address) else {
            return self.read_each(call).map(Rc::new);
        };
        let arrangement = self.arrangement();
        // Checking a tensor can run Python code, which could call the layer.
        let known = REMEMBERED.with_borrow(|layers| layers.get(&key).cloned());
        if let Some(known) = known.filter(|known| known.arrangement == arrangement)
            && self.all().zip(&*known.tensors).all(|(now, before)| call.may_read_again(now, before))
        {
            return Ok(known.parameters);
        }

        let parameters = Rc::new(self.read_each(call)?);
        if let Some(tensors) = self.all().map(|tensor| call.describe(tensor)).collect() {
            // SAFETY: only the lifetime changes, and a view of foreign memory holds no reference.
            // They are handed out again only for live tensors that `may_read_again` has confirmed.
            let parameters = unsafe {
                std::mem::transmute::<Rc<Parameters<'a>>, Rc<Parameters<'static>>>(
                    parameters.clone(),
                )
            };
            REMEMBERED.with_borrow_mut(|layers| {
                if layers.len() == CAPACITY {
                    layers.clear();
                }
                layers.insert(key, Remembered { arrangement, tensors, parameters });
            });
        }
        Ok(parameters)
    }

    fn all(&self) -> impl Iterator<Item = &'a Object<'py>> {
        let lists = self.experts.iter().chain(self.biases).chain(self.shared);
        lists.chain(self.router.into_iter().flatten())
    }

    fn arrangement(&self) -> Arrangement {
        let lengths = [self.experts.len(), self.biases.len(), self.shared.len()];
        (self.format, self.shared_format, lengths, self.router.map(|tensor| tensor.is_some()))
    }

    fn read_each(&self, call: &'a Call<'_>) -> Result<Parameters<'a>> {
        let (experts, gate) =
            expert_weights(call, projections!("experts"), self.experts, self.format)?;
        let [held, intermediate, _] = call.sizes("experts.gate", gate)?;
        let biases = call.read_list(["biases.gate", "biases.up", "biases.down"], self.biases)?;
        let biases = biases.map(|[gate, up, down]| ExpertBiases::new(gate, up, down));
        let weights = MoeWeights::new(experts).biases(biases);
        let mut parameters =
            Parameters { weights, held, intermediate, routed_experts: None, shared: None };
        if let [Some(weight), logit_bias, correction_bias] = self.router {
            let router = router_weights(call, weight, logit_bias, correction_bias)?;
            let [experts, _] = call.sizes("router.weight", router.weight)?;
            (parameters.weights.router, parameters.routed_experts) = (Some(router), Some(experts));
        }
        if let Some(format) = self.shared_format {
            let parts = match self.shared {
                [parts @ .., gate] if parts.len() % 3 == 0 => {
                    parameters.weights.shared_gate = Some(call.read("shared_gate", gate)?);
                    parts
                }
                parts => parts,
            };
            let (shared, gate) = expert_weights(call, projections!("shared"), parts, format)?;
            let [intermediate, _] = call.sizes("shared.gate", gate)?;
            (parameters.weights.shared, parameters.shared) =
                (Some(shared), Some((intermediate, format)));
        } else if !self.shared.is_empty() {
            return Err(call.invalid("shared_format", "be given with `shared`", None::<()>));
        }
        Ok(parameters)
    }
}

/// Also returns the gate's codes, for their shape.
fn expert_weights<'a>(
    call: &'a Call<'_>,
    names: [&'static str; 9],
    parts: &[Object<'_>],
    format: WeightFormat,
) -> Result<(ExpertWeights<View<'a>>, View<'a>)> {
    let may_have_extras = matches!(format, WeightFormat::Nvfp4 | WeightFormat::Int4);
    if parts.len() != 6 && !(may_have_extras && parts.len() == names.len()) {
        return Err(call.invalid(names[0], "be one of 6 tensors", parts.len()));
    }
    match format {
        WeightFormat::Fp8 => {
            let read = |at: usize| call.read(names[at], &parts[at]);
            let weight = |at| Result::Ok(Fp8::new(read(at)?, read(at + 1)?, ScaleBlock::Tile));
            let gate = weight(0)?;
            Ok((ExpertWeights::new(gate, weight(2)?, weight(4)?), gate.codes))
        }
        WeightFormat::Mxfp8 | WeightFormat::Mxfp4 => {
            let weight = |at: usize| {
                call.read_mx([names[at], names[at + 1]], &parts[at], &parts[at + 1], "shuffled_b")
            };
            let gate = weight(0)?;
            Ok((ExpertWeights::new(gate, weight(2)?, weight(4)?), gate.codes))
        }
        WeightFormat::Bf16 | WeightFormat::Fp8Row | WeightFormat::Nvfp4 | WeightFormat::Int4 => {
            let weight = |at: usize| {
                let (pair, extra) = ([&parts[at], &parts[at + 1]], 6 + at / 2);
                let names = [names[at], names[at + 1], names[extra]];
                call.read_weight_only(names, pair, parts.get(extra), format)
            };
            let gate = weight(0)?;
            Ok((ExpertWeights::new(gate, weight(2)?, weight(4)?), gate.codes))
        }
        other => Err(Error::not_bound(MoeLayer::NAME, other)),
    }
}
