//! Feeds criterion with device times, and makes random operands.

use std::thread::sleep;
use std::time::Duration;

use criterion::Criterion;
use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::{Quantize, QuantizeArgs, WriteSlice, WriteSliceArgs};
use moekit::{BackendKind, DType, Device, Result, Stream, Tensor, bf16};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Between replays, so that a card's power limit does not make later cases slower than early ones.
const PAUSE: Duration = Duration::from_millis(4);

/// Six times Hopper's L2: a case rotates through this many bytes of operands.
const ROTATED_BYTES: usize = 300 << 20;

pub struct Bench {
    criterion: Criterion,
    pub stream: Stream,
}

impl Bench {
    /// `None` without a GPU, and under `cargo test`: the cases are of model size.
    pub fn open() -> Result<Option<Self>> {
        let device = Device::auto()?;
        if device.id().backend == BackendKind::Cpu || std::env::args().all(|arg| arg != "--bench") {
            println!("skipped: this needs a GPU, and `cargo bench` or --bench");
            return Ok(None);
        }
        println!("{}", device.info().name);
        let criterion = Criterion::default()
            .sample_size(10)
            .nresamples(2000)
            .warm_up_time(Duration::from_millis(10))
            .measurement_time(Duration::from_millis(50))
            .configure_from_args();
        Ok(Some(Self { criterion, stream: device.stream()? }))
    }

    /// The median seconds for each of the `calls` calls that `queue` makes, replayed as one graph.
    /// `None` if criterion's filter leaves the case out.
    pub fn time(
        &mut self,
        name: &str,
        calls: usize,
        queue: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<Option<f64>> {
        let stream = &self.stream;
        let graph = stream.capture(|| queue(stream))?;
        let mut times = Vec::new();
        let mut group = self.criterion.benchmark_group(name);
        group.sampling_mode(criterion::SamplingMode::Flat).bench_function("device", |bencher| {
            bencher.iter_custom(|replays| {
                let replay = |_| {
                    sleep(PAUSE);
                    // The first replay keeps the device busy while the host queues the timed one.
                    let timed =
                        graph.replay(stream).and_then(|()| stream.time(|| graph.replay(stream)));
                    times.push(timed.expect("the device failed") / calls as u32);
                    times[times.len() - 1]
                };
                (0..replays).map(replay).sum()
            });
        });
        times.sort();
        Ok(times.get(times.len() / 2).map(Duration::as_secs_f64))
    }

    /// Bytes per second, read and written, of a kernel that copies 1 GiB. A plain copy in a graph
    /// goes through the copy engines, which are a third slower; a gap between rows rules that out.
    pub fn copy_bandwidth(&mut self) -> Result<Option<f64>> {
        let (rows, columns) = (1 << 9, 1 << 20);
        let from = normal(&self.stream, &[rows, columns])?;
        let mut to = self.stream.zeros(DType::Bf16, &[rows, columns + 1024])?;
        let plan = self.stream.device().plan(WriteSlice::new(
            DType::Bf16,
            to.shape(),
            &[0..rows, 0..columns],
        ))?;
        let copy = |stream: &Stream| {
            plan.run(stream, WriteSliceArgs::new(to.view_mut(), from.view()), None)
        };
        Ok(self.time("copy 1 GiB", 1, copy)?.map(|seconds| 2.0 * f64::from(1 << 30) / seconds))
    }
}

/// How many sets of operands of this size defeat L2.
pub fn copies(bytes: usize) -> usize {
    (ROTATED_BYTES / bytes + 1).clamp(2, 64)
}

/// Roughly normal BF16 values. A block of them, of a prime length, is repeated on the device.
pub fn normal(stream: &Stream, shape: &[usize]) -> Result<Tensor> {
    let (mut rng, len) =
        (SmallRng::seed_from_u64(shape.iter().sum::<usize>() as u64), shape.iter().product());
    let draw = |_| bf16::from_f32((0..3).map(|_| rng.random_range(-1.0..1.0)).sum());
    let values: Vec<_> = (0..usize::min(len, 1_000_003)).map(draw).collect();
    let block = stream.upload(&values, &[values.len()])?;
    let mut tensor = stream.zeros(DType::Bf16, shape)?;
    for start in (0..len).step_by(values.len()) {
        let count = values.len().min(len - start);
        let to =
            tensor.view_mut().reinterpret(DType::Bf16, &[len])?.narrow(0, start..start + count)?;
        stream.copy(to, block.view().narrow(0, 0..count)?)?;
    }
    Ok(tensor)
}

/// [`normal`] values, quantized.
pub fn normal_fp8(stream: &Stream, shape: &[usize], block: ScaleBlock) -> Result<Fp8> {
    let (values, mut quantized) = (normal(stream, shape)?, Fp8::zeros(stream, shape, block)?);
    let (batch, matrix) = shape.split_at(shape.len() - 2);
    let op = Quantize::new(matrix[0], matrix[1], block);
    let plan = stream.device().plan(batch.first().map_or(op, |&matrices| op.batch(matrices)))?;
    plan.run(stream, QuantizeArgs::new(values.view(), quantized.view_mut()), None)?;
    Ok(quantized)
}
