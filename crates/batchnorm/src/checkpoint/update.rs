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
            let why = "there is no such file to update: `Checkpoint::save` makes a new one";
            let absent = || io::Error::new(io::ErrorKind::NotFound, why);
            let old = destination.old.as_ref().ok_or_else(absent)?;
            let old = Self::of(old.try_clone()?, path)?;
            let patches = old.patches(&layers, names)?;
            let data_start = old.data_start;
            let mut old = old.file.into_inner().unwrap_or_else(PoisonError::into_inner);
            destination.replace(|new| {
                old.rewind()?;
                io::copy(&mut old, new)?;
                patches.into_iter().try_for_each(|(offset, bytes)| {
                    new.seek(SeekFrom::Start(data_start + offset as u64))?;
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
        let entries = entries(layers.iter().copied(), names)?;
        // In the order that loading takes, so that the error is the same.
        for (prefix, layer) in layers {
            for (index, (key, array)) in names.keys(prefix).iter().zip(layer.arrays()).enumerate() {
                match array {
                    Some(values) => self.check_shape(key, &[values.len()])?,
                    None if index == 0 && names.stores_unused_scale() => {}
                    None => self.check_absent(key)?,
                }
            }
        }
        let mut patches = Vec::new();
        for (key, entry) in entries {
            let info = match entry {
                Entry::Array(_) => self.info(&key)?,
                Entry::Counter(_) => match self.counter(&key)? {
                    Some(info) => info,
                    None => continue,
                },
            };
            patches.push((info.data_offsets.0, entry.bytes(&key, info.dtype)?));
        }
        Ok(patches)
    }
}
