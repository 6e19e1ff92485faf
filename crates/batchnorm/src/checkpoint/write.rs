//! Saving layers.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use batchnorm_core::{Arg, DType, Invalid, Param};
use safetensors::Dtype;

use super::error::at;
use super::{Checkpoint, CheckpointError, CheckpointFault as Fault, Names, VERSION, VERSION_KEY};
use crate::BatchNorm;

impl Checkpoint {
    /// Writes a file that holds these layers, each under its prefix, and nothing else. It replaces
    /// any file at `path` atomically: after an error or a crash, that is either as it was or whole.
    pub fn save<'a, P: Param>(
        path: impl AsRef<Path>,
        layers: impl IntoIterator<Item = (&'a str, &'a BatchNorm<P>)>,
        names: Names,
    ) -> Result<(), CheckpointError> {
        at(path.as_ref(), || {
            let mut tensors = BTreeMap::new();
            for (prefix, layer) in layers {
                for (key, tensor) in layer.entries(prefix, names)? {
                    if tensors.insert(key.clone(), tensor).is_some() {
                        return Err(Fault::Repeated { key });
                    }
                }
            }
            // Hugging Face's loaders look for `format`.
            let metadata = [(VERSION_KEY, VERSION), ("format", "pt")];
            let metadata = metadata.map(|(key, value)| (key.to_owned(), value.to_owned()));
            let bytes = safetensors::serialize(tensors, Some(metadata.into()))
                .map_err(|error| Fault::Format { why: error.to_string() })?;
            let mut file = AtomicWriteFile::open(&path)?;
            file.write_all(&bytes)?;
            Ok(file.commit()?)
        })
    }
}

impl<P: Param> BatchNorm<P> {
    /// [`Checkpoint::save`] for this layer alone, with no prefix.
    pub fn save(&self, path: impl AsRef<Path>, names: Names) -> Result<(), CheckpointError> {
        Checkpoint::save(path, [("", self)], names)
    }

    /// What loading would refuse is not saved either.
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

    fn entries(&self, prefix: &str, names: Names) -> Result<Vec<(String, Entry)>, Fault> {
        self.check_keyed(names.keys(prefix))?;
        let arrays = names.keys(prefix).into_iter().zip(self.arrays());
        let arrays = arrays.filter_map(|(key, values)| Some((key, Entry::array(values?))));
        let batches = self.running.as_ref().map(|running| Entry::counter(running.batches));
        Ok(arrays.chain(names.batches_key(prefix).zip(batches)).collect())
    }
}

/// A tensor, in little-endian bytes.
struct Entry {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Entry {
    fn array<P: Param>(values: &[P]) -> Self {
        let wide = values.iter().map(|value| value.to_f64());
        let (dtype, bytes) = match P::DTYPE {
            DType::F64 => (Dtype::F64, wide.flat_map(f64::to_le_bytes).collect()),
            _ => (Dtype::F32, wide.flat_map(|value| (value as f32).to_le_bytes()).collect()),
        };
        Self { dtype, shape: vec![values.len()], bytes }
    }

    /// PyTorch's counter is a signed scalar.
    fn counter(batches: u64) -> Self {
        let bytes = i64::try_from(batches).unwrap_or(i64::MAX).to_le_bytes().into();
        Self { dtype: Dtype::I64, shape: Vec::new(), bytes }
    }
}

impl safetensors::View for Entry {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.bytes)
    }

    fn data_len(&self) -> usize {
        self.bytes.len()
    }
}
