//! `moekit moe`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use comfy_table::CellAlignment;
use moekit::checkpoint::partial::Partial;
use moekit::checkpoint::{LoadedLayer, SeparateRouter, StoredLayer};
use moekit::ops::{MoeConfig, MoeLayer, MoeLayerArgs, Router, RouterArgs, Stage, WeightFormat};
use moekit::{BackendKind, DType, Device, Stream, Tensor};

use crate::builtin::{Builtin, Errors, TOLERANCE, seeded_input};
use crate::memory;
use crate::options::{DeviceOption, KernelOptions, open_layer, weight_format};
use crate::report::{print, significant, table};
use crate::tensor_files::{Input, Needs, Output};

/// The whole layer is run until it has had this many runs or this much time.
const TIMING: (usize, Duration) = (20, Duration::from_millis(100));

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceOption,
    /// A Hugging Face model folder [default: a built-in layer]
    #[arg(long, value_name = "DIR", requires = "layer")]
    model: Option<PathBuf>,
    /// The index of the model's layer, from 0
    #[arg(long, value_name = "N", requires = "model")]
    layer: Option<usize>,
    /// Convert the experts on load [default: as stored; unquantized ones become fp8, or mxfp8 on ROCm]
    #[arg(long, ignore_case = true, value_parser = weight_format())]
    weights: Option<WeightFormat>,
    /// A safetensors file with `hidden_states` [tokens, hidden] [default: seeded ones]
    #[arg(long, value_name = "FILE", requires = "model")]
    input: Option<PathBuf>,
    /// The safetensors file to write `output` to
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The number of seeded tokens [default: 4096 on a GPU, 128 on the CPU]
    #[arg(long, value_name = "N", conflicts_with = "input")]
    tokens: Option<usize>,
    #[command(flatten)]
    kernel: KernelOptions,
}

impl Args {
    fn prepare_output(&self) -> Result<Option<Output>> {
        let prepare = |path| Output::prepare(path, self.input.as_deref(), self.model.as_deref());
        self.output.as_deref().map(prepare).transpose()
    }
}

pub fn run(args: &Args) -> Result<()> {
    let device = args.device.open()?;
    print(format_args!("device  {} ({})", device.id(), device.info().name))?;
    let usual = if device.id().backend == BackendKind::Cpu { 128 } else { 4096 };
    let tokens = args.tokens.unwrap_or(usual);
    match args.model.as_deref().zip(args.layer) {
        Some((model, layer)) => run_model(args, device, model, layer, tokens),
        None => run_builtin(args, device, tokens),
    }
}

fn run_model(args: &Args, device: Device, model: &Path, index: usize, tokens: usize) -> Result<()> {
    let stored = open_layer(model, index)?.format(args.weights);
    let config = stored.config(device).map_err(|error| match args.weights {
        Some(_) => anyhow!(error),
        None => anyhow!("{error} (`--weights` chooses the format)"),
    })?;
    let table = stored.token_table();
    let router_hidden = stored.separate_router_hidden();
    let needs = Needs { hidden: config.hidden, token_ids: table.is_some(), router_hidden };
    let input = match &args.input {
        Some(path) => Input::read(path, needs)?,
        None => {
            let own = router_hidden.map(|hidden| seeded_input(tokens, hidden, None)).transpose()?;
            let input = seeded_input(tokens, config.hidden, table.map(|table| table.vocabulary()))?;
            Input { router_states: own.map(|own| own.bytes), ..input }
        }
    };
    let output = args.prepare_output()?;
    let name = format!("{index} of {}", model.display());
    let outcome = execute(device, &args.kernel, &name, stored, &input)?;
    print_stages(&outcome)?;
    output.map_or(Ok(()), |output| output.write(&input, &outcome.output))
}

fn run_builtin(args: &Args, device: Device, tokens: usize) -> Result<()> {
    let output = args.prepare_output()?;
    memory::needed_for("the built-in layer");
    let builtin = Builtin::new();
    let folder = Partial::new_in(&std::env::temp_dir())
        .context("the built-in layer needs a temporary folder")?;
    let as_int4 = args.weights == Some(WeightFormat::Int4);
    builtin.save(folder.path(), as_int4).with_context(|| folder.path().display().to_string())?;
    let stored = open_layer(folder.path(), 0)?.format(args.weights);
    let input = seeded_input(tokens, stored.config(device)?.hidden, None)?;
    let outcome = execute(device, &args.kernel, "built-in", stored, &input)?;

    memory::needed_for("the reference");
    let Errors { whole, worst_token } = builtin.errors(&input, &outcome.output);
    let Errors { whole: limit, worst_token: token_limit } = TOLERANCE;
    print(format_args!(
        "error   {whole:.4} relative L2 (limit {limit}), {worst_token:.4} for the worst token \
         (limit {token_limit}), against an f64 reference"
    ))?;
    print_stages(&outcome)?;
    ensure!(whole <= limit && worst_token <= token_limit, "the output differs from the reference");
    output.map_or(Ok(()), |output| output.write(&input, &outcome.output))
}

struct Outcome {
    output: Vec<u8>,
    stages: Vec<Stage>,
    /// The fastest whole run.
    time: Duration,
}

fn execute(
    device: Device,
    kernel: &KernelOptions,
    name: &str,
    stored: StoredLayer,
    input: &Input,
) -> Result<Outcome> {
    let (config, tokens) = (stored.config(device)?, input.tokens());
    let MoeConfig { experts, top_k, hidden, intermediate, format, .. } = config;
    let shared = config.shared.map(|it| format!(", shared {} ({:?})", it.intermediate, it.format));
    print(format_args!(
        "layer   {name}: top {top_k} of {experts} experts, hidden {hidden}, \
         intermediate {intermediate} ({format:?}){}",
        shared.unwrap_or_default()
    ))?;
    if let Some(left) = stored.left_to_caller() {
        print(format_args!("        without {left}; the router is not timed"))?;
    }
    print(format_args!("input   {tokens} tokens ({:?})", input.dtype))?;

    // What can be refused is refused before the load, which may be long.
    let op = MoeLayer::new(config, tokens).dtype(input.dtype);
    let op = op.expect_routes(stored.left_to_caller().is_some());
    let plan = device.plan_with(op, &kernel.plan_options())?;
    kernel.explanation(&plan).map_or(Ok(()), |text| print(format_args!("kernel  {text}")))?;
    let stream = device.stream()?;
    let lookup = stored.token_table().zip(input.token_ids.as_ref());
    let ids = lookup.map(|(table, ids)| stream.upload(&table.experts_of(ids)?, &[tokens, top_k]));
    let mut routes = Routes { ids: ids.transpose()?, weights: None };
    memory::needed_for(format_args!("the workspace and the output of {tokens} tokens"));
    let mut workspace = stream.workspace(plan.workspace_bytes())?;
    let states = stream.upload_bytes(&input.bytes, input.dtype, &[tokens, hidden])?;
    let mut out = stream.zeros(input.dtype, &[tokens, hidden])?;
    memory::needed_for("the layer's weights");
    let layer = stored.load(&stream)?;
    // This clears its progress bar.
    drop(stored);

    memory::needed_for(format_args!("running the layer on {tokens} tokens"));
    if let Some((router, own)) = layer.separate_router.as_ref().zip(input.router_states.as_ref()) {
        let own = stream.upload_bytes(own, input.dtype, &[tokens, router.hidden])?;
        routes = route(&stream, &config, router, &own)?;
    }
    let args = operands(&layer, &states, &routes, &mut out);
    let stages = plan.profile(&stream, args, workspace.view_mut())?;
    let mut times = Vec::new();
    while times.len() < TIMING.0 && times.iter().sum::<Duration>() < TIMING.1 {
        let args = operands(&layer, &states, &routes, &mut out);
        times.push(stream.time(|| plan.run(&stream, args, workspace.view_mut()))?);
    }
    let time = times.into_iter().min().unwrap_or_default();
    Ok(Outcome { output: stream.download_bytes(out.view())?, stages, time })
}

/// What the layer is told of each token's experts.
struct Routes {
    ids: Option<Tensor>,
    weights: Option<Tensor>,
}

fn route(
    stream: &Stream,
    config: &MoeConfig,
    router: &SeparateRouter,
    states: &Tensor,
) -> Result<Routes> {
    let shape @ [tokens, top_k] = [states.shape()[0], config.top_k];
    let op = Router::new(tokens, top_k, config.experts, router.hidden);
    let plan = stream.device().plan(op.routing(config.routing).dtype(states.dtype()))?;
    let mut workspace = stream.workspace(plan.workspace_bytes())?;
    let (mut ids, mut weights) =
        (stream.zeros(DType::I32, &shape)?, stream.zeros(DType::F32, &shape)?);
    let args =
        RouterArgs::new(states.view(), router.weights.view(), ids.view_mut(), weights.view_mut());
    plan.run(stream, args, workspace.view_mut())?;
    if let Some(scales) = &router.expert_scales {
        let (scales, plain): (Vec<f32>, Vec<f32>) =
            (stream.download(scales.view())?, stream.download(weights.view())?);
        let scale = |id: i32| scales.get(id as usize).copied().unwrap_or(1.0);
        let pairs = stream.download(ids.view())?.into_iter().zip(plain);
        let scaled: Vec<_> = pairs.map(|(id, weight)| weight * scale(id)).collect();
        weights = stream.upload(&scaled, &shape)?;
    }
    Ok(Routes { ids: Some(ids), weights: Some(weights) })
}

fn operands<'a>(
    layer: &'a LoadedLayer,
    states: &'a Tensor,
    routes: &'a Routes,
    out: &'a mut Tensor,
) -> MoeLayerArgs<'a> {
    let args = MoeLayerArgs::new(states.view(), layer.weights.view(), out.view_mut());
    match (&routes.ids, &routes.weights) {
        (Some(ids), Some(weights)) => args.routes(ids.view(), weights.view()),
        (Some(ids), None) => args.ids(ids.view()),
        (None, _) => args,
    }
}

fn print_stages(Outcome { stages, time, .. }: &Outcome) -> Result<()> {
    let row = |name: &str, time: Duration, flops: u64, bytes: u64| {
        let rate = |work: u64| match work as f64 / time.as_secs_f64() / 1e12 {
            rate if !rate.is_normal() => "-".to_owned(),
            rate => significant(rate, 3),
        };
        [name.to_owned(), format!("{:.1}", time.as_secs_f64() * 1e6), rate(flops), rate(bytes)]
    };
    let mut table = table(&["stage", "time (us)", "TFLOPS", "TB/s"]);
    table.add_rows(stages.iter().map(|it| row(&it.name, it.time, it.flops, it.bytes)));
    let total = |part: fn(&Stage) -> u64| stages.iter().map(part).sum();
    table.add_row(row("whole layer", *time, total(|it| it.flops), total(|it| it.bytes)));
    table.column_iter_mut().skip(1).for_each(|it| it.set_cell_alignment(CellAlignment::Right));
    Ok(print(format_args!("\n{table}"))?)
}
