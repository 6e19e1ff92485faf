//! Layers as the tensors that are to be written.

use std::collections::BTreeMap;

use batchnorm_core::{Arg, DType, Element, Invalid, Param, bf16, f16};
use safetensors::Dtype;

use super::read::{integer_max, round};
use super::{CheckpointFault as Fault, Names};
use crate::BatchNorm;

/// One tensor of a layer.
pub(super) enum Entry<'a, P> {
    Array(&'a [P]),
    Counter(u64),
}

impl<P: Param> Entry<'_, P> {
    /// Its type in a new file. PyTorch's counter is signed.
    pub(super) fn dtype(&self) -> Dtype {
        match (self, P::DTYPE) {
            (Self::Counter(_), _) => Dtype::I64,
            (Self::Array(_), DType::F64) => Dtype::F64,
            (Self::Array(_), _) => Dtype::F32,
        }
    }

    pub(super) fn shape(&self) -> Vec<usize> {
        match self {
            Self::Array(values) => vec![values.len()],
            Self::Counter(_) => Vec::new(),
        }
    }

    /// Its values as `dtype`, in little-endian bytes.
    pub(super) fn bytes(&self, key: &str, dtype: Dtype) -> Result<Vec<u8>, Fault> {
        if let (&Self::Counter(count), Some(max)) = (self, integer_max(dtype)) {
            return Ok(count.min(max).to_le_bytes()[..dtype.bitsize() / 8].into());
        }
        match dtype {
            Dtype::F64 => self.floats(key, f64::to_le_bytes),
            Dtype::F32 => self.floats(key, f32::to_le_bytes),
            Dtype::F16 => self.floats(key, f16::to_le_bytes),
            Dtype::BF16 => self.floats(key, bf16::to_le_bytes),
            _ => Err(Fault::Unwritable { key: key.into(), actual: dtype.to_string() }),
        }
    }

    fn floats<T: Element, const N: usize>(
        &self,
        key: &str,
        to_bytes: fn(T) -> [u8; N],
    ) -> Result<Vec<u8>, Fault> {
        match *self {
            Self::Array(values) => {
                let values = values.iter().map(|value| value.to_f64()).enumerate();
                let bytes = values.map(|value| round(key, value).map(to_bytes));
                Ok(bytes.collect::<Result<Vec<_>, _>>()?.into_flattened())
            }
            // It may overflow, as it does in the converters that store it as a float.
            Self::Counter(count) => Ok(to_bytes(T::from_f64(count as f64)).into()),
        }
    }
}

/// The tensors of these layers, by key.
pub(super) fn entries<'a, P: Param>(
    layers: impl IntoIterator<Item = (&'a str, &'a BatchNorm<P>)>,
    names: Names,
) -> Result<BTreeMap<String, Entry<'a, P>>, Fault> {
    let mut entries = BTreeMap::new();
    for (prefix, layer) in layers {
        layer.check_keyed(names.keys(prefix))?;
        let arrays = names.keys(prefix).into_iter().zip(layer.arrays());
        let arrays = arrays.filter_map(|(key, values)| Some((key, Entry::Array(values?))));
        let batches = layer.running.as_ref().map(|running| Entry::Counter(running.batches));
        for (key, entry) in arrays.chain(names.batches_key(prefix).zip(batches)) {
            if entries.insert(key.clone(), entry).is_some() {
                return Err(Fault::Repeated { key });
            }
        }
    }
    Ok(entries)
}

impl<P: Param> BatchNorm<P> {
    /// What loading would refuse is not written either.
    pub(super) fn check_keyed(&self, keys: [String; 4]) -> Result<(), Fault> {
        let [_, shift, mean, variance] = keys;
        self.check_state().map_err(|cause| {
            let key = match cause {
                Invalid::Length { arg: Arg::Shift, .. } => shift,
                Invalid::Length { arg: Arg::RunningMean, .. } => mean,
                _ => variance,
            };
            Fault::State { key, cause }
        })
    }
}
