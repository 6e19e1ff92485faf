//! Saving layers in a file of their own.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;

use batchnorm_core::Param;
use safetensors::tensor::{Dtype, TensorInfo, TensorView};

use super::destination::Destination;
use super::entries::{Entry, entries};
use super::error::at;
use super::{Checkpoint, CheckpointError, CheckpointFault as Fault, Names, VERSION, VERSION_KEY};
use crate::BatchNorm;

impl Checkpoint {
    /// Writes a file that holds these layers, each under its prefix, and no other tensor. After an
    /// error or a crash, the file is either as it was or whole.
    ///
    /// It replaces a file that only `save` has written. Any other file is replaced only if each of
    /// its tensors is among those given, and it keeps its metadata. To change some layers of a
    /// model's file, use [`Self::update`].
    pub fn save<'a, P: Param>(
        path: impl AsRef<Path>,
        layers: impl IntoIterator<Item = (&'a str, &'a BatchNorm<P>)>,
        names: Names,
    ) -> Result<(), CheckpointError> {
        let path = path.as_ref();
        at(path, || {
            let (entries, destination) = (entries(layers, names)?, Destination::open(path)?);
            let mut metadata = own_metadata();
            if let Some(old) = &destination.old
                && old.metadata()?.len() > 0
            {
                let unknown = |cause| Fault::WouldReplace { cause: Box::new(cause) };
                let old = Self::of(old.try_clone()?, path).map_err(unknown)?;
                if !old.is_as_saved(names) {
                    old.check_nothing_lost(&entries)?;
                }
                metadata.extend(old.header.metadata().clone().unwrap_or_default());
            }
            let bytes = serialize(&entries, metadata)?;
            destination.replace(|new| new.write_all(&bytes))
        })
    }

    /// Whether nothing but `save` has written it. The metadata alone does not show that, because
    /// programs that add tensors to a file often copy its metadata.
    pub(super) fn is_as_saved(&self, names: Names) -> bool {
        let of_a_layer = |(key, info): (&String, &&TensorInfo)| {
            matches!((info.dtype, info.shape.len()), (Dtype::F32 | Dtype::F64, 1) | (Dtype::I64, 0))
                && Names::ALL.iter().chain([&names]).any(|names| names.matches(key))
        };
        *self.header.metadata() == Some(own_metadata())
            && self.header.tensors().iter().all(of_a_layer)
    }

    /// A tensor of another shape is not the one that is saved under its key.
    fn check_nothing_lost<P: Param>(
        &self,
        entries: &BTreeMap<String, Entry<P>>,
    ) -> Result<(), Fault> {
        let mut lost = self.keys();
        lost.retain(|key| match entries.get(key) {
            Some(Entry::Array(values)) => self.check_shape(key, &[values.len()]).is_err(),
            Some(Entry::Counter(_)) => self.counter(key).is_err(),
            None => true,
        });
        let count = lost.len();
        lost.pop().map_or(Ok(()), |key| Err(Fault::WouldLose { count, key }))
    }
}

impl<P: Param> BatchNorm<P> {
    /// [`Checkpoint::save`] for this layer alone, with no prefix.
    pub fn save(&self, path: impl AsRef<Path>, names: Names) -> Result<(), CheckpointError> {
        Checkpoint::save(path, [("", self)], names)
    }
}

/// Hugging Face's loaders look for `format`.
fn own_metadata() -> HashMap<String, String> {
    [(VERSION_KEY, VERSION), ("format", "pt")].map(|(key, value)| (key.into(), value.into())).into()
}

fn serialize<P: Param>(
    entries: &BTreeMap<String, Entry<P>>,
    metadata: HashMap<String, String>,
) -> Result<Vec<u8>, Fault> {
    let data = entries.iter().map(|(key, entry)| entry.bytes(key, entry.dtype()));
    let data = data.collect::<Result<Vec<_>, _>>()?;
    let views = entries.iter().zip(&data).map(|((key, entry), bytes)| {
        TensorView::new(entry.dtype(), entry.shape(), bytes).map(|view| (key, view))
    });
    let views = views.collect::<Result<Vec<_>, _>>().map_err(Fault::format)?;
    safetensors::serialize(views, Some(metadata)).map_err(Fault::format)
}
