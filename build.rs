//! Compiles every GPU kernel ahead of time, for the backends that are switched on.

#[cfg(any(feature = "cuda", feature = "rocm"))]
#[path = "build/mod.rs"]
mod kernels;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(any(feature = "cuda", feature = "rocm"))]
    if let Err(problem) = kernels::build() {
        problem.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}
