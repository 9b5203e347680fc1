//! Quantizes made-up weights, runs one layer on the best device present, and prints its stages.

use moekit::ops::*;
use moekit::{DType, Device, Result, Stream, Tensor, bf16};

fn main() -> Result<()> {
    let (experts, top_k, hidden, intermediate, tokens) = (8, 2, 512, 256, 32);
    let device = Device::auto()?;
    let stream = device.stream()?;

    // Once for each layer of a model.
    let config = MoeConfig::new(experts, top_k, hidden, intermediate);
    let quantized = |shape: [usize; 3], frequency| {
        Weight::quantize(&stream, made_up(&stream, &shape, frequency)?.view(), config.format)
    };
    let gate = quantized([experts, intermediate, hidden], 1.1)?;
    let up = quantized([experts, intermediate, hidden], 1.3)?;
    let down = quantized([experts, hidden, intermediate], 1.7)?;
    let router = stream.freeze(made_up(&stream, &[experts, hidden], 1.9)?)?;
    let weights =
        MoeWeights::new(ExpertWeights::new(gate, up, down)).router(RouterWeights::new(router));

    // Once for each batch size.
    let layer = device.plan(MoeLayer::new(config, tokens))?;
    let mut workspace = stream.workspace(layer.workspace_bytes())?;

    let input = made_up(&stream, &[tokens, hidden], 2.3)?;
    let mut output = stream.zeros(DType::Bf16, &[tokens, hidden])?;
    let args = MoeLayerArgs::new(input.view(), weights.view(), output.view_mut());
    layer.run(&stream, args, workspace.view_mut())?;
    println!("{}: {:?} ...", device.id(), &stream.download::<bf16>(output.view())?[..4]);

    let args = MoeLayerArgs::new(input.view(), weights.view(), output.view_mut());
    for stage in layer.profile(&stream, args, workspace.view_mut())? {
        println!("{:20}{:>10.1?}", stage.name, stage.time);
    }
    Ok(())
}

fn made_up(stream: &Stream, shape: &[usize], frequency: f32) -> Result<Tensor> {
    let value = |index| bf16::from_f32((frequency * (index % 9973) as f32).powi(2).sin() / 4.0);
    stream.upload(&(0..shape.iter().product::<usize>()).map(value).collect::<Vec<_>>(), shape)
}
