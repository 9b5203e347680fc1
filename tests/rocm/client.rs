//! A small program that uses the library. A process loads one HIP runtime, so tests run this one as
//! a child, with the runtime of their choice.

use std::env;
use std::ffi::OsStr;
use std::process::Command;

use moekit::conformance::{self, Verdict};
use moekit::format::{Mx, MxLayout};
use moekit::ops::{Gemm, GemmLayout, KGroupedGemm, MxGemm, MxGemmArgs, ScaleRecipe};
use moekit::{BackendKind, DType, Device, DeviceId, PlanOptions, Result, Stream};

use crate::{Outcome, ensure, output_of};

const ARGUMENT: &str = "--act-as-client";

/// This variable makes the client run a conformance case instead, and print how it fails.
pub const CASE: &str = "CLIENT_CASE";

/// The kernel that the client runs.
pub const KERNEL: &str = "mx_gemm_a8w4_32x256";
pub const PASSED: &str = "gemm: same as on the CPU";

/// Runs the client with these variables, and checks that it prints each of the `expected` texts.
pub fn expect(variables: &[(&str, &OsStr)], expected: &[&str]) -> Outcome<String> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(ARGUMENT).env_remove("MOEKIT_DEVICE").env_remove("MOEKIT_HIP_LIBRARY");
    let printed =
        output_of(command.env("CUDA_VISIBLE_DEVICES", "").envs(variables.iter().copied()))?;
    for text in expected {
        ensure(printed.contains(text), || format!("expected {text:?} in:\n{printed}"))?;
    }
    Ok(printed)
}

pub fn run_if_asked() {
    if env::args().any(|argument| argument == ARGUMENT) {
        report().unwrap_or_else(|error| println!("error: {error}"));
        std::process::exit(0);
    }
}

fn report() -> Result<()> {
    for candidate in Device::survey() {
        let status = candidate.status.map_or_else(|why| why.to_string(), |info| info.architecture);
        println!("{}: {status}", candidate.id);
    }
    let device = Device::auto()?;
    println!("chosen: {}", device.id());
    if device.id().backend != BackendKind::Rocm {
        return Ok(());
    }
    if let Ok(name) = env::var(CASE) {
        for case in conformance::cases().into_iter().filter(|case| case.name == name) {
            if let Verdict::Failed(how) = case.run(device) {
                println!("{how}");
            }
        }
        return Ok(());
    }
    let gemm = Gemm::new(16, 16, 128);
    let refusals = [
        device.plan(gemm.layout(GemmLayout::Nn)).err(),
        device.plan(gemm.recipe(ScaleRecipe::RowByRow)).err(),
        device.plan(KGroupedGemm::new(2, 16, 16, 256)).err(),
    ];
    refusals.into_iter().flatten().for_each(|refusal| println!("block FP8: {refusal}"));
    let got = multiply(&device.stream()?, PlanOptions::new().kernel(KERNEL))?;
    let wanted = multiply(&Device::open(DeviceId::CPU)?.stream()?, PlanOptions::new())?;
    println!("{}", if got == wanted { PASSED } else { "gemm: wrong result" });
    #[cfg(feature = "hip-sys")]
    with_hip_sys(device, &wanted)?;
    Ok(())
}

/// Every sum is exact, so any order gives the same bits.
fn multiply(stream: &Stream, options: PlanOptions) -> Result<Vec<u8>> {
    let (m, n, k) = (19, 272, 1536);
    let noise = |index: usize| (index.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8;
    let operand = |dtype: DType, rows: usize, code: fn(u8) -> u8, layout: MxLayout| {
        let codes: Vec<_> = (0..rows * k * dtype.bits() / 8).map(noise).map(code).collect();
        let scales = layout.scale_shape(&[rows, k]);
        let bytes: Vec<_> = (0..scales.iter().product()).map(|at| 127 + noise(at) % 2).collect();
        let codes = stream.upload_bytes(&codes, dtype, &[rows, k])?;
        Result::<_>::Ok(Mx::new(codes, stream.upload_bytes(&bytes, DType::E8M0, &scales)?, layout))
    };
    let a = operand(DType::E4M3, m, |bits| 0x38 | bits & 0x87, MxLayout::ShuffledScales)?;
    let b = operand(DType::E2M1, n, |bits| bits, MxLayout::ShuffledB)?;
    let plan = stream.device().plan_with(MxGemm::new(DType::E2M1, m, n, k), &options)?;
    println!("kernels on {}: {:?}", stream.device().id(), plan.alternatives());
    let mut out = stream.zeros(DType::Bf16, &[m, n])?;
    plan.run(stream, MxGemmArgs::new(a.view(), b.view(), out.view_mut()), None)?;
    stream.download_bytes(out.view())
}

/// Works on a stream and in memory that came from `hip-runtime-sys`.
#[cfg(feature = "hip-sys")]
fn with_hip_sys(device: Device, wanted: &[u8]) -> Result<()> {
    use hip_runtime_sys::{hipError_t::hipSuccess, hipMalloc, hipStreamCreateWithFlags};

    let (mut handle, mut memory) = (std::ptr::null_mut(), std::ptr::null_mut());
    // SAFETY: both calls only write their first argument, and neither result is ever released.
    let (stream, mut view) = unsafe {
        if [hipStreamCreateWithFlags(&raw mut handle, 1), hipMalloc(&raw mut memory, 3)]
            != [hipSuccess; 2]
        {
            return Ok(());
        }
        let view = moekit::ViewMut::from_raw(device, memory, DType::U8, &[3], &[1])?;
        (Stream::from_hip(device, handle)?, view)
    };
    stream.fill(view.view_mut(), 7)?;
    let same = stream.as_hip() == Some(handle) && multiply(&stream, PlanOptions::new())? == wanted;
    println!("hip-sys: {same}, {:?}", stream.download::<u8>(view.view())?);
    Ok(())
}
