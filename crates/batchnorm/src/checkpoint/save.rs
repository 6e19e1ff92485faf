//! Saving layers in a file of their own.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;

use batchnorm_core::Param;
use crc32fast::Hasher;
use safetensors::tensor::{Dtype, TensorView};

use super::destination::Destination;
use super::entries::{Entry, entries};
use super::error::at;
use super::{Checkpoint, CheckpointError, CheckpointFault as Fault, Names, VERSION, VERSION_KEY};
use crate::BatchNorm;

/// The metadata entry with the CRC-32 of the tensors that [`Checkpoint::save`] wrote. Files of
/// release 0.1.0 have none.
const CHECKSUM_KEY: &str = "batchnorm.checksum";

impl Checkpoint {
    /// Writes a file that holds these layers, each under its prefix, and no other tensor. After an
    /// error or a crash, the file is either as it was or whole.
    ///
    /// It replaces a file that is still as `save` wrote it. Any other file is replaced only if each
    /// of its tensors is among those given, and it keeps its metadata. To change some layers of a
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
                if let Err(loss) = old.check_nothing_lost(&entries)
                    && !old.is_as_saved()?
                {
                    return Err(loss);
                }
                metadata.extend(old.header.metadata().clone().unwrap_or_default());
            }
            let bytes = serialize(&entries, metadata)?;
            destination.replace(|new| new.write_all(&bytes))
        })
    }

    /// Whether nothing but `save` has written it. That it has our metadata does not show that,
    /// because programs that add or change tensors often copy a file's metadata.
    fn is_as_saved(&self) -> Result<bool, Fault> {
        let mut metadata = self.header.metadata().clone().unwrap_or_default();
        let saved = metadata.remove(CHECKSUM_KEY).filter(|_| metadata == own_metadata());
        let Some(saved) = saved else { return Ok(false) };
        let mut checksum = Checksum::default();
        for (key, info) in BTreeMap::from_iter(self.header.tensors()) {
            checksum.add(&key, info.dtype, &info.shape, &self.bytes(info)?);
        }
        Ok(checksum.finish() == saved)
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

/// Takes the tensors in the order of their keys.
#[derive(Default)]
struct Checksum(Hasher);

impl Checksum {
    fn add(&mut self, key: &str, dtype: Dtype, shape: &[usize], bytes: &[u8]) {
        self.0.update(serde_json::json!([key, dtype, shape]).to_string().as_bytes());
        self.0.update(bytes);
    }

    fn finish(self) -> String {
        format!("{:08x}", self.0.finalize())
    }
}

fn serialize<P: Param>(
    entries: &BTreeMap<String, Entry<P>>,
    mut metadata: HashMap<String, String>,
) -> Result<Vec<u8>, Fault> {
    let data = entries.iter().map(|(key, entry)| entry.bytes(key, entry.dtype()));
    let data = data.collect::<Result<Vec<_>, _>>()?;
    let views = entries.iter().zip(&data).map(|((key, entry), bytes)| {
        TensorView::new(entry.dtype(), entry.shape(), bytes).map(|view| (key, view))
    });
    let views = views.collect::<Result<Vec<_>, _>>().map_err(Fault::format)?;
    let mut checksum = Checksum::default();
    for (key, view) in &views {
        checksum.add(key, view.dtype(), view.shape(), view.data());
    }
    metadata.insert(CHECKSUM_KEY.into(), checksum.finish());
    safetensors::serialize(views, Some(metadata)).map_err(Fault::format)
}
