//! Auto-selection with each kind of HIP runtime: it takes a gfx1250, or moves on and says why.

use std::env;
use std::ffi::OsStr;
use std::path::Path;

use libtest_mimic::{Completion, Trial};

use crate::client::{self, PASSED};
use crate::{Outcome, ensure, stand_in};

const LIBRARY: &str = "MOEKIT_HIP_LIBRARY";
const FELL_BACK: &str = "chosen: cpu";

pub fn trials() -> Vec<Trial> {
    let with_path = |name: &str, path: &'static str, reason: &'static str| {
        Trial::test(format!("discovery::{name}"), move || {
            client::expect(&[(LIBRARY, path.as_ref())], &["rocm:0: no driver", reason, FELL_BACK])
                .map(drop)
        })
    };
    let with_stand_in = |name: &str, devices, version, expected: &'static [&'static str]| {
        Trial::test(format!("discovery::{name}"), move || {
            on_stand_in(devices, version, expected).map(drop)
        })
    };
    vec![
        with_path("no_library", "/no/such/libamdhip64.so", "/no/such/libamdhip64.so"),
        with_path("another_library", "libm.so.6", "hipGetDeviceCount"),
        with_stand_in(
            "no_device",
            "",
            "71400000",
            &["rocm:0: the driver reports no such", FELL_BACK],
        ),
        with_stand_in(
            "old_runtime",
            "gfx1250",
            "60443482",
            &["too old", "HIP 6.4", "HIP 7.0", FELL_BACK],
        ),
        with_stand_in(
            "other_chip",
            "gfx942",
            "71400000",
            &["is gfx942", "need gfx1250", FELL_BACK],
        ),
        with_stand_in(
            "strict_target",
            "gfx1250-strict",
            "71400000",
            &["is gfx1250-strict", "A0 stepping", "HSA_DISABLE_GFX12_STRICT=1", FELL_BACK],
        ),
        with_stand_in(
            "second_device",
            "gfx942,gfx1250",
            "71400000",
            &["chosen: rocm:1", PASSED, "multicast"],
        ),
        with_stand_in(
            "refusals",
            "gfx1250",
            "71400000",
            &[
                "gemm is not supported on rocm:0",
                "layout Nt, not Nn",
                "not RowByRow",
                "groups divide k",
            ],
        ),
        Trial::test("discovery::no_clusters", || without_multicast("STAND_IN_VERSION", "70051831")),
        Trial::test("discovery::a0_stepping", || without_multicast("STAND_IN_REVISION", "0")),
        Trial::ignorable_test("discovery::installed_runtime", installed_runtime),
        Trial::test("linking", linking),
    ]
}

fn on_stand_in(devices: &str, version: &str, expected: &[&str]) -> Outcome<String> {
    let library = stand_in::library()?;
    let settings = [("STAND_IN_DEVICES", devices.as_ref()), ("STAND_IN_VERSION", version.as_ref())];
    client::expect(&[(LIBRARY, library.as_os_str()), settings[0], settings[1]], expected)
}

/// With this setting the GEMM runs, but none of the kernels on offer uses multicast.
fn without_multicast(setting: &str, value: &str) -> Outcome {
    let library = stand_in::library()?;
    let variables = [(LIBRARY, library.as_os_str()), (setting, value.as_ref())];
    let printed = client::expect(&variables, &[PASSED])?;
    ensure(!printed.contains("multicast"), || format!("multicast is offered:\n{printed}"))
}

/// AMD's real library, found by the default search, on a machine with no AMD GPU.
fn installed_runtime() -> Outcome<Completion> {
    if Path::new("/dev/kfd").exists() {
        return Ok(Completion::ignored_with("this machine has an AMD GPU"));
    }
    let printed = client::expect(&[], &[FELL_BACK])?;
    if printed.contains("does not load") && env::var_os("MOEKIT_REQUIRE_HIP_RUNTIME").is_none() {
        return Ok(Completion::ignored_with("libamdhip64 is not installed"));
    }
    ensure(printed.contains("rocm:0: the driver reports no such device"), || printed.clone())?;
    Ok(Completion::Completed)
}

/// `rocm` alone links no HIP. With `hip-sys`, the program's own calls and ours work together.
fn linking() -> Outcome {
    let list_libraries = ("LD_TRACE_LOADED_OBJECTS", OsStr::new("1"));
    let linked = client::expect(&[list_libraries], &["libc.so"])?;
    ensure(linked.contains("amdhip64") == cfg!(feature = "hip-sys"), || linked.clone())?;
    if cfg!(feature = "hip-sys") {
        let library = stand_in::library()?;
        let variables = [LIBRARY, "LD_PRELOAD"].map(|name| (name, library.as_os_str()));
        client::expect(&variables, &["hip-sys: true, [7, 7, 7]"])?;
    }
    Ok(())
}
