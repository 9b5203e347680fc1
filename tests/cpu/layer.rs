//! A layer in which every op has enough work for several threads.

use moekit::ops::*;
use moekit::{DType, Device, DeviceId, Frozen, Plan, Result, Stream, bf16};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub const FORMATS: [WeightFormat; 3] =
    [WeightFormat::Fp8, WeightFormat::Mxfp8, WeightFormat::Mxfp4];

const TOKENS: usize = 300;
const EXPERTS: usize = 4;
const WIDTH: usize = 256;

pub fn stream() -> Result<Stream> {
    Device::open(DeviceId::CPU)?.stream()
}

pub struct Layer {
    plan: Plan<MoeLayer>,
    weights: MoeWeights<Frozen>,
    input: Frozen,
}

impl Layer {
    pub fn new(format: WeightFormat) -> Result<Self> {
        let (stream, mut rng) = (stream()?, SmallRng::seed_from_u64(1));
        let mut random = |shape: &[usize]| {
            let value = |_| bf16::from_f32(rng.random_range(-0.2..0.2));
            let values: Vec<_> = (0..shape.iter().product::<usize>()).map(value).collect();
            stream.freeze(stream.upload(&values, shape)?)
        };
        let mut weight =
            || Weight::quantize(&stream, random(&[EXPERTS, WIDTH, WIDTH])?.view(), format);
        let experts = ExpertWeights::new(weight()?, weight()?, weight()?);
        let config = MoeConfig::new(EXPERTS, 2, WIDTH, WIDTH).format(format);
        Ok(Self {
            plan: stream.device().plan(MoeLayer::new(config, TOKENS))?,
            weights: MoeWeights::new(experts)
                .router(RouterWeights::new(random(&[EXPERTS, WIDTH])?)),
            input: random(&[TOKENS, WIDTH])?,
        })
    }

    /// Returns the bytes of the output.
    pub fn run(&self, stream: &Stream) -> Result<Vec<u8>> {
        let mut workspace = stream.workspace(self.plan.workspace_bytes())?;
        let mut out = stream.zeros(DType::Bf16, &[TOKENS, WIDTH])?;
        let args = MoeLayerArgs::new(self.input.view(), self.weights.view(), out.view_mut());
        self.plan.run(stream, args, workspace.view_mut())?;
        stream.download_bytes(out.view())
    }
}
