//! What was stored with burn's layer, or with PyTorch's, loads into ours.

use batchnorm_burn::{BatchNorm, BatchNormConfig};
use burn::config::Config;
use burn::module::Module;
use burn::nn;
use burn::store::{ModuleRecord, ModuleSnapshot, PyTorchToBurnAdapter, SafetensorsStore};
use burn::tensor::{DType, Device};

use crate::{stock, values};

fn arrays(layer: impl Into<nn::BatchNorm>) -> [Vec<f64>; 4] {
    let layer = layer.into();
    [layer.gamma.val(), layer.beta.val(), layer.running_mean.value(), layer.running_var.value()]
        .map(values)
}

fn through_bytes(layer: impl Module) -> ModuleRecord {
    ModuleRecord::from_bytes(layer.into_record().into_bytes().unwrap()).unwrap()
}

#[test]
fn records_load_in_both_directions() {
    let device = Device::flex();
    let stock = stock(3, DType::F32, &device);
    let ours = BatchNormConfig::new(3).init(&device).load_record(through_bytes(stock.clone()));
    let back = nn::BatchNormConfig::new(3).init(&device).load_record(through_bytes(ours.clone()));
    assert_eq!([arrays(ours), arrays(back)], [arrays(stock.clone()), arrays(stock)]);
}

#[test]
fn configs_are_stored_and_layers_are_printed_alike() {
    let stock = nn::BatchNormConfig::new(3).with_momentum(0.5);
    let ours = BatchNormConfig::load_binary(stock.to_string().as_bytes()).unwrap();
    assert_eq!(ours.to_string(), stock.to_string());
    assert_eq!(BatchNormConfig::new(3).to_string(), nn::BatchNormConfig::new(3).to_string());
    let device = Device::flex().autodiff();
    assert_eq!(ours.init(&device).freeze().to_string(), stock.init(&device).freeze().to_string());
}

#[test]
fn burns_enum_of_normalizations_takes_the_config_and_the_layer() {
    let (config, device) = (BatchNormConfig::new(3).with_momentum(0.5), Device::flex());
    let from_config = nn::norm::NormalizationConfig::from(config.clone()).init(&device);
    for layer in [from_config, config.init(&device).into()] {
        assert!(matches!(layer, nn::norm::Normalization::Batch(it) if it.momentum == 0.5));
    }
}

/// burn's adapter renames `weight` and `bias` only in the layers that it knows.
#[test]
fn a_pytorch_state_dict_loads() {
    let path = "../batchnorm/tests/standalone/version1.safetensors";
    let mut store = SafetensorsStore::from_file(path).with_from_adapter(PyTorchToBurnAdapter);
    let mut layer: BatchNorm = BatchNormConfig::new(4).init(&Device::flex());
    layer.load_from(&mut store).unwrap();
    let [gamma, beta, _, variance] = arrays(layer);
    assert_eq!(gamma, [-0.75, -0.25, 0.25, 0.75]);
    assert_eq!([beta, variance], [[-1., -2., -3., -4.], [0.125, 0.5, 0.875, 1.25]]);
}
