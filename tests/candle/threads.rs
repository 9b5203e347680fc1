//! The storage locks exclude what they should, and never deadlock.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use candle_core::{DType, Device, Module, Result, Tensor};
use moekit::candle::with_views;
use moekit::ops::WeightFormat;

use crate::layer::{HIDDEN, Model};
use crate::views::assign;
use crate::{device, full, random, values};

type Job = Box<dyn Fn() -> Result<()> + Send>;

/// Repeats each job on a thread of its own, and fails if one does not end.
fn race(rounds: usize, jobs: Vec<Job>) -> Result<()> {
    let ((done, outcomes), count) = (mpsc::channel(), jobs.len());
    for job in jobs {
        let done = done.clone();
        thread::spawn(move || done.send((0..rounds).try_for_each(|_| job())));
    }
    drop(done);
    (0..count)
        .try_for_each(|_| outcomes.recv_timeout(Duration::from_secs(120)).expect("a job ends"))
}

#[test]
fn opposite_orders_do_not_deadlock() -> Result<()> {
    let [a, b] = [1.0, 2.0].map(|value| full(value, 4, DType::F32, &Device::Cpu).unwrap());
    let job = |run: fn(Tensor, Tensor) -> Result<()>, first: &Tensor, second: &Tensor| -> Job {
        let (first, second) = (first.clone(), second.clone());
        Box::new(move || run(first.clone(), second.clone()))
    };
    let kinds: [fn(Tensor, Tensor) -> Result<()>; 4] = [
        |mut a, mut b| Ok(with_views([], [&mut a, &mut b], |_, [], _| Ok(()))?),
        |a, mut b| Ok(with_views([&a, &a], [&mut b], |_, _, _| Ok(()))?),
        |a, b| Ok(with_views([&a, &b, &a], [], |_, _, []| Ok(()))?),
        |a, b| (a + b).map(drop),
    ];
    race(3000, kinds.into_iter().flat_map(|run| [job(run, &a, &b), job(run, &b, &a)]).collect())
}

#[test]
fn a_reader_never_sees_half_of_a_write() -> Result<()> {
    let filled = |value| full(value, (64, 64), DType::F32, &Device::Cpu);
    let shared = filled(0.0)?;
    let write = |value| -> Result<Job> {
        let (dest, source) = (shared.clone(), filled(value)?.t()?);
        Ok(Box::new(move || Ok(assign(&mut dest.clone(), &source)?)))
    };
    let source = shared.clone();
    let read: Job = Box::new(move || {
        let mut copy = source.zeros_like()?;
        assign(&mut copy, &source.t()?)?;
        for seen in [values(&copy)?, values(&source)?] {
            assert!(seen.iter().all(|value| *value == seen[0]));
        }
        Ok(())
    });
    race(500, vec![write(1.0)?, write(2.0)?, read])
}

#[test]
fn a_panic_releases_the_locks() -> Result<()> {
    let out = full(1.0, 2, DType::F32, &Device::Cpu)?;
    let mut lent = out.clone();
    let panics = move || with_views::<0, 1, ()>([], [&mut lent], |_, [], _| panic!("on purpose"));
    assert!(thread::spawn(panics).join().is_err());
    race(1, vec![Box::new(move || values(&out).map(|seen| assert_eq!(seen, [1.0; 2])))])
}

#[test]
fn threads_share_a_layer() -> Result<()> {
    let device = device()?;
    let layer = std::sync::Arc::new(Model::new(&device)?.layer(WeightFormat::Fp8)?);
    let job = |tokens: usize| -> Result<Job> {
        let (layer, device) = (layer.clone(), device.clone());
        let run =
            move || values(&layer.forward(&random(7, (tokens, HIDDEN), DType::BF16, &device)?)?);
        let alone = run()?;
        Ok(Box::new(move || run().map(|seen| assert_eq!(seen, alone))))
    };
    race(10, [1, 2, 3, 3].into_iter().map(job).collect::<Result<_>>()?)
}
