//! Runs one vendor's compiler over its sources, in parallel and with a cache, and embeds the results.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

use super::{Result, setting};

const PORTABLE: &str = "kernels-portable";

/// A compiler that turns one source file into one code object.
#[derive(Clone)]
pub struct Compiler {
    pub program: PathBuf,
    /// What `--version` printed, and whatever else decides its output besides the flags.
    pub version: String,
    pub flags: Vec<OsString>,
    /// The folder that holds this vendor's `vendor.cuh`.
    pub folder: &'static str,
}

/// What `program --version` prints, if it runs.
pub fn version_of(program: &Path) -> Option<String> {
    let output = Command::new(program).arg("--version").output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

/// docs.rs has no GPU compilers, and runs nothing.
pub fn only_documenting() -> bool {
    setting("DOCS_RS").is_some()
}

impl Compiler {
    /// Compiles the portable kernels and the vendor's `own`, and returns each one's stem and code
    /// object.
    pub fn compile_all(&self, out: &Path, own: Vec<PathBuf>) -> Result<Vec<(String, PathBuf)>> {
        println!("cargo::rerun-if-changed={PORTABLE}");
        println!("cargo::rerun-if-changed={}", self.folder);
        let folders = [self.folder.into(), PORTABLE.into(), out.join("include")];
        let sources = [own, sources_under(Path::new(PORTABLE))?].concat();
        let cache = setting("MOEKIT_KERNEL_CACHE").unwrap_or_else(|| out.join("objects"));
        fs::create_dir_all(&cache)?;

        let queue = Mutex::new(sources.iter());
        let work = || -> Result<Vec<_>> {
            let next = || queue.lock().ok()?.next();
            std::iter::from_fn(next).map(|source| self.compile(source, &folders, &cache)).collect()
        };
        let jobs = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
        let mut objects = Vec::new();
        thread::scope(|scope| -> Result<()> {
            for worker in
                (0..sources.len().min(jobs)).map(|_| scope.spawn(work)).collect::<Vec<_>>()
            {
                objects.extend(worker.join().map_err(|_| "a compile job panicked")??);
            }
            Ok(())
        })?;
        objects.sort();
        Ok(objects)
    }

    fn compile(
        &self,
        source: &Path,
        folders: &[PathBuf],
        cache: &Path,
    ) -> Result<(String, PathBuf)> {
        let stem = source.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let mut hasher = DefaultHasher::new();
        (&self.version, &self.flags).hash(&mut hasher);
        hash_with_includes(source, folders, &mut Vec::new(), &mut hasher)?;
        let object = cache.join(format!("{stem}-{:016x}.elf", hasher.finish()));
        if object.exists() {
            return Ok((stem, object));
        }
        // Another build may share the cache, so only a whole file gets the final name.
        let partial = object.with_extension(format!("{}.partial", std::process::id()));
        let mut command = Command::new(&self.program);
        command.args(&self.flags);
        for folder in folders {
            command.arg("-I").arg(folder);
        }
        let output = command.arg(source).arg("-o").arg(&partial).output()?;
        let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if !output.status.success() {
            return Err(format!("{command:?} failed:\n{log}").into());
        }
        log.lines().for_each(|line| println!("cargo::warning={stem}: {line}"));
        fs::rename(partial, &object)?;
        Ok((stem, object))
    }
}

/// Returns an expression of type `&[(&str, &CodeObject)]`, whose files start with `prefix`.
pub fn embed(out: &Path, prefix: &str, objects: &[(String, PathBuf)]) -> Result<String> {
    let mut rows = String::new();
    for (stem, object) in objects {
        // A copy, so that clearing a shared cache cannot break a later compile of the crate.
        let copy = out.join(format!("{prefix}.{stem}.elf"));
        fs::copy(object, &copy)?;
        rows += &format!("    ({stem:?}, &CodeObject(*include_bytes!({copy:?}))),\n");
    }
    Ok(format!("&[\n{rows}]\n"))
}

/// The `.cu` files in a folder and those below it. Each one's stem names its module.
pub fn sources_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut sources = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            sources.extend(sources_under(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "cu") {
            sources.push(path);
        }
    }
    Ok(sources)
}

/// Follows every `#include "..."`, whether or not the preprocessor would.
fn hash_with_includes(
    file: &Path,
    folders: &[PathBuf],
    seen: &mut Vec<PathBuf>,
    hasher: &mut DefaultHasher,
) -> Result<()> {
    let file = file.canonicalize()?;
    if seen.contains(&file) {
        return Ok(());
    }
    let text = fs::read_to_string(&file)?;
    text.hash(hasher);
    seen.push(file.clone());
    for name in
        text.lines().filter_map(|line| line.trim().strip_prefix("#include \"")?.split('"').next())
    {
        let places = file.parent().into_iter().chain(folders.iter().map(PathBuf::as_path));
        if let Some(header) = places.map(|folder| folder.join(name)).find(|path| path.exists()) {
            hash_with_includes(&header, folders, seen, hasher)?;
        }
    }
    Ok(())
}
