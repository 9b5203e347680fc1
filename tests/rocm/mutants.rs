//! Plants faults in a copy of the GEMM's source, to show that the wave model finds them.

use std::fs;
use std::path::Path;

use libtest_mimic::Trial;

use crate::client::{self, CASE, KERNEL, PASSED};
use crate::code_object::CodeObject;
use crate::{Outcome, ensure, stand_in};

struct Mutant {
    name: &'static str,
    header: &'static str,
    /// Each text must occur once, and is replaced.
    edits: &'static [(&'static str, &'static str)],
    symptom: &'static str,
}

/// The kernel that has the faults of [`LAYER_MUTANTS`], and the conformance case that runs it.
const GATED_KERNEL: &str = "fp8_gated_gemm_32x128";
const LAYER_CASE: &str = "layer::strided::fp8";

const GEMM: &str = "gfx1250/gemm.cuh";
const PRODUCER: &str = "gfx1250/producer.cuh";
const WAVE_TILE: &str = "gfx1250/wave_tile.cuh";
const EPILOGUE: &str = "gfx1250/epilogue.cuh";
const WAIT: &str = "Producer<Config>::template wait<STAGES - 2>();";
const UNAWAITED: &str = "LDS accessed before its DMA was waited for";

const MUTANTS: [Mutant; 10] = [
    Mutant { name: "unchanged", header: GEMM, edits: &[], symptom: PASSED },
    Mutant { name: "removed_wait", header: GEMM, edits: &[(WAIT, "")], symptom: UNAWAITED },
    Mutant {
        name: "wait_one_load_short",
        header: GEMM,
        edits: &[(WAIT, "Producer<Config>::template wait<STAGES - 1>();")],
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
        header: WAVE_TILE,
        edits: &[
            ("lane / FRAGMENT_ROWS * PIECE_BYTES", "lane / FRAGMENT_ROWS * 8"),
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
        header: EPILOGUE,
        edits: &[("DOWN >= tile.rows", "DOWN > tile.rows")],
        symptom: "16 bytes at",
    },
    Mutant {
        name: "dma_beyond_last_column",
        header: PRODUCER,
        edits: &[("tile.columns / CODE_ROWS", "Config::TILE_N / CODE_ROWS")],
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
        header: WAVE_TILE,
        edits: &[("lane : row)) * sizeof(int)", "lane : row)) * sizeof(int) + 2")],
        symptom: "is not of aligned words",
    },
];

const LAYER_MUTANTS: [Mutant; 3] = [
    Mutant {
        name: "gather_wait_one_load_short",
        header: PRODUCER,
        edits: &[("STEPS * Gather<Config>::LOADS", "STEPS * Gather<Config>::LOADS + (STEPS > 0)")],
        symptom: UNAWAITED,
    },
    Mutant {
        name: "last_step_not_cut",
        header: PRODUCER,
        edits: &[("if (loads_codes()) TensorLoad::cut_rows(shape_, tail_);", "")],
        symptom: "128 bytes at",
    },
    Mutant {
        name: "removed_epilogue_barrier",
        header: EPILOGUE,
        edits: &[("barrier_signal();\n  barrier_wait();", "")],
        symptom: "LDS race",
    },
];

pub fn trials() -> Vec<Trial> {
    let trial = |mutant: Mutant, run: fn(&Mutant) -> Outcome| {
        Trial::test(format!("mutant::{}", mutant.name), move || run(&mutant))
    };
    let in_layer = LAYER_MUTANTS.map(|mutant| trial(mutant, run_layer));
    MUTANTS.map(|mutant| trial(mutant, run_gemm)).into_iter().chain(in_layer).collect()
}

fn run_gemm(mutant: &Mutant) -> Outcome {
    let library = stand_in::build(&plant(mutant)?, &[CodeObject { stem: KERNEL.to_owned() }])?;
    client::expect(&[("MOEKIT_HIP_LIBRARY", library.as_os_str())], &[mutant.symptom]).map(drop)
}

fn run_layer(mutant: &Mutant) -> Outcome {
    let object = CodeObject { stem: GATED_KERNEL.to_owned() };
    let library = stand_in::library_with(&plant(mutant)?, object)?;
    let variables = [("MOEKIT_HIP_LIBRARY", library.as_os_str()), (CASE, LAYER_CASE.as_ref())];
    client::expect(&variables, &[GATED_KERNEL, mutant.symptom]).map(drop)
}

/// Returns the name of the folder that has the faulty header.
fn plant(mutant: &Mutant) -> Outcome<String> {
    let mut text = fs::read_to_string(Path::new("kernels-hip").join(mutant.header))?;
    for (old, new) in mutant.edits {
        ensure(text.matches(old).count() == 1, || format!("{old:?} does not occur exactly once"))?;
        text = text.replace(old, new);
    }
    let name = format!("mutant_{}", mutant.name);
    // An earlier run may have left another header here.
    fs::remove_dir_all(stand_in::folder(&name)?)?;
    stand_in::folder(&format!("{name}/gfx1250"))?;
    fs::write(stand_in::folder(&name)?.join(mutant.header), text)?;
    Ok(name)
}
