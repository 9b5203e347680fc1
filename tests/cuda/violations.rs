//! The stand-in does notice a broken rule. It checks every handle and address before it uses one,
//! which is what each `unsafe` here rests on.

use std::ffi::c_void;
use std::mem;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};
use moekit::format::{Fp8, ScaleBlock};
use moekit::ops::{Gemm, GemmArgs};
use moekit::{DType, PlanOptions, Result, Stream, View};

use crate::driver::{Driver, cubins, with_context};

#[track_caller]
fn expect(driver: &Driver, call: &str, rule: &str) {
    let seen = driver.take_violations();
    let found = matches!(&seen[..], [only] if only.starts_with(call) && only.contains(rule));
    assert!(found, "expected {call} and {rule:?} in {seen:?}");
}

#[test]
fn no_context_or_the_wrong_one() -> Result<()> {
    let driver = Driver::take_turn();
    let stream = driver.device(0).stream()?;
    // SAFETY: see above.
    let wait = || unsafe { sys::cuStreamSynchronize(stream.as_raw().cast()) };
    assert_eq!(wait(), CUresult::CUDA_ERROR_INVALID_CONTEXT);
    expect(&driver, "cuStreamSynchronize", "a context must be current");
    assert_eq!(with_context(1, wait), CUresult::CUDA_ERROR_INVALID_HANDLE);
    expect(&driver, "cuStreamSynchronize", "of the current context");
    assert_eq!(with_context(0, wait), CUresult::CUDA_SUCCESS);
    Ok(())
}

#[test]
fn waiting_or_allocating_in_a_capture() -> Result<()> {
    let driver = Driver::take_turn();
    let stream = driver.device(0).stream()?;
    // SAFETY: it is dropped first. Not knowing of the capture, it passes every call on.
    let unaware = unsafe { Stream::from_raw(stream.device(), stream.as_raw()) };
    assert!(stream.capture(|| unaware.synchronize()).is_err());
    expect(&driver, "cuStreamSynchronize", "not be capturing");
    assert!(stream.capture(|| unaware.workspace(1).map(drop)).is_err());
    expect(&driver, "cuMemAllocAsync", "not be capturing");
    Ok(())
}

#[test]
fn memory_that_is_short_foreign_unordered_or_kept() -> Result<()> {
    let driver = Driver::take_turn();
    let (stream, far) = (driver.device(0).stream()?, driver.device(1).stream()?);
    let claim = |address: *const c_void, rows| {
        // SAFETY: see above.
        unsafe { View::from_raw(stream.device(), address, DType::E4M3, &[rows, 16], &[16, 1]) }
    };
    let (a, b) = (Fp8::zeros(&stream, &[3, 16], ScaleBlock::Row)?, [16, 16]);
    let b = Fp8::zeros(&stream, &b, ScaleBlock::Tile)?;
    let plan = stream
        .device()
        .plan_with(Gemm::new(3, 16, 16), &PlanOptions::new().kernel("sm90_64x64"))?;
    let mut out = stream.zeros(DType::Bf16, &[3, 16])?;
    let (short, foreign) = (stream.workspace(47)?, far.workspace(48)?);
    for (codes, rule) in [(&short, "in one allocation"), (&foreign, "of the current context")] {
        let a = Fp8::new(claim(codes.view().as_ptr(), 3)?, a.scales.view(), a.block);
        assert!(plan.run(&stream, GemmArgs::new(a, b.view(), out.view_mut()), None).is_err());
        expect(&driver, "cuTensorMapEncodeTiled", rule);
    }

    let unordered = stream.device().stream()?.workspace(16)?;
    assert!(stream.download_bytes(claim(unordered.view().as_ptr(), 1)?).is_err());
    expect(&driver, "cuMemcpyDtoHAsync", "after the allocation");
    assert_eq!(driver.live_objects(), ["allocations: 8", "streams: 3"]);
    Ok(())
}

#[test]
fn launches_beyond_a_limit() {
    const SHARED: u32 = 200 * 1024;
    let driver = Driver::take_turn();
    let (_, cubin) = cubins("sm90").find(|(name, _)| *name == "sm90_128x256").unwrap();
    // SAFETY: see above. Zero is valid for these C structs.
    with_context(0, || unsafe {
        let (mut module, mut function) = (null_mut(), null_mut());
        sys::cuModuleLoadData(&raw mut module, cubin.as_ptr().cast()).result().unwrap();
        let name = c"sm90_128x256".as_ptr();
        sys::cuModuleGetFunction(&raw mut function, module, name).result().unwrap();
        let launch = |blocks, threads, cluster| {
            let mut attribute: sys::CUlaunchAttribute = mem::zeroed();
            attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            let size = &mut attribute.value.clusterDim;
            (size.x, size.y, size.z) = (cluster, 1, 1);
            let mut config: sys::CUlaunchConfig = mem::zeroed();
            (config.gridDimX, config.gridDimY, config.gridDimZ) = (blocks, 1, 1);
            (config.blockDimX, config.blockDimY, config.blockDimZ) = (threads, 1, 1);
            (config.sharedMemBytes, config.attrs, config.numAttrs) =
                (SHARED, &raw mut attribute, 1);
            let mut arguments = [cubin.as_ptr().cast_mut().cast()];
            sys::cuLaunchKernelEx(&raw const config, function, arguments.as_mut_ptr(), null_mut());
        };
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        launch(2, 384, 2);
        expect(&driver, "cuLaunchKernelEx", "opted in");
        sys::cuFuncSetAttribute(function, limit, 227 * 1024 + 1);
        expect(&driver, "cuFuncSetAttribute", "must exist");
        sys::cuFuncSetAttribute(function, limit, SHARED as i32);
        for (blocks, threads, cluster, rule) in [
            (1 << 31, 384, 2, "grid must be"),
            (2, 385, 2, "launch bounds"),
            (3, 384, 2, "divide the grid"),
            (16, 384, 16, "portable size"),
        ] {
            launch(blocks, threads, cluster);
            expect(&driver, "cuLaunchKernelEx", rule);
        }
        with_context(1, || launch(2, 384, 2));
        expect(&driver, "cuLaunchKernelEx", "of the current context");
        launch(2, 384, 2);
    });
    assert_eq!(driver.take_launches().len(), 1);
}

#[test]
fn tensor_maps_beyond_a_limit() -> Result<()> {
    let driver = Driver::take_turn();
    let tensor = driver.device(0).stream()?.workspace(1 << 20)?;
    for (offset, rows, stride, extent, rule) in [
        (8, 4, 256, [128, 4], "aligned to 16"),
        (0, 0, 256, [128, 4], "each size"),
        (0, 4, 264, [128, 4], "each stride"),
        (0, 1, 1 << 40, [128, 4], "each stride"),
        (0, 4, 256, [128, 257], "each side"),
        (0, 4, 256, [120, 4], "multiple of 16 bytes"),
        (0, 4, 256, [144, 4], "fit the swizzle"),
    ] {
        // SAFETY: see above. Each array has the length that two axes need.
        with_context(0, || unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut mem::zeroed(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
                2,
                tensor.view().as_ptr().cast_mut().wrapping_byte_add(offset),
                [256, rows].as_ptr(),
                &stride,
                extent.as_ptr(),
                [1; 2].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        });
        expect(&driver, "cuTensorMapEncodeTiled", rule);
    }
    Ok(())
}
