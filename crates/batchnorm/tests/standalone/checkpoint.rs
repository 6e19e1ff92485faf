use std::fs;
use std::path::Path;

use batchnorm::{BatchNorm, Checkpoint, CheckpointFault, Config, Layout, Names, Preset};
use batchnorm::{RunningStatistics, View, ViewMut, bf16, f16};
use safetensors::Dtype;
use tempfile::NamedTempFile;

use crate::foreign::{bytes_of, floats, model};
use crate::trained_layer;

/// Saved by release 0.1.0. Never change it: every later release must open it. `pytorch.py` loads
/// it too.
const VERSION_1: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/standalone/version1.safetensors");

fn load(layer: &mut BatchNorm, bytes: &[u8]) -> Result<(), batchnorm::CheckpointError> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    layer.load(&Checkpoint::open(&file)?, "bn", Names::PYTORCH)
}

#[test]
fn each_framework_has_its_names() {
    for (names, prefix, keys) in [
        (
            Names::PYTORCH,
            "a.1",
            "a.1.bias a.1.num_batches_tracked a.1.running_mean a.1.running_var a.1.weight",
        ),
        (Names::PADDLE, "a.", "a._mean a._variance a.bias a.weight"),
        (Names::MXNET, "a_", "a_beta a_gamma a_moving_mean a_moving_var"),
        (Names::GLUON, "a", "a.beta a.gamma a.running_mean a.running_var"),
        (Names::KERAS, "a/", "a/beta a/gamma a/moving_mean a/moving_variance"),
        (Names::ONNX, "", "B input_mean input_var scale"),
    ] {
        let (file, mut layer) = (NamedTempFile::new().unwrap(), trained_layer::<f64>(3));
        layer.scale.as_mut().unwrap()[0] = std::f64::consts::PI;
        Checkpoint::save(&file, [(prefix, &layer)], names).unwrap();
        let checkpoint = Checkpoint::open(&file).unwrap();
        assert_eq!(itertools::sorted(checkpoint.keys()).collect::<Vec<_>>().join(" "), keys);
        layer.running.as_mut().unwrap().batches = names.batches.map_or(0, |_| 12);
        assert_eq!(checkpoint.layer(prefix, names, Config::default()).unwrap(), layer);
    }
}

#[test]
fn the_first_format_still_opens_and_is_still_what_is_saved() {
    let layer = Checkpoint::open(VERSION_1).unwrap().layer("", Names::PYTORCH, Preset::PYTORCH);
    assert_eq!(layer.unwrap(), trained_layer::<f32>(4));

    let file = NamedTempFile::new().unwrap();
    trained_layer::<f32>(4).save(&file, Names::PYTORCH).unwrap();
    // The order of the metadata's entries varies.
    let parts = |path: &Path| {
        let bytes = fs::read(path).unwrap();
        let (length, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
        let mut header = serde_json::to_value(header).unwrap();
        // Release 0.1.0 neither writes nor reads this entry.
        header["__metadata__"].as_object_mut().unwrap().remove("batchnorm.checksum");
        (header, bytes[8 + length..].to_vec())
    };
    assert_eq!(parts(file.path()), parts(VERSION_1.as_ref()));
}

#[test]
fn parameters_load_from_any_float_type() {
    let scale = [-0.75f32, -0.25];
    for (dtype, bytes) in [
        (Dtype::F64, scale.map(|it| f64::from(it).to_le_bytes()).concat()),
        (Dtype::F16, scale.map(|it| f16::from_f32(it).to_le_bytes()).concat()),
        (Dtype::BF16, scale.map(|it| bf16::from_f32(it).to_le_bytes()).concat()),
        (Dtype::F8_E5M2, vec![0xba, 0xb4]),
        (Dtype::F8_E4M3, vec![0xb4, 0xa8]),
    ] {
        let (mut tensors, mut layer) = (model(), BatchNorm::new(2).unwrap());
        tensors.insert("bn.weight", (dtype, vec![2], bytes));
        tensors.insert("bn.num_batches_tracked", floats(&[12.]));
        load(&mut layer, &bytes_of(&tensors, &[])).unwrap();
        assert_eq!(layer, trained_layer(2), "{dtype}");
    }
}

#[test]
fn a_bad_tensor_is_named_and_leaves_the_layer_unchanged() {
    let huge = (Dtype::F64, vec![2], [1e300f64.to_le_bytes(); 2].concat());
    for (key, tensor, cause) in [
        ("bn.running_var", None, "is missing"),
        ("bn.running_var", Some(floats(&[1.; 3])), "must have shape [2], got [3]"),
        ("bn.running_var", Some(floats(&[f32::NAN, 1.])), "channel 0 must be a number"),
        (
            "bn.running_mean",
            Some((Dtype::U8, vec![2], vec![0; 2])),
            "floating-point values, got U8",
        ),
        ("bn.weight", Some((Dtype::F32, vec![2, 1, 1, 1], vec![0; 8])), "such as a convolution"),
        ("bn.num_batches_tracked", Some((Dtype::BOOL, vec![], vec![1])), "an integer or a float"),
        ("bn.num_batches_tracked", Some((Dtype::I16, vec![], vec![0xfe, 0xff])), "got -2e0"),
        ("bn.bias", Some(huge), "within the range"),
        ("bn.num_batches_tracked", Some(floats(&[-1.])), "zero or more"),
        ("bn.num_batches_tracked", Some(floats(&[])), "must have shape []"),
    ] {
        let (mut tensors, mut layer) = (model(), BatchNorm::new(2).unwrap());
        tensors.remove(key);
        tensors.extend(tensor.map(|tensor| (key, tensor)));
        let error = load(&mut layer, &bytes_of(&tensors, &[])).unwrap_err().to_string();
        assert!(error.contains(key) && error.contains(cause), "{error}");
        assert_eq!(layer, BatchNorm::new(2).unwrap());
    }
}

#[test]
fn a_bad_file_is_named() {
    let (whole, mut layer) = (bytes_of(&model(), &[]), BatchNorm::new(2).unwrap());
    for len in 0..whole.len() {
        let error = load(&mut layer, &whole[..len]).unwrap_err();
        assert!(matches!(error.fault, CheckpointFault::Truncated { .. }), "{len}: {error}");
    }
    for (bytes, cause) in [
        (&b"version https://git-lfs.github.com/spec/v1"[..], "not a safetensors file"),
        (b"\x02\0\0\0\0\0\0\0{]", "not a safetensors file"),
        (&[&whole[..], b"\r\n"].concat(), "2 bytes follow"),
        (&bytes_of(&model(), &[("batchnorm.format_version", "2")]), "format version 2"),
    ] {
        let error = load(&mut layer, bytes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let error = Checkpoint::open("no-such.safetensors").unwrap_err().to_string();
    assert!(error.starts_with("no-such.safetensors: "), "{error}");
}

#[test]
fn only_mxnet_may_store_a_tensor_that_the_layer_does_not_use() {
    let error =
        load(&mut BatchNorm::with_config(2, Preset::MXNET).unwrap(), &bytes_of(&model(), &[]));
    assert!(
        matches!(error.unwrap_err().fault, CheckpointFault::Unexpected { key } if key == "bn.weight")
    );

    let file = NamedTempFile::new().unwrap();
    trained_layer::<f32>(2).save(&file, Names::MXNET).unwrap();
    let layer =
        Checkpoint::open(&file).unwrap().layer::<f32>("", Names::MXNET, Preset::MXNET).unwrap();
    assert_eq!((layer.scale, layer.shift), (None, trained_layer(2).shift));
}

/// Release 0.1.0 saved these two as well.
#[test]
fn files_of_the_first_format_open_whole() {
    let folder = Path::new(VERSION_1).with_file_name("format-1");
    let checkpoint = Checkpoint::open(folder.join("f32_all.safetensors")).unwrap();
    let layer: BatchNorm = checkpoint.layer("bn", Names::PYTORCH, Preset::PYTORCH).unwrap();
    assert_eq!(checkpoint.keys().len(), 5);
    assert_eq!((layer.scale, layer.shift), (Some(vec![1.5, -0.25, 0.1]), Some(vec![0.5, -2., 3.])));
    let (mean, variance) = (vec![10000.5, -1., 0.], vec![4., 0., 0.001]);
    assert_eq!(layer.running, Some(RunningStatistics { mean, variance, batches: 7 }));

    let checkpoint = Checkpoint::open(folder.join("f64_no_scale.safetensors")).unwrap();
    let config = Config { has_scale: false, ..Config::default() };
    let layer: BatchNorm<f64> = checkpoint.layer("", Names::PYTORCH, config).unwrap();
    assert_eq!(checkpoint.keys().len(), 4);
    assert_eq!((layer.scale, layer.shift), (None, Some(vec![0.1, -1e100])));
    let (mean, variance) = (vec![1. / 3., -2.5], vec![1e-200, 9.]);
    assert_eq!(layer.running, Some(RunningStatistics { mean, variance, batches: 5_000_000_000 }));
}

#[test]
fn a_slightly_negative_variance_loads_runs_folds_and_saves() {
    let (mut tensors, mut layer) = (model(), BatchNorm::new(2).unwrap());
    let [ones, zeros] = [[1.; 2], [0.; 2]].map(|values| floats(&values));
    tensors.extend([("bn.weight", ones), ("bn.bias", zeros.clone()), ("bn.running_mean", zeros)]);
    tensors.insert("bn.running_var", floats(&[-6e-6, -1e-45]));
    load(&mut layer, &bytes_of(&tensors, &[])).unwrap();
    // What PyTorch gives for x = 1, and as the gradient of x for dy = 1.
    let check = |values: &[f32]| {
        assert!(
            (values[0] - 500.).abs() < 5e-3 && (values[1] - 316.22775).abs() < 3e-3,
            "{values:?}"
        );
    };

    let layout = Layout::channels_first(&[1, 2]).unwrap();
    check(&layer.infer(&[1f32; 2], &layout).unwrap());
    check(&layer.affine().unwrap().scale);
    let (ones, mut dx) = (View::new(&[1f32; 2], &layout).unwrap(), [0f32; 2]);
    let backward = layer.frozen_backward_op(ones, ones).unwrap();
    batchnorm::run(backward.dx(ViewMut::new(&mut dx, &layout).unwrap())).unwrap();
    check(&dx);

    let file = NamedTempFile::new().unwrap();
    layer.save(&file, Names::PYTORCH).unwrap();
    let saved = Checkpoint::open(&file).unwrap().layer("", Names::PYTORCH, Preset::PYTORCH);
    assert_eq!(saved.unwrap(), layer);

    layer.train(&[1f32, 1., 3., 3.], &Layout::channels_first(&[2, 2]).unwrap()).unwrap();
    assert!((layer.running.unwrap().variance[0] - (0.2 - 0.9 * 6e-6)).abs() < 1e-7);
}
