//! Reads the shipped machine code for what neither the wave model nor an emulator would notice.

use std::fs;

use libtest_mimic::Trial;

use crate::code_object::{CodeObject, Instruction, Kernel, OUT_DIR, value_in};
use crate::{Outcome, ensure};

const LDS_LIMIT: usize = 327_680;
const SCALED_WMMA: &str = "v_wmma_scale_f32_16x16x128_f8f6f4";
/// For the large MX tiles. These are the counts of AITER's assembly kernels.
const MOST_INSTRUCTIONS_PER_WMMA: [(&str, f64); 2] =
    [("mx_gemm_a8w8_256x256", 2.6), ("mx_gemm_a8w4_256x256", 2.4)];
/// The arguments up to the row strides.
const PRELOADED_WORDS: &str = "28";

pub fn trials() -> Vec<Trial> {
    let trial = |object: CodeObject| {
        Trial::test(format!("code_object::{}", object.stem), move || {
            let kernels = object.kernels()?;
            ensure(!kernels.is_empty(), || "it has no kernel".to_owned())?;
            kernels.iter().try_for_each(|kernel| {
                let named = |error: libtest_mimic::Failed| {
                    format!("{}: {}", kernel.name(), error.message().unwrap_or_default()).into()
                };
                inspect(&object, kernel).map_err(named)
            })
        })
    };
    CodeObject::all().into_iter().map(trial).collect()
}

fn inspect(object: &CodeObject, kernel: &Kernel) -> Outcome {
    let code = object.instructions(kernel)?;
    let scratch = kernel.number(".private_segment_fixed_size:")?;
    ensure(scratch == 0, || format!("it uses {scratch} bytes of scratch"))?;
    let lds = kernel.number(".group_segment_fixed_size:")?;
    ensure(lds <= LDS_LIMIT, || format!("it uses {lds} bytes of LDS"))?;
    check_entry(&code)?;
    check_two_address_accesses(&code)?;
    if kernel.number(".vgpr_count:")? > 256 {
        check_high_registers(&code, &object.assembly()?)?;
    }
    if !object.is_gemm() {
        return check_struct_argument(kernel);
    }
    check_field_arguments(kernel)?;
    let descriptor = object.descriptors()?;
    let preloaded = value_in(&descriptor, ".amdhsa_user_sgpr_kernarg_preload_length");
    ensure(preloaded == Some(PRELOADED_WORDS), || format!("it preloads {preloaded:?} words"))?;
    check_wmmas(&code, object.stem.contains("a8w4"))?;
    check_mainloop(&code, &object.stem)
}

/// The two errata that concern the start of a kernel.
fn check_entry(code: &[Instruction]) -> Outcome {
    let is_vector_memory = |name: &str| {
        ["global_", "flat_", "buffer_", "scratch_", "tensor_", "cluster_"]
            .iter()
            .any(|kind| name.starts_with(kind))
    };
    let first = code.iter().position(|instruction| is_vector_memory(&instruction.name));
    let first = first.ok_or("it has no vector memory instruction")?;
    let names: Vec<_> = code.iter().map(|instruction| instruction.name.as_str()).collect();
    let opened = matches!(names[first..], ["global_prefetch_b8" | "global_wb", "v_nop", ..]);
    ensure(opened, || format!("its first vector memory instruction is a plain {}", names[first]))?;
    let skippable = names[..first].iter().any(|name| name.contains("branch"));
    ensure(!skippable, || "a branch comes before the opening prefetch".to_owned())?;
    let folded =
        code.iter().any(|one| one.name.starts_with("s_setreg") && one.operands.contains(", 0x"));
    ensure(!folded, || "a write to MODE carries a switch to the high registers".to_owned())?;
    let lost = code.windows(2).any(|pair| {
        pair[0].name.starts_with("s_setreg")
            && pair[0].operands.contains("MODE")
            && pair[1].name == "s_set_vgpr_msb"
    });
    ensure(!lost, || "s_set_vgpr_msb directly follows a write to MODE".to_owned())
}

/// On A0 silicon, `ds_*_2addr` silently corrupts LDS unless each address is a multiple of its data's
/// size. The wave model shows that every LDS address is a multiple of 4, which is enough only for `b32`.
fn check_two_address_accesses(code: &[Instruction]) -> Outcome {
    for Instruction { name, address, .. } in code.iter().filter(|one| one.name.contains("_2addr")) {
        ensure(name.ends_with("_b32"), || {
            format!("at {address:#x}, {name} needs an alignment of 8 bytes, which nothing checks")
        })?;
    }
    Ok(())
}

/// Registers above v255 are selected by a mode, and clang 22 can switch it one instruction early.
/// Both listings name them in comments: the compiler's as meant, the disassembler's by the mode.
fn check_high_registers(code: &[Instruction], assembly: &str) -> Outcome {
    let high = |text: &str| -> Vec<String> {
        text.split("/*")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once("*/")?.0.to_owned()))
            .collect()
    };
    let mut meant = assembly.lines().map(high).filter(|registers| !registers.is_empty());
    for Instruction { name, operands, address } in code {
        let used = high(operands);
        let right = used.is_empty() || meant.next() == Some(used);
        ensure(right, || format!("at {address:#x}, {name} {operands} is not what was meant"))?;
    }
    ensure(meant.next().is_none(), || "a high register was meant, and a low one is used".to_owned())
}

/// The values of the assertions that start with `subject` in the headers made from the Rust structs.
fn rust_layout(subject: &str) -> Outcome<Vec<usize>> {
    let mut values = Vec::new();
    let headers = |folder| fs::read_dir(format!("{OUT_DIR}/include/{folder}"));
    for header in headers("params")?.chain(headers("gfx1250")?) {
        let header = header?.path();
        // NVIDIA's own headers are in a folder.
        if header.is_dir() {
            continue;
        }
        for line in fs::read_to_string(header)?.lines() {
            if line.starts_with(&format!("static_assert({subject}")) {
                values
                    .push(value_in(line, "==").unwrap_or_default().trim_end_matches(");").parse()?);
            }
        }
    }
    Ok(values)
}

/// The compiler has asserted the offsets within the struct, and the stand-in HIP library compares
/// this size with that of the struct that each launch passes.
fn check_struct_argument(kernel: &Kernel) -> Outcome {
    let (arguments, sizes) = (kernel.arguments(), rust_layout("sizeof(")?);
    let one_struct = matches!(arguments[..], [(0, size)] if sizes.contains(&size));
    ensure(one_struct, || format!("its arguments, {arguments:?}, are not one Rust struct"))
}

fn check_field_arguments(kernel: &Kernel) -> Outcome {
    let rust = [rust_layout("__builtin_offsetof(GemmParams,")?, rust_layout("sizeof(GemmParams)")?];
    let offsets = kernel.arguments().into_iter().map(|(offset, _)| offset).collect();
    let compiled = [offsets, vec![kernel.argument_bytes()]];
    ensure(compiled == rust, || format!("offsets and size are {compiled:?}, but {rust:?} in Rust"))
}

fn check_wmmas(code: &[Instruction], fp4: bool) -> Outcome {
    for Instruction { name, operands, .. } in code.iter().filter(|one| one.name.contains("wmma")) {
        // From a scalar register or a constant, the hardware would take one scale for all rows.
        let scales = operands.split(", ").skip(4).filter(|scale| scale.starts_with('v')).count();
        let right = name == SCALED_WMMA
            && scales == 2
            && operands.contains("matrix_a_fmt:MATRIX_FMT_FP4") == fp4
            && !operands.contains("matrix_b_fmt")
            && !operands.contains("reuse");
        ensure(right, || format!("unexpected {name} {operands}"))?;
    }
    Ok(())
}

/// The mainloop is the shortest one that holds a WMMA.
fn check_mainloop(code: &[Instruction], stem: &str) -> Outcome {
    let count = |body: &[Instruction], name| body.iter().filter(|one| one.name == name).count();
    let loop_ending_at = |(end, branch): (usize, &Instruction)| {
        let words = branch
            .operands
            .trim()
            .parse::<u16>()
            .ok()
            .filter(|_| branch.name.contains("branch"))?;
        let target = branch.address.checked_add_signed(4 + 4 * i64::from(words.cast_signed()))?;
        code.get(code.iter().position(|one| one.address == target)?..=end)
    };
    let loops = code.iter().enumerate().filter_map(loop_ending_at);
    let body = loops.filter(|body| count(body, SCALED_WMMA) > 0).min_by_key(|body| body.len());
    let body = body.ok_or("no loop holds a scaled WMMA")?;
    let wmmas = count(body, SCALED_WMMA);
    ensure(wmmas == count(code, SCALED_WMMA), || "some WMMAs are outside the mainloop".to_owned())?;
    for needed in ["tensor_load_to_lds", "s_wait_tensorcnt", "s_barrier_signal", "s_barrier_wait"] {
        ensure(count(body, needed) == 1, || format!("the mainloop lacks its one {needed}"))?;
    }
    // Another wave may refill the stage as soon as this one signals, and the model's reads take no time.
    let before_signal = body.iter().take_while(|one| one.name != "s_barrier_signal");
    let last =
        before_signal.filter(|one| one.name.starts_with("ds_") || one.name == "s_wait_dscnt");
    let drained = last.last().is_some_and(|one| one.operands.trim() == "0x0");
    ensure(drained, || "the mainloop signals its barrier with LDS reads pending".to_owned())?;
    let ratio = body.len() as f64 / wmmas as f64;
    println!("{stem}: {} instructions for {wmmas} WMMAs, {ratio:.2} each", body.len());
    let lean = MOST_INSTRUCTIONS_PER_WMMA
        .iter()
        .all(|&(name, most)| !stem.starts_with(name) || ratio <= most);
    ensure(lean, || format!("the mainloop has {ratio:.2} instructions per WMMA"))
}
