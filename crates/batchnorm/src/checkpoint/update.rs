//! Changing some layers of a file that may hold a whole model.

use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::PoisonError;

use batchnorm_core::Param;

use super::destination::Destination;
use super::entries::{Entry, entries};
use super::error::at;
use super::{Checkpoint, CheckpointError, CheckpointFault as Fault, Names};
use crate::BatchNorm;

/// The metadata entry that a file of [`Checkpoint::save`]'s gains when it is updated. From then on
/// it is guarded as a model's file is.
const UPDATED_KEY: &str = "batchnorm.updated";

impl Checkpoint {
    /// Writes these layers over those under the same prefixes in an existing file, and keeps every
    /// other tensor and the metadata. Values are rounded to the types that the file has. After an
    /// error or a crash, the file is either as it was or has all of the changes.
    ///
    /// ```
    /// use batchnorm::{BatchNorm, Checkpoint, Names};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("model.safetensors");
    /// let mut layer = BatchNorm::<f32>::new(2)?;
    /// Checkpoint::save(&path, [("bn1", &layer), ("bn2", &layer)], Names::PYTORCH)?;
    ///
    /// layer.shift = Some(vec![0.5, 1.5]);
    /// Checkpoint::update(&path, [("bn2", &layer)], Names::PYTORCH)?;
    /// let checkpoint = Checkpoint::open(&path)?;
    /// assert_eq!(checkpoint.tensor::<f32>("bn1.bias")?.1, [0., 0.]);
    /// assert_eq!(checkpoint.tensor::<f32>("bn2.bias")?.1, [0.5, 1.5]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn update<'a, P: Param>(
        path: impl AsRef<Path>,
        layers: impl IntoIterator<Item = (&'a str, &'a BatchNorm<P>)>,
        names: Names,
    ) -> Result<(), CheckpointError> {
        let (path, layers) = (path.as_ref(), Vec::from_iter(layers));
        at(path, || {
            let destination = Destination::open(path)?;
            let old = destination.old.as_ref().ok_or(io::Error::from(io::ErrorKind::NotFound))?;
            let old = Self::of(old.try_clone()?, path)?;
            let patches = old.patches(&layers, names)?;
            let header = old.is_as_saved(names).then(|| old.marked_header()).transpose()?;
            let (new_start, old_start) = match &header {
                Some(header) => (header.len() as u64, old.data_start),
                None => (old.data_start, 0),
            };
            let mut old = old.file.into_inner().unwrap_or_else(PoisonError::into_inner);
            destination.replace(|new| {
                new.write_all(&header.unwrap_or_default())?;
                old.seek(SeekFrom::Start(old_start))?;
                io::copy(&mut old, new)?;
                patches.into_iter().try_for_each(|(offset, bytes)| {
                    new.seek(SeekFrom::Start(new_start + offset as u64))?;
                    new.write_all(&bytes)
                })
            })
        })
    }

    /// The bytes that change, each run with its offset in the file's data.
    fn patches<P: Param>(
        &self,
        layers: &[(&str, &BatchNorm<P>)],
        names: Names,
    ) -> Result<Vec<(usize, Vec<u8>)>, Fault> {
        for (prefix, layer) in layers {
            let arrays = names.keys(prefix).into_iter().zip(layer.arrays());
            let used = arrays.skip(names.stores_unused_scale().into());
            used.filter(|(_, array)| array.is_none())
                .try_for_each(|(key, _)| self.check_absent(&key))?;
        }
        let mut patches = Vec::new();
        for (key, entry) in entries(layers.iter().copied(), names)? {
            let info = match entry {
                Entry::Array(_) => self.check_shape(&key, &entry.shape()).and(self.info(&key))?,
                Entry::Counter(_) => match self.counter(&key)? {
                    Some(info) => info,
                    None => continue,
                },
            };
            patches.push((info.data_offsets.0, entry.bytes(&key, info.dtype)?));
        }
        Ok(patches)
    }

    /// All that comes before the data, with [`UPDATED_KEY`] added.
    fn marked_header(&self) -> Result<Vec<u8>, Fault> {
        let mut header = serde_json::to_value(&self.header).map_err(Fault::format)?;
        header["__metadata__"][UPDATED_KEY] = "true".into();
        let mut json = header.to_string().into_bytes();
        // So that the data stays aligned for every type.
        json.resize(json.len().next_multiple_of(size_of::<u64>()), b' ');
        Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
    }
}
