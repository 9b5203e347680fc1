//! The fused layer. Each token is quantized once, and the gated GEMM gathers its rows from those. No
//! row is copied for an expert, and no gate or up value reaches memory.

use super::launcher::{Launcher, Scaled};
use super::params::Gating;
use super::select::{self, Shape};
use super::variants::{Variant, Weights};
use super::{Gfx1250, Matrices, units};
use crate::backend::Planning;
use crate::backend::gpu::params::groups::{GROUPS_SPANS, GroupTable};
use crate::backend::gpu::sort::SortPlan;
use crate::backend::layer::{
    Buffer, Builder, CodeCopy, CombineStep, Cost, ExpertRows, ExpertsArgs, ExpertsShape, Layer,
    Parts, RouteStep, Run,
};
use crate::backend::ranking::{Estimate, Grounds};
use crate::format::{BLOCK, Fp8, Fp8Scales, Mx, MxLayout, MxScaleRule, ScaleBlock, mx_block};
use crate::ops::mx::Plane;
use crate::ops::permute::{BoundSort, Sort};
use crate::ops::{
    Grouping, MoeLayer, MxQuantize, MxQuantizeArgs, Quantize, QuantizeArgs, Weight, WeightFormat,
};
use crate::tensor::Operand;
use crate::{DType, Plan, Result};

/// Of MX rows. It pads their width as the weights' is padded.
const MX_ROWS: MxLayout = MxLayout::ShuffledScales;

/// There is a candidate for each gated GEMM of the routed experts. They differ in nothing else, so
/// the estimates leave out the rest of the layer.
pub(super) fn plan(chip: &Gfx1250, op: &MoeLayer, planning: &Planning<'_>) -> Result<Layer> {
    let (units, mut candidates) = (units(planning), Vec::new());
    let shared = ExpertsShape::shared(op).map(|shape| Choice::all(shape, units).into_iter().next());
    // The composed layer says why a format is refused.
    if !matches!(shared, Some(None)) {
        for choice in Choice::all(ExpertsShape::routed(op), units) {
            let builder = fused(chip, op, choice, shared.flatten());
            candidates.push((choice.gated.1.symbol(), Grounds::Estimate(choice.estimate), builder));
        }
    }
    Layer::plan(op, planning, candidates)
}

fn fused<'a>(
    chip: &'a Gfx1250,
    op: &'a MoeLayer,
    routed: Choice,
    shared: Option<Choice>,
) -> Builder<'a> {
    Box::new(move |parts| {
        let (route, combine) = (RouteStep::plan(op, parts)?, CombineStep::plan(op, parts)?);
        let tokens = Tokens::plan(routed, parts)?;
        let differs = shared.filter(|shared| shared.is_mx() != routed.is_mx());
        let others = differs.map(|shared| Tokens::plan(shared, parts)).transpose()?;
        let experts = Experts::plan(chip, routed, parts)?;
        let shared = shared.map(|shared| Experts::plan(chip, shared, parts)).transpose()?;
        Ok(Box::new(move |run| {
            let (routes, rows) = (route.run(run)?, tokens.quantize(run)?);
            experts.run(run, ExpertsArgs::routed(run.args, &routes.ids), &rows)?;
            if let Some(shared) = &shared {
                let rows = others.as_ref().map_or(Ok(rows), |others| others.quantize(run))?;
                shared.run(run, ExpertsArgs::shared(run.args), &rows)?;
            }
            let addend = shared.as_ref().map(|shared| &shared.rows.results);
            combine.run(run, &routes, &experts.rows, addend).map(|()| routes.ids)
        }))
    })
}

/// The two GEMMs of some experts.
#[derive(Clone, Copy)]
struct Choice {
    shape: ExpertsShape,
    gated: (Shape, Variant),
    down: (Shape, Variant),
    /// The clocks are those of both, and the rest is of the gated GEMM.
    estimate: Estimate,
}

impl Choice {
    fn is_mx(&self) -> bool {
        self.gated.0.weights != Weights::BlockFp8
    }

    /// Each gated GEMM that can run these experts, the best first, with the best down GEMM.
    fn all(shape: ExpertsShape, units: usize) -> Vec<Self> {
        use WeightFormat::*;
        let weights = match shape.format {
            _ if !shape.suits_gated_gemm() => return Vec::new(),
            Fp8 => Weights::BlockFp8,
            Mxfp8 => Weights::Mxfp8,
            Mxfp4 => Weights::Mxfp4,
            Bf16 | Fp8Row | Nvfp4 | Int4 => return Vec::new(),
        };
        let gemm = |gated, n, k| Shape {
            weights,
            gated,
            grouping: shape.groups.map(|_| Grouping::Spans),
            groups: shape.groups.unwrap_or(1),
            m: shape.rows,
            n,
            k: if weights == Weights::BlockFp8 { k } else { MX_ROWS.code_matrix([1, k])[1] },
            expected_rows: Some(shape.expected_rows()),
        };
        let (hidden, width) = (shape.layer.config.hidden, shape.intermediate);
        let (first, second) = (gemm(true, width, hidden), gemm(false, hidden, width));
        let (down, of_down) = select::estimates(&second, units)[0];
        let choice = |(gated, of): (Variant, Estimate)| {
            let estimate = Estimate { clocks: of.clocks + of_down.clocks, ..of };
            Self { shape, gated: (first, gated), down: (second, down), estimate }
        };
        select::estimates(&first, units).into_iter().map(choice).collect()
    }
}

/// Rows in MXFP8 or in block FP8.
struct Quantized {
    mx: bool,
    codes: Buffer,
    scales: Buffer,
}

impl Quantized {
    fn new(mx: bool, size @ [rows, k]: [usize; 2], parts: &mut Parts<'_>) -> Result<Self> {
        let (codes, scale_type, scales) = match mx {
            true => (MX_ROWS.code_matrix(size), DType::E8M0, MX_ROWS.scale_matrix(size)),
            false => (size, DType::F32, [rows, k.div_ceil(BLOCK)]),
        };
        let codes = parts.buffer(DType::E4M3, &codes)?;
        Ok(Self { mx, codes, scales: parts.buffer(scale_type, &scales)? })
    }

    fn at(&self, run: &Run<'_>) -> Scaled {
        let (codes, scales) = (run.at(&self.codes), run.at(&self.scales));
        scaled(&match self.mx {
            true => Weight::Mx(Mx::new(codes, scales, MX_ROWS)),
            false => Weight::Fp8(Fp8::new(codes, scales, ScaleBlock::Row)),
        })
    }

    fn row_bytes(&self) -> usize {
        self.codes.row_bytes() + self.scales.row_bytes()
    }
}

fn scaled(matrix: &Weight<Operand>) -> Scaled {
    match matrix {
        Weight::Fp8(fp8) => Scaled::block_fp8(fp8),
        &Weight::Mx(Mx { ref codes, ref scales, layout }) => {
            let codes = Plane::of(codes, layout.code_tile());
            Scaled::mx(Mx::new(codes, Plane::of(scales, layout.scale_tile()), layout))
        }
        Weight::WeightOnly(_) => unreachable!("`bind` checked the planned format"),
    }
}

/// The quantized hidden states.
enum Tokens {
    BlockFp8(Plan<Quantize>, Quantized),
    Mx(Plan<MxQuantize>, Quantized),
    Given(CodeCopy, Quantized),
}

impl Tokens {
    fn plan(choice: Choice, parts: &mut Parts<'_>) -> Result<Self> {
        let (MoeLayer { tokens, config, dtype, .. }, mx) = (choice.shape.layer, choice.is_mx());
        let rows = Quantized::new(mx, [tokens, config.hidden], parts)?;
        Ok(if mx {
            let quantize = MxQuantize::new(DType::E4M3, tokens, config.hidden).layout(MX_ROWS);
            Self::Mx(parts.plan(quantize.input(dtype))?, rows)
        } else if let Some(copy) = CodeCopy::plan(&choice.shape, parts)? {
            Self::Given(copy, rows)
        } else {
            let quantize = Quantize::new(tokens, config.hidden, ScaleBlock::Row).input(dtype);
            Self::BlockFp8(parts.plan(quantize.scales(config.input_scales))?, rows)
        })
    }

    fn quantize(&self, run: &Run<'_>) -> Result<Scaled> {
        let (Self::BlockFp8(_, rows) | Self::Mx(_, rows) | Self::Given(_, rows)) = self;
        let input = run.view(&run.args.hidden_states);
        let (codes, scales) = (run.write(&rows.codes), run.write(&rows.scales));
        let written = rows.codes.bytes() + rows.scales.bytes();
        let (stage, read) = match self {
            Self::BlockFp8(plan, _) => {
                run.part(plan, QuantizeArgs::new(input, Fp8::new(codes, scales, ScaleBlock::Row)))?;
                ("quantize input", run.args.hidden_states.bytes())
            }
            Self::Mx(plan, _) => {
                run.part(plan, MxQuantizeArgs::new(input, Mx::new(codes, scales, MX_ROWS)))?;
                ("quantize input", run.args.hidden_states.bytes())
            }
            Self::Given(copy, _) => {
                let to = Fp8::new(run.at(&rows.codes), run.at(&rows.scales), ScaleBlock::Row);
                copy.to_rows(run, to, None)?;
                ("copy codes", written)
            }
        };
        run.timeline.end(stage, None, Cost::default().plus_bytes(read + written))?;
        Ok(rows.at(run))
    }
}

/// The order of the slots, by expert.
struct Order {
    sort: SortPlan,
    first_rows: Buffer,
    row_counts: Buffer,
    offsets: Buffer,
    row_slots: Buffer,
}

impl Order {
    fn plan(chip: &Gfx1250, op: &MoeLayer, parts: &mut Parts<'_>) -> Result<Self> {
        let (tokens, top_k, held) = (op.tokens, op.config.top_k, op.held());
        let sort =
            Sort { tokens, top_k, experts: held.len(), first_expert: held.start, block_m: 1 };
        Ok(Self {
            sort: SortPlan::new(&chip.driver, sort, &mut parts.layout)?,
            first_rows: parts.buffer(DType::I32, &[held.len()])?,
            row_counts: parts.buffer(DType::I32, &[held.len()])?,
            offsets: parts.buffer(DType::I64, &[held.len() + 1])?,
            row_slots: parts.buffer(DType::I32, &[sort.slots()])?,
        })
    }

    /// Returns each expert's span of rows.
    fn sort(&self, run: &Run<'_>, ids: &Operand, rows: &ExpertRows) -> Result<GroupTable> {
        let [first, second, slots] =
            [&self.first_rows, &self.row_counts, &self.row_slots].map(|buffer| run.at(buffer));
        let args = BoundSort {
            ids: *ids,
            padded_offsets: first,
            padded_sizes: second,
            offsets: run.at(&self.offsets),
            slot_rows: run.at(&rows.slot_rows),
            row_slots: Some(slots),
            row_experts: Some(run.at(&rows.row_experts)),
        };
        // SAFETY: `bind` checked the ids, and `plan` sized the vectors and the sort's workspace.
        unsafe { self.sort.enqueue(run.stream, &args, run.workspace) }?;
        run.timeline.end(
            "sort",
            None,
            Cost::default().plus_bytes(ids.bytes() + 3 * slots.bytes()),
        )?;
        Ok(GroupTable {
            first: first.as_ptr(),
            second: second.as_ptr(),
            kind: GROUPS_SPANS,
            groups: first.len() as i32,
            rows: slots.len() as i32,
            alignment: 1,
        })
    }
}

struct Experts {
    shape: ExpertsShape,
    /// The shared expert has none.
    order: Option<Order>,
    gated: Launcher,
    activated: Quantized,
    down: Launcher,
    rows: ExpertRows,
}

impl Experts {
    fn plan(chip: &Gfx1250, choice: Choice, parts: &mut Parts<'_>) -> Result<Self> {
        let (Choice { shape, gated, down, .. }, units) = (choice, units(parts.planning));
        let results = parts.buffer(DType::Bf16, &[shape.rows, shape.layer.config.hidden])?;
        Ok(Self {
            shape,
            order: shape.groups.map(|_| Order::plan(chip, &shape.layer, parts)).transpose()?,
            gated: Launcher::new(chip, gated.0, &gated.1, units)?,
            activated: Quantized::new(choice.is_mx(), [shape.rows, shape.intermediate], parts)?,
            down: Launcher::new(chip, down.0, &down.1, units)?,
            rows: ExpertRows::new(&shape, results, parts)?,
        })
    }

    fn run(&self, run: &Run<'_>, args: ExpertsArgs<'_>, tokens: &Scaled) -> Result<()> {
        let order = self.order.as_ref().zip(args.ids);
        let table = order.map(|(order, ids)| order.sort(run, ids, &self.rows)).transpose()?;
        let (activated, results) = (self.activated.at(run), &self.rows.results);
        let (hidden, width) = (self.shape.layer.config.hidden, self.shape.intermediate);
        let end = |name, matrices, [outputs, inputs]: [usize; 2], row_bytes| {
            let cost = Cost {
                row_flops: matrices * 2 * outputs * inputs,
                expert_bytes: matrices * self.shape.format.matrix_bytes(outputs, inputs),
                row_bytes: self.activated.row_bytes() + row_bytes,
                ..Cost::default()
            };
            run.timeline.end(name, self.shape.shared_load(), cost)
        };

        let (gate, codes) = (scaled(&args.weights.gate), run.at(&self.activated.codes));
        let mut params = self.gated.params(tokens, &gate, &codes, table);
        params.gating = self.gating(run, args, &activated);
        // SAFETY: `bind` checked the weights against the layer that the buffers were planned for, and
        // the kernel bounds the slots that it gathers by.
        unsafe { self.gated.launch(run.stream, &params) }?;
        let gathered = tokens.codes.row_bytes + tokens.scales.row_bytes;
        end("gate, up, activation", 2, [width, hidden], gathered)?;

        let down = scaled(&args.weights.down);
        let params = self.down.params(&activated, &down, &run.at(results), table);
        // SAFETY: as above.
        unsafe { self.down.launch(run.stream, &params) }?;
        end("down", 1, [hidden, width], results.row_bytes())
    }

    fn gating(&self, run: &Run<'_>, args: ExpertsArgs<'_>, activated: &Scaled) -> Gating {
        let MoeLayer { tokens, config, .. } = self.shape.layer;
        let (up, up_scales, up_strides) = scaled(&args.weights.up).as_weights();
        let activation = self.shape.activation().coefficients();
        let row_slots = self.order.as_ref().map(|order| run.at(&order.row_slots));
        Gating {
            up,
            up_scales,
            up_strides,
            gate_bias: Matrices::optional(args.biases.map(|biases| &biases.gate)),
            up_bias: Matrices::optional(args.biases.map(|biases| &biases.up)),
            d_scales: activated.scales.locate(0, 0, 0),
            d_scales_row_stride: activated.scales.row_stride as u64,
            row_slots: row_slots.map_or(std::ptr::null_mut(), |slots| slots.as_ptr()),
            top_k: config.top_k as u32,
            tokens: tokens as u32,
            limit: activation.limit,
            alpha: activation.alpha,
            up_offset: activation.up_offset,
            scale_rule: match self.activated.mx {
                true => mx_block::scale_offset(DType::E4M3, MxScaleRule::default()),
                false => (config.input_scales == Fp8Scales::PowerOfTwo).into(),
            },
        }
    }
}
