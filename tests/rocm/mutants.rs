//! Plants faults in a copy of the GEMM's source, to show that the wave model finds them.

use std::fs;
use std::path::Path;

use libtest_mimic::Trial;

use crate::client::{self, KERNEL, PASSED};
use crate::code_object::CodeObject;
use crate::{Outcome, ensure, stand_in};

struct Mutant {
    name: &'static str,
    header: &'static str,
    /// Each text must occur once, and is replaced.
    edits: &'static [(&'static str, &'static str)],
    symptom: &'static str,
}

const GEMM: &str = "gfx1250/mx_gemm.cuh";
const WAIT: &str = "wait_for_tensor_loads<STAGES - 2>();";
const UNAWAITED: &str = "LDS accessed before its DMA was waited for";

const MUTANTS: [Mutant; 10] = [
    Mutant { name: "unchanged", header: GEMM, edits: &[], symptom: PASSED },
    Mutant { name: "removed_wait", header: GEMM, edits: &[(WAIT, "")], symptom: UNAWAITED },
    Mutant {
        name: "wait_one_load_short",
        header: GEMM,
        edits: &[(WAIT, "wait_for_tensor_loads<STAGES - 1>();")],
        symptom: UNAWAITED,
    },
    Mutant {
        name: "removed_barrier",
        header: GEMM,
        edits: &[("          barrier_signal();", ""), ("          barrier_wait();", "")],
        symptom: "LDS",
    },
    Mutant {
        name: "refill_before_barrier",
        header: GEMM,
        edits: &[(
            "barrier_wait();\n          producer.load(offset);",
            "producer.load(offset); barrier_wait();",
        )],
        symptom: "LDS",
    },
    // The layout of unscaled 8-bit WMMA, whose half-waves alternate every 8 bytes.
    Mutant {
        name: "wrong_fp8_interleave",
        header: GEMM,
        edits: &[
            ("lane / FRAGMENT_ROWS * PIECE", "lane / FRAGMENT_ROWS * 8"),
            (
                "*reinterpret_cast<const Vector<int, 4>*>(bytes)",
                "reinterpret_cast<const int*>(bytes)",
            ),
            ("words[word]", "words[PIECE_STRIDE == 32 ? word % 2 + word / 2 * 4 : word]"),
        ],
        symptom: "gemm: wrong result",
    },
    Mutant {
        name: "store_beyond_last_row",
        header: GEMM,
        edits: &[(">= tile.rows", "> tile.rows")],
        symptom: "16 bytes at",
    },
    Mutant {
        name: "dma_beyond_last_column",
        header: "gfx1250/mx_producer.cuh",
        edits: &[("tile.columns / FRAGMENT_ROWS", "Config::TILE_N / FRAGMENT_ROWS")],
        symptom: "1024 bytes at",
    },
    Mutant {
        name: "stage_overrun",
        header: GEMM,
        edits: &[("Stage stages[STAGES]", "Stage stages[STAGES - 1]")],
        symptom: "LDS access out of bounds",
    },
    Mutant {
        name: "misaligned_scales",
        header: GEMM,
        edits: &[("(top_ + lane) * sizeof(int)", "(top_ + lane) * sizeof(int) + 2")],
        symptom: "is not of aligned words",
    },
];

pub fn trials() -> Vec<Trial> {
    let trial =
        |mutant: Mutant| Trial::test(format!("mutant::{}", mutant.name), move || run(&mutant));
    MUTANTS.into_iter().map(trial).collect()
}

fn run(mutant: &Mutant) -> Outcome {
    let mut text = fs::read_to_string(Path::new("kernels-hip").join(mutant.header))?;
    for (old, new) in mutant.edits {
        ensure(text.matches(old).count() == 1, || format!("{old:?} does not occur exactly once"))?;
        text = text.replace(old, new);
    }
    let name = format!("mutant_{}", mutant.name);
    stand_in::folder(&format!("{name}/gfx1250"))?;
    fs::write(stand_in::folder(&name)?.join(mutant.header), text)?;
    let library = stand_in::build(&name, &[CodeObject { stem: KERNEL.to_owned() }])?;
    client::expect(&[("MOEKIT_HIP_LIBRARY", library.as_os_str())], &[mutant.symptom]).map(drop)
}
