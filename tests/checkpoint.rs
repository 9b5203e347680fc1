//! The loader's API, on layers that were saved in each version of the stored format. The expected
//! outputs are transformers'. These files must stay as they are: users hold others like them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use moekit::checkpoint::{Checkpoint, LoadedLayer, StoredLayer};
use moekit::ops::{MoeLayer, MoeLayerArgs, WeightFormat};
use moekit::{DType, Device, DeviceId, Error, Result, Stream};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

const LAYER: usize = 1;
const EXPERTS: usize = 3;
const FIXTURES: [(&str, WeightFormat); 7] = [
    ("fp8", WeightFormat::Fp8),
    ("mxfp8", WeightFormat::Mxfp8),
    ("mxfp4", WeightFormat::Mxfp4),
    ("bf16", WeightFormat::Bf16),
    ("fp8_row", WeightFormat::Fp8Row),
    ("nvfp4", WeightFormat::Nvfp4),
    ("int4", WeightFormat::Int4),
];

/// Of the stored format. The first three fixtures are in version 1.
fn version(name: &str) -> usize {
    if FIXTURES[..3].iter().any(|row| row.0 == name) { 1 } else { 2 }
}

struct Fixture {
    folder: PathBuf,
    stored: StoredLayer,
    stream: Stream,
}

impl Fixture {
    fn open(name: &str) -> Result<Self> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(format!("tests/fixtures/format-{}", version(name)))
            .join(name);
        let stored = Checkpoint::open(&folder)?.layer(LAYER)?;
        Ok(Self { folder, stored, stream: Device::open(DeviceId::CPU)?.stream()? })
    }

    fn sample<T: bytemuck::Pod>(&self, name: &str) -> Vec<T> {
        let file = std::fs::read(self.folder.join("sample.safetensors")).unwrap();
        bytemuck::pod_collect_to_vec(
            SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap().data(),
        )
    }

    fn run(&self, layer: &LoadedLayer, held: std::ops::Range<usize>) -> Result<Vec<f32>> {
        let (stream, states) = (&self.stream, self.sample::<f32>("hidden_states"));
        let shape @ [tokens, _] = [states.len() / layer.config.hidden, layer.config.hidden];
        let op = MoeLayer::new(layer.config, tokens).dtype(DType::F32).held_experts(held);
        let plan = stream.device().plan(op)?;
        let (states, mut out) =
            (stream.upload(&states, &shape)?, stream.zeros(DType::F32, &shape)?);
        let mut args = MoeLayerArgs::new(states.view(), layer.weights.view(), out.view_mut());
        let ids;
        if let Some(table) = &layer.token_table {
            let experts = table.experts_of(&self.sample("input_ids"))?;
            ids = stream.upload(&experts, &[tokens, layer.config.top_k])?;
            args = args.ids(ids.view());
        }
        plan.run(stream, args, stream.workspace(plan.workspace_bytes())?.view_mut())?;
        stream.download(out.view())
    }
}

fn relative_error(got: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(got.len(), expected.len());
    let error: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

#[test]
fn saved_layers_still_open() -> Result<()> {
    for (name, format) in FIXTURES {
        let fixture = Fixture::open(name)?;
        assert_eq!(Checkpoint::open(&fixture.folder)?.moe_layers()?, [LAYER]);
        let layer = fixture.stored.load(&fixture.stream)?;
        assert_eq!(layer.config.format, format);
        let error = relative_error(&fixture.run(&layer, 0..EXPERTS)?, &fixture.sample("output"));
        // The formats of version 2 do not quantize activations.
        let limit = if version(name) == 1 { 0.085 } else { 0.008 };
        assert!(error < limit, "{name}: {error}");
    }
    Ok(())
}

#[test]
fn saving_again_writes_the_same_files() -> Result<()> {
    for (name, format) in FIXTURES {
        let (fixture, copy) = (Fixture::open(name)?, tempfile::tempdir().unwrap());
        fixture.stored.save(&fixture.stream, format, &copy)?;
        let read = |folder: &Path| {
            let file = std::fs::read(folder.join("model.safetensors")).unwrap();
            let tensors = SafeTensors::deserialize(&file).unwrap().tensors().into_iter();
            let mut tensors: Vec<_> = tensors
                .map(|(name, it)| (name, it.dtype(), it.shape().to_vec(), it.data().to_vec()))
                .collect();
            tensors.sort();
            let config = std::fs::read(folder.join("config.json")).unwrap();
            (serde_json::from_slice::<serde_json::Value>(&config).unwrap(), tensors)
        };
        assert!(read(copy.path()) == read(&fixture.folder), "{name}");
    }
    Ok(())
}

#[test]
#[cfg(unix)]
fn saving_keeps_the_permissions_of_an_empty_folder() -> Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let fixture = Fixture::open("fp8")?;
    // No one umask gives both.
    for mode in [0o700, 0o770] {
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(mode)).unwrap();
        fixture.stored.save(&fixture.stream, WeightFormat::Fp8, &folder)?;
        assert_eq!(folder.path().metadata().unwrap().permissions().mode() & 0o777, mode);
    }
    Ok(())
}

#[test]
fn saving_replaces_no_file_that_appears_meanwhile() -> Result<()> {
    for name in ["config.json", "model.safetensors"] {
        let (fixture, folder) = (Fixture::open("fp8")?, tempfile::tempdir().unwrap());
        let file = folder.path().join(name);
        let stored = fixture.stored.progress(move |_, _| std::fs::write(&file, "other").unwrap());
        assert!(stored.save(&fixture.stream, WeightFormat::Fp8, &folder).is_err());
        assert_eq!(std::fs::read(folder.path().join(name)).unwrap(), b"other");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
    Ok(())
}

#[test]
fn shards_add_up_to_the_layer() -> Result<()> {
    for (name, _) in FIXTURES {
        let fixture = Fixture::open(name)?;
        let whole = fixture.run(&fixture.stored.load(&fixture.stream)?, 0..EXPERTS)?;
        let mut sum = vec![0.0; whole.len()];
        for held in [0..0, 0..1, 1..EXPERTS] {
            let shard = fixture.stored.load_experts(&fixture.stream, held.clone())?;
            sum.iter_mut().zip(fixture.run(&shard, held)?).for_each(|(sum, part)| *sum += part);
        }
        assert!(relative_error(&sum, &whole) < 1e-6, "{name}");
        let beyond = fixture.stored.load_experts(&fixture.stream, 0..EXPERTS + 1);
        assert!(matches!(beyond, Err(Error::Invalid { .. })));
    }
    Ok(())
}

#[test]
fn a_shared_experts_gate_goes_with_expert_0() -> Result<()> {
    let (fixture, folder) = (Fixture::open("fp8")?, tempfile::tempdir().unwrap());
    let config = std::fs::read(fixture.folder.join("config.json")).unwrap();
    let mut config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    config["model_type"] = "qwen2_moe".into();
    config["shared_expert_intermediate_size"] = 32.into();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let file = std::fs::read(fixture.folder.join("model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    tensors.retain(|(name, _)| !name.ends_with("correction_bias"));
    let gate = TensorView::new(Dtype::F32, vec![1, 160], bytemuck::cast_slice(&[0.1f32; 160]));
    tensors.push((format!("model.layers.{LAYER}.mlp.shared_expert_gate.weight"), gate.unwrap()));
    safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors"))
        .unwrap();

    let stored = Checkpoint::open(&folder)?.layer(LAYER)?;
    let whole = fixture.run(&stored.load(&fixture.stream)?, 0..EXPERTS)?;
    let mut sum = vec![0.0; whole.len()];
    for held in [0..1, 1..EXPERTS] {
        let shard = stored.load_experts(&fixture.stream, held.clone())?;
        assert_eq!(shard.weights.shared_gate.is_some(), held.contains(&0));
        sum.iter_mut().zip(fixture.run(&shard, held)?).for_each(|(sum, part)| *sum += part);
    }
    assert!(relative_error(&sum, &whole) < 1e-6);
    Ok(())
}

#[test]
fn progress_rises_to_the_size_of_the_codes() -> Result<()> {
    let Fixture { stored, stream, .. } = Fixture::open("fp8")?;
    let reports = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&reports);
    stored.progress(move |done, total| log.lock().unwrap().push((done, total))).load(&stream)?;
    let (matrix, matrices) = (160 * 32, 3 * (EXPERTS as u64 + 1));
    let expected: Vec<_> = (0..=matrices).map(|done| (done * matrix, matrices * matrix)).collect();
    assert_eq!(*reports.lock().unwrap(), expected);
    Ok(())
}

#[test]
fn a_file_that_shrinks_before_the_load_is_an_error() -> Result<()> {
    let (Fixture { stored, stream, .. }, copy) =
        (Fixture::open("fp8")?, tempfile::tempdir().unwrap());
    stored.save(&stream, WeightFormat::Fp8, &copy)?;
    let (stored, file) =
        (Checkpoint::open(&copy)?.layer(LAYER)?, copy.path().join("model.safetensors"));
    std::fs::File::create(&file).unwrap();
    let outcome = stored.load(&stream);
    assert!(
        matches!(&outcome, Err(Error::Checkpoint { path, .. }) if *path == file),
        "{outcome:?}"
    );
    Ok(())
}

#[test]
fn every_format_has_a_saved_layer_under_its_name() -> Result<()> {
    let named: Vec<_> = WeightFormat::all().map(|format| (format.to_string(), format)).collect();
    assert_eq!(named, FIXTURES.map(|(name, format)| (name.to_owned(), format)));
    for (name, format) in FIXTURES {
        assert_eq!(name.parse::<WeightFormat>()?, format);
    }
    Ok(())
}

#[test]
fn errors_name_arguments_and_no_flag() -> Result<()> {
    let (fixture, folder) = (Fixture::open("mxfp8")?, tempfile::tempdir().unwrap());
    let beyond = fixture.stored.load_experts(&fixture.stream, 0..EXPERTS + 1).unwrap_err();
    assert!(beyond.to_string().contains("`experts` must lie within 0..3"), "{beyond}");

    // BF16 scales for each 32 fit no format.
    let file = std::fs::read(fixture.folder.join("model.safetensors")).unwrap();
    let ones = bytemuck::pod_collect_to_vec::<_, u8>(&[moekit::bf16::ONE; 1 << 12]);
    let tensors =
        SafeTensors::deserialize(&file).unwrap().tensors().into_iter().map(|(name, it)| {
            let (shape, bytes) = (it.shape().to_vec(), 2 * it.data().len());
            match name.ends_with("scale_inv") {
                true => (name, TensorView::new(Dtype::BF16, shape, &ones[..bytes]).unwrap()),
                false => (name, it),
            }
        });
    safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors"))
        .unwrap();
    std::fs::copy(fixture.folder.join("config.json"), folder.path().join("config.json")).unwrap();
    let stored = Checkpoint::open(&folder)?.layer(LAYER)?;
    let unfit = stored.load(&fixture.stream).unwrap_err().to_string();
    assert!(unfit.ends_with("give a `format` to convert it to"), "{unfit}");
    stored.format(WeightFormat::Fp8).load(&fixture.stream).map(drop)
}
