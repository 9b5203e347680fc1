//! Builds the stand-in HIP library: the kernels' own sources, compiled for the host against the wave
//! model in `model/`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use rayon::prelude::*;

use crate::code_object::{CLANG, CodeObject, include_folders};
use crate::{Outcome, output_of};

const MODEL: &str = "tests/rocm/model";

/// The fortified `longjmp` refuses to switch stacks.
const FLAGS: &str = "--driver-mode=g++ -std=c++20 -fPIC -U_FORTIFY_SOURCE";
const MODEL_FLAGS: &str = "-O2 -march=native";

/// Makes every load and store call the model first.
const KERNEL_FLAGS: &str = "-O1 -ffp-contract=off -fno-strict-aliasing -fsanitize=kernel-address \
    -mllvm -asan-instrumentation-with-call-threshold=0 -mllvm -asan-kernel-mem-intrinsic-prefix \
    -mllvm -asan-stack=0 -mllvm -asan-globals=0 -mllvm -asan-opt-globals=0 -Wno-psabi \
    -Wno-pass-failed";

/// The library with every kernel.
pub fn library() -> Outcome<PathBuf> {
    static BUILT: OnceLock<Outcome<PathBuf>> = OnceLock::new();
    BUILT.get_or_init(|| build("wave_model", &CodeObject::all())).clone()
}

/// A library with the kernels of `objects`. Headers in [`folder`] take the place of the real ones.
pub fn build(name: &str, objects: &[CodeObject]) -> Outcome<PathBuf> {
    link(name, objects, Vec::new())
}

/// The same for one object, with all the others as [`library`] has them.
pub fn library_with(name: &str, object: CodeObject) -> Outcome<PathBuf> {
    let whole = library()?;
    let others = CodeObject::all().into_iter().filter(|other| other.stem != object.stem);
    let others = others.map(|other| whole.with_file_name(other.stem).with_extension("o")).collect();
    link(name, &[object], others)
}

fn link(name: &str, objects: &[CodeObject], mut parts: Vec<PathBuf>) -> Outcome<PathBuf> {
    let folder = folder(name)?;
    let kernels: Vec<_> =
        objects.iter().map(|object| wrap(object, &folder)).collect::<Outcome<_>>()?;
    parts.extend(compile_all(&kernels, KERNEL_FLAGS, &folder)?);
    parts.extend(model_objects()?);
    let library = folder.join("libhip_stand_in.so");
    output_of(clang().args(["-shared", "-Wl,-z,defs,-Bsymbolic", "-o"]).arg(&library).args(parts))?;
    Ok(library)
}

pub fn folder(name: &str) -> Outcome<PathBuf> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

fn model_objects() -> Outcome<Vec<PathBuf>> {
    static BUILT: OnceLock<Outcome<Vec<PathBuf>>> = OnceLock::new();
    let build = || {
        let mut files: Vec<_> = fs::read_dir(MODEL)?.flatten().map(|entry| entry.path()).collect();
        files.retain(|file| file.extension().is_some_and(|extension| extension == "cpp"));
        compile_all(&files, MODEL_FLAGS, &folder("wave_model_runtime")?)
    };
    BUILT.get_or_init(build).clone()
}

/// Writes a file that includes the object's source and exports each of its kernels.
fn wrap(object: &CodeObject, folder: &Path) -> Outcome<PathBuf> {
    let mut text =
        format!("#include \"target.cuh\"\n#include {:?}\n", object.source().canonicalize()?);
    for kernel in object.kernels()? {
        let (bytes, threads) =
            (kernel.argument_bytes(), kernel.number(".max_flat_workgroup_size:")?);
        text += &format!("MODEL_KERNEL({}, {bytes}, {threads})\n", kernel.name());
    }
    let file = folder.join(format!("{}.cpp", object.stem));
    fs::write(&file, text)?;
    Ok(file)
}

fn compile_all(sources: &[PathBuf], flags: &str, folder: &Path) -> Outcome<Vec<PathBuf>> {
    let includes = [&[folder.display().to_string(), MODEL.into()][..], &include_folders()].concat();
    let compile = |source: &PathBuf| {
        let object = folder.join(source.file_name().unwrap_or_default()).with_extension("o");
        let mut command = clang();
        command.args(flags.split_whitespace()).args(includes.iter().flat_map(|path| ["-I", path]));
        output_of(command.arg("-c").arg(source).arg("-o").arg(&object)).map(|_| object)
    };
    sources.par_iter().map(compile).collect()
}

fn clang() -> Command {
    let mut command = Command::new(CLANG);
    command.args(FLAGS.split_whitespace());
    command
}
