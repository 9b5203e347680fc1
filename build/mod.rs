//! Writes the generated headers, then hands over to each vendor's compiler.

#[macro_use]
mod params;
mod compile;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "rocm")]
mod hip;
#[cfg(feature = "cuda")]
mod nvidia;

#[path = "../src/backend/gpu/params/mod.rs"]
mod portable_params;

use std::path::{Path, PathBuf};
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub fn build() -> Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    for (name, header) in portable_params::HEADERS {
        write_header(&out, &format!("params/{name}"), &header())?;
    }
    #[cfg(feature = "cuda")]
    cuda::build(&out)?;
    #[cfg(feature = "rocm")]
    hip::build(&out)?;
    Ok(())
}

/// Writes `<name>.h` under `out/include`, which is on every kernel's include path.
fn write_header(out: &Path, name: &str, text: &str) -> Result<()> {
    let file = out.join(format!("include/{name}.h"));
    fs::create_dir_all(file.parent().unwrap_or(out))?;
    Ok(fs::write(file, text)?)
}

/// Reads an environment variable that the result depends on.
fn setting(name: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
