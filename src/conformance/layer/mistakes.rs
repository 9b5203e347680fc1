//! Proof that the exact cases see small faults: the device runs a layer that is slightly wrong.

use super::exact::{ExactLayer, everything};
use super::model::{Model, Route};
use super::{GivenRoutes, Spec, run_routed};
use crate::DType;
use crate::conformance::placed::{Integers, Margins, Placed};
use crate::conformance::{Case, Outcome, Rig};
use crate::ops::WeightFormat;

#[derive(Clone, Copy, Debug)]
enum Mistake {
    /// The routed experts' sum is 1% too large.
    Output,
    /// One expert's routing weight is 2% too small, and so is all that it adds.
    ExpertWeight,
    /// One projection of one expert leaves out 32 of `k`.
    DroppedBlock { projection: usize },
}

const MISTAKES: [Mistake; 5] = [
    Mistake::Output,
    Mistake::ExpertWeight,
    Mistake::DroppedBlock { projection: 0 },
    Mistake::DroppedBlock { projection: 1 },
    Mistake::DroppedBlock { projection: 2 },
];

pub fn cases(format: WeightFormat) -> [Case; 2] {
    let body = |specs: [Spec; 2]| {
        let specs = specs.map(|spec| spec.in_format(format));
        move |rig: &Rig| specs.iter().try_for_each(|spec| each_is_seen(rig, spec))
    };
    let small = [Spec::sized([1, 2, 4, 128, 64]), everything([5, 4, 6, 160, 96])];
    let large = [Spec::sized([67, 8, 32, 1024, 512]), everything([3, 9, 10, 4384, 1312])];
    [
        Case::small("layer::exact::mistakes_are_seen", body(small)),
        Case::model_sized("layer::exact::mistakes_are_seen_at_scale", body(large)),
    ]
}

fn each_is_seen(rig: &Rig, spec: &Spec) -> Outcome {
    let layer = ExactLayer::new(spec)?;
    let plan = rig.device.plan(layer.model.spec.op(spec.router.tokens))?;
    let output = |model: &Model, routes: &[Route]| {
        run_routed(rig, &plan, model, &layer.states, &upload(rig, routes)?)
    };
    layer.compare(&output(&layer.model, &layer.routes)?)?;

    let expert = layer.routes[0][0].0.ok_or("the first slot is dropped")?;
    for mistake in MISTAKES {
        let (mut model, mut routes) = (layer.model.clone(), layer.routes.clone());
        let slots = routes.iter_mut().flatten();
        match mistake {
            Mistake::Output => slots.for_each(|(_, weight)| *weight *= 1.01),
            Mistake::ExpertWeight => {
                slots.filter(|(id, _)| *id == Some(expert)).for_each(|(_, weight)| *weight *= 0.98)
            }
            Mistake::DroppedBlock { projection } => {
                let matrices = &mut model.experts[projection];
                let [_, outputs, inputs] = matrices.shape;
                let rows = matrices.codes.chunks_mut(inputs).skip(expert * outputs).take(outputs);
                rows.for_each(|row| row[32..64].fill(0));
            }
        }
        let seen = layer.compare(&output(&model, &routes)?).is_err();
        ensure!(seen, "{mistake:?} went unnoticed in {spec:?}");
    }
    Ok(())
}

fn upload(rig: &Rig, routes: &[Route]) -> Outcome<GivenRoutes> {
    let (shape, slots) = ([routes.len(), routes[0].len()], routes.concat());
    let ids = Integers::i32(slots.iter().map(|(id, _)| id.map_or(-1, |id| id as i32)));
    let weights: Vec<_> = slots.iter().map(|&(_, weight)| weight).collect();
    Ok(GivenRoutes {
        ids: Some(ids.upload(rig, &shape)?),
        weights: Some(Placed::input(rig, &weights, DType::F32, &shape, Margins::NONE)?),
    })
}
