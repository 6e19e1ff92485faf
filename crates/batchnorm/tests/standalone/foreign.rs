//! Files as another program would write them.

use std::collections::BTreeMap;

use safetensors::tensor::{Dtype, TensorView};

/// The type, shape and bytes under each key.
pub(crate) type Tensors = BTreeMap<&'static str, (Dtype, Vec<usize>, Vec<u8>)>;

pub(crate) fn floats(values: &[f32]) -> (Dtype, Vec<usize>, Vec<u8>) {
    (Dtype::F32, vec![values.len()], values.iter().flat_map(|it| it.to_le_bytes()).collect())
}

/// A model's file with [`trained_layer`](crate::trained_layer) of 2 channels under `bn`, and no counter.
pub(crate) fn model() -> Tensors {
    Tensors::from([
        ("bn.weight", floats(&[-0.75, -0.25])),
        ("bn.bias", floats(&[-1., -2.])),
        ("bn.running_mean", floats(&[4., 5.])),
        ("bn.running_var", floats(&[0.125, 0.5])),
        ("bn2.weight", floats(&[9.; 3])),
        ("tokens", (Dtype::U8, vec![5], vec![0; 5])),
    ])
}

pub(crate) fn bytes_of(tensors: &Tensors, metadata: &[(&str, &str)]) -> Vec<u8> {
    let views = tensors.iter().map(|(key, (dtype, shape, bytes))| {
        (key, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    let entries = metadata.iter().map(|&(key, value)| (key.into(), value.into()));
    safetensors::serialize(views, (!metadata.is_empty()).then(|| entries.collect())).unwrap()
}
