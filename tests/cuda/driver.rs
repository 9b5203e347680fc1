//! Builds the stand-in, puts it in the place of libcuda, and reads what it saw.
//!
//! It is left in `target/tmp/cuda_stand_in`, where `LD_LIBRARY_PATH` can give it to a program.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::{env, fs, ptr, thread};

use cudarc::driver::result::{self, ctx};
use cudarc::driver::sys::{self, CUcontext};
use libloading::Library;
use moekit::{BackendKind, Device, DeviceId};

/// Devices 0 to 2 are whole Hoppers. This one has 7 multiprocessors, clusters of at most 4 blocks
/// and no memory pools.
pub const SLICE: usize = 3;

/// Each target, and a device that gets it.
pub const TARGETS: [(&str, usize); 3] = [("sm80", 4), ("sm89", 5), ("sm90", 0)];

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: it was just built from the sources here. The loader answers a later request for
    // either name with what is loaded already, even on a machine with a real driver.
    unsafe { Library::new(build()) }.unwrap()
});

/// Returns `libcuda.so`, which is empty and brings `libcuda.so.1` with it.
fn build() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda_stand_in");
    let [versioned, plain] = ["libcuda.so.1", "libcuda.so"].map(|name| folder.join(name));
    fs::create_dir_all(&folder).unwrap();
    let files = fs::read_dir("tests/cuda/stand_in").unwrap().map(|entry| entry.unwrap().path());
    let sources = files.filter(|file| file.extension().is_some_and(|extension| extension == "cpp"));
    let compile = |command: &mut Command| assert!(command.status().unwrap().success());
    // Only for its `cuda.h`: nvcc hands these files to the host's compiler.
    let flags = "-std=c++20 -shared -cudart=none -nodlink -Xcompiler=-fPIC,-Wall \
        -Xlinker=-soname=libcuda.so.1,-Bsymbolic -o";
    compile(Command::new(nvcc()).args(flags.split_whitespace()).arg(&versioned).args(sources));
    let flags =
        "-shared -Wl,-soname=libcuda.so,-rpath=$ORIGIN,--disable-new-dtags,--no-as-needed -o";
    compile(Command::new("cc").args(flags.split_whitespace()).args([&plain, &versioned]));
    plain
}

fn nvcc() -> PathBuf {
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os);
    let chosen = env::var_os("MOEKIT_NVCC").map(PathBuf::from).into_iter();
    chosen
        .chain(toolkits.map(|root| Path::new(&root).join("bin/nvcc")))
        .chain(["nvcc".into(), "/usr/local/cuda/bin/nvcc".into()])
        .find(|program| Command::new(program).arg("--version").output().is_ok())
        .expect("the feature `cuda` was built with an nvcc")
}

#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub kernel: String,
    pub blocks: usize,
    pub pdl: bool,
}

/// One test's turn with the stand-in. At its end, no rule may have been broken, no object may be
/// left, and no context may be current.
pub struct Driver {
    _turn: MutexGuard<'static, ()>,
}

impl Driver {
    pub fn take_turn() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let driver = Self { _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner) };
        // What a failed test left is not this one's.
        driver.fail_call(0);
        driver.take_violations();
        driver.take_launches();
        result::init().unwrap();
        driver
    }

    pub fn device(&self, ordinal: usize) -> Device {
        Device::open(DeviceId::new(BackendKind::Cuda, ordinal)).unwrap()
    }

    pub fn take_violations(&self) -> Vec<String> {
        lines("stand_in_take_violations", ptr::null())
    }

    pub fn take_launches(&self) -> Vec<Launch> {
        let parse = |line: String| {
            let (kernel, blocks) = line.trim_end_matches(" pdl").split_once(' ').unwrap();
            Launch {
                kernel: kernel.to_owned(),
                blocks: blocks.parse().unwrap(),
                pdl: line.ends_with(" pdl"),
            }
        };
        lines("stand_in_take_launches", ptr::null()).into_iter().map(parse).collect()
    }

    pub fn live_objects(&self) -> Vec<String> {
        lines("stand_in_live_objects", ptr::null())
    }

    /// Makes the `nth` call from now fail, of those that can. Returns what was left of the last count.
    pub fn fail_call(&self, nth: c_int) -> c_int {
        // SAFETY: this is its signature in `calls.cpp`.
        unsafe { LIBRARY.get::<extern "C" fn(c_int) -> c_int>("stand_in_fail_call") }.unwrap()(nth)
    }

    pub fn embedded_kernels(&self, target: &str) -> BTreeSet<String> {
        cubins(target).flat_map(|(_, image)| lines("stand_in_kernels_of", image.as_ptr())).collect()
    }

    /// MOEKIT_CUDA_ARCHS may leave out any but Hopper.
    pub fn built_targets(&self) -> impl Iterator<Item = (&'static str, usize)> {
        TARGETS.into_iter().filter(|&(name, _)| name == "sm90" || cubins(name).next().is_some())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let (violations, none): (_, [&str; 0]) = (self.take_violations(), []);
        if thread::panicking() {
            return eprintln!("violations: {violations:?}");
        }
        assert_eq!(violations, none);
        assert_eq!(self.live_objects(), none);
        assert_eq!(current_context(), None);
    }
}

fn lines(function: &str, argument: *const u8) -> Vec<String> {
    // SAFETY: each of these returns a text, and takes either a cubin or nothing.
    let text = unsafe {
        let function = LIBRARY.get::<extern "C" fn(*const u8) -> *const c_char>(function);
        CStr::from_ptr(function.unwrap()(argument))
    };
    text.to_string_lossy().lines().map(str::to_owned).collect()
}

/// The name and the bytes of each embedded module of a target. There are none if it was not built.
pub fn cubins(target: &str) -> impl Iterator<Item = (&'static str, Vec<u8>)> {
    include_str!(concat!(env!("OUT_DIR"), "/cuda_modules.rs")).lines().filter_map(move |row| {
        let mut quoted = row.split('"').skip(1).step_by(2);
        let (name, file) = (quoted.next()?, quoted.next()?);
        file.ends_with(&format!("{target}.{name}.elf")).then(|| (name, fs::read(file).unwrap()))
    })
}

pub fn current_context() -> Option<CUcontext> {
    ctx::get_current().unwrap()
}

/// Runs `action` as a program does that has selected this device, and checks that it still has.
pub fn with_context<T>(ordinal: usize, action: impl FnOnce() -> T) -> T {
    // SAFETY: the stand-in checks the ordinal and the context.
    unsafe {
        let context = result::primary_ctx::retain(ordinal as c_int).unwrap();
        sys::cuCtxPushCurrent_v2(context).result().unwrap();
        let (outcome, mut popped) = (action(), ptr::null_mut());
        sys::cuCtxPopCurrent_v2(&raw mut popped).result().unwrap();
        assert_eq!(popped, context);
        outcome
    }
}
