//! The code objects that this build embeds, as LLVM's tools read them.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Outcome, output_of};

pub const CLANG: &str = env!("MOEKIT_BUILT_WITH_CLANG");
pub const OUT_DIR: &str = env!("OUT_DIR");

pub fn include_folders() -> [String; 3] {
    ["kernels-hip".into(), "kernels-portable".into(), format!("{OUT_DIR}/include")]
}

pub struct CodeObject {
    pub stem: String,
}

/// One kernel's part of the metadata note.
pub struct Kernel {
    metadata: String,
}

pub struct Instruction {
    pub address: u64,
    pub name: String,
    pub operands: String,
}

impl CodeObject {
    pub fn all() -> Vec<Self> {
        let rows = include_str!(concat!(env!("OUT_DIR"), "/hip_modules.rs")).lines();
        rows.filter_map(|row| Some(Self { stem: row.split('"').nth(1)?.to_owned() })).collect()
    }

    pub fn is_gemm(&self) -> bool {
        ["mx_gemm", "mx_gated_gemm", "fp8_gemm", "fp8_gated_gemm"]
            .iter()
            .any(|name| self.stem.starts_with(name))
    }

    pub fn source(&self) -> PathBuf {
        let folder = if self.is_gemm() { OUT_DIR } else { "kernels-portable" };
        Path::new(folder).join(format!("{}.cu", self.stem))
    }

    pub fn kernels(&self) -> Outcome<Vec<Kernel>> {
        let notes = self.read_with("llvm-readelf", "--notes")?;
        let entries = notes.split("\n  - .args:").skip(1);
        Ok(entries.map(|metadata| Kernel { metadata: metadata.to_owned() }).collect())
    }

    pub fn instructions(&self, kernel: &Kernel) -> Outcome<Vec<Instruction>> {
        let listing =
            self.read_with("llvm-objdump", &format!("--disassemble-symbols={}", kernel.name()))?;
        let parse = |line: &str| {
            let (text, comment) = line.rsplit_once("// ")?;
            let address = u64::from_str_radix(comment.split(':').next()?.trim(), 16).ok()?;
            let (name, operands) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
            Some(Instruction { address, name: name.to_owned(), operands: operands.to_owned() })
        };
        Ok(listing.lines().filter_map(parse).collect())
    }

    /// The kernel descriptors, as assembler directives.
    pub fn descriptors(&self) -> Outcome<String> {
        self.read_with("llvm-objdump", "--disassemble-all --section=.rodata")
    }

    /// What the compiler meant: its own listing, from compiling the source again.
    pub fn assembly(&self) -> Outcome<String> {
        let mut command = Command::new(CLANG);
        command.args(env!("MOEKIT_BUILT_WITH_FLAGS").split_whitespace());
        command.args(include_folders().iter().flat_map(|folder| ["-I", folder]));
        output_of(command.args(["-S", "-o", "-"]).arg(self.source()))
    }

    fn read_with(&self, tool: &str, options: &str) -> Outcome<String> {
        let tool = output_of(Command::new(CLANG).arg(format!("-print-prog-name={tool}")))?;
        let file = format!("{OUT_DIR}/hip_modules.{}.elf", self.stem);
        output_of(Command::new(tool.trim()).args(options.split(' ')).arg(file))
    }
}

impl Kernel {
    pub fn name(&self) -> &str {
        value_in(&self.metadata, ".symbol:").unwrap_or_default().trim_end_matches(".kd")
    }

    pub fn number(&self, key: &str) -> Outcome<usize> {
        Ok(value_in(&self.metadata, key).ok_or(format!("no {key} in the metadata"))?.parse()?)
    }

    /// The offset and size of each argument that the caller passes.
    pub fn arguments(&self) -> Vec<(usize, usize)> {
        let explicit = self.metadata.split("\n      - ").filter(|text| !text.contains("hidden_"));
        let number = |text, key| value_in(text, key)?.parse().ok();
        explicit.filter_map(|text| number(text, ".offset:").zip(number(text, ".size:"))).collect()
    }

    pub fn argument_bytes(&self) -> usize {
        self.arguments().last().map_or(0, |(offset, size)| offset + size)
    }
}

/// The word that follows `key`.
pub fn value_in<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.split_whitespace().skip_while(|word| *word != key).nth(1)
}
