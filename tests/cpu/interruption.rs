use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::{Gemm, GemmArgs, WeightFormat};
use moekit::{DType, Error, Result, Stream};
use rayon::ThreadPoolBuilder;

use crate::layer::{Layer, stream};

/// A stream that is interrupted once, at this check. Only this thread may make the checks.
fn stopping_at(check: usize) -> Result<Stream> {
    let (checks, caller) = (AtomicUsize::new(0), thread::current().id());
    Ok(stream()?.interruptible(move || {
        assert_eq!(thread::current().id(), caller);
        checks.fetch_add(1, Relaxed) == check
    }))
}

#[test]
fn every_part_of_a_layer_stops_and_the_stream_goes_on() -> Result<()> {
    let layer = Layer::new(WeightFormat::Fp8)?;
    let wanted = layer.run(&stream()?)?;
    // With one thread, every task is the caller's.
    let stopped = ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(|| {
        let mut stopped = BTreeSet::new();
        for check in 0.. {
            let stream = stopping_at(check)?;
            match layer.run(&stream) {
                Err(Error::Interrupted { op, .. }) => stopped.insert(op),
                finished => return finished.map(|_| stopped),
            };
            assert!(layer.run(&stream)? == wanted, "check {check} spoiled the next run");
        }
        unreachable!("a run has a last check")
    })?;
    let parts = ["combine", "grouped_gemm", "permute", "quantize", "router", "swiglu"];
    assert_eq!(stopped, BTreeSet::from(parts));
    Ok(())
}

#[test]
fn the_other_threads_stop_too() -> Result<()> {
    let (m, n, k) = (8192, 2048, 4096);
    ThreadPoolBuilder::new().num_threads(2).build().unwrap().install(|| {
        let stream = stopping_at(1)?;
        let a = Fp8::zeros(&stream, &[m, k], ScaleBlock::Row)?;
        let b = Fp8::zeros(&stream, &[n, k], ScaleBlock::Tile)?;
        let mut out = stream.zeros(DType::Bf16, &[m, n])?;
        stream.fill(out.view_mut(), 0xFF)?;
        let plan = stream.device().plan(Gemm::new(m, n, k))?;
        let result = plan.run(&stream, GemmArgs::new(a.view(), b.view(), out.view_mut()), None);
        assert_eq!(result.unwrap_err().to_string(), "gemm was interrupted");
        let written = stream.download_bytes(out.view())?.iter().filter(|&&byte| byte == 0).count();
        assert!(0 < written && written < m * n, "{written} of {} bytes were written", 2 * m * n);
        Ok(())
    })
}
