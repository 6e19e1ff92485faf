//! Reading a few tensors of a file that may hold a whole model.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use batchnorm_core::{Element, Param, bf16, f16};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::error::at;
use super::{CheckpointError, CheckpointFault as Fault, Names, VERSION, VERSION_KEY};
use crate::{BatchNorm, Config, RunningStatistics};

/// The format's limit on its JSON header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// An open safetensors file. Opening reads its header, and each load reads only the tensors that it
/// needs.
///
/// ```
/// use batchnorm::{BatchNorm, Checkpoint, Names, Preset};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// let (first, second) = (BatchNorm::<f32>::new(8)?, BatchNorm::new(16)?);
/// Checkpoint::save(&path, [("stem.bn", &first), ("block.bn", &second)], Names::PYTORCH)?;
///
/// let checkpoint = Checkpoint::open(&path)?;
/// assert_eq!(checkpoint.layer("block.bn", Names::PYTORCH, Preset::PYTORCH)?, second);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    pub(super) file: Mutex<File>,
    pub(super) header: Metadata,
    pub(super) data_start: u64,
}

impl Checkpoint {
    /// Opens a file, and checks that it is whole.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, CheckpointError> {
        let path = path.as_ref();
        // Asked first, because opening a pipe would wait for a writer.
        at(path, || match fs::metadata(path)?.is_file() {
            true => Self::of(File::open(path)?, path),
            false => Err(Fault::NotAFile),
        })
    }

    pub(super) fn of(mut file: File, path: &Path) -> Result<Self, Fault> {
        let (header, data_start) = read_header(&mut file)?;
        match header.metadata().as_ref().and_then(|entries| entries.get(VERSION_KEY)) {
            Some(actual) if actual != VERSION => Err(Fault::Version { actual: actual.clone() }),
            _ => Ok(Self { path: path.to_owned(), file: file.into(), header, data_start }),
        }
    }

    /// The keys of its tensors, in the order of the file.
    pub fn keys(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// The shape and the values of any floating-point tensor, such as weights to
    /// [fold into](BatchNorm::fold_into).
    pub fn tensor<T: Element>(&self, key: &str) -> Result<(Vec<usize>, Vec<T>), CheckpointError> {
        at(&self.path, || Ok((self.info(key)?.shape.clone(), self.floats(key)?)))
    }

    /// The layer under `prefix`, with as many channels as it has there. A checkpoint holds no
    /// options, such as epsilon: they come from `config`.
    pub fn layer<P: Param>(
        &self,
        prefix: &str,
        names: Names,
        config: impl Into<Config>,
    ) -> Result<BatchNorm<P>, CheckpointError> {
        let keys = names.keys(prefix);
        let first = keys.iter().find_map(|key| self.header.info(key));
        let channels = first.map_or(0, |info| info.shape.iter().product());
        let like = BatchNorm::without_channels(config.into());
        at(&self.path, || self.layer_like(&like, prefix, names, |_| channels))
    }

    /// A layer with the options of `like`. `len` turns the length of its arrays into the new one.
    fn layer_like<P: Param>(
        &self,
        like: &BatchNorm<P>,
        prefix: &str,
        names: Names,
        len: impl Fn(usize) -> usize,
    ) -> Result<BatchNorm<P>, Fault> {
        let (keys, old) = (names.keys(prefix), like.arrays());
        let array = |index: usize| self.array(&keys[index], old[index].map(|old| len(old.len())));
        let fixes_gamma = names.stores_unused_scale() && like.scale.is_none();
        let (scale, shift) = (if fixes_gamma { None } else { array(0)? }, array(1)?);
        let batches = self.batches(names.batches_key(prefix))?;
        let running = Option::zip(array(2)?, array(3)?).map(|(mean, variance)| RunningStatistics {
            mean,
            variance,
            batches,
        });
        let loaded = BatchNorm { scale, shift, running, ..*like };
        loaded.check_keyed(keys)?;
        Ok(loaded)
    }

    pub(super) fn info(&self, key: &str) -> Result<&TensorInfo, Fault> {
        self.header.info(key).ok_or_else(|| Fault::Missing { key: key.to_owned() })
    }

    pub(super) fn bytes(&self, info: &TensorInfo) -> Result<Vec<u8>, Fault> {
        let (start, end) = info.data_offsets;
        let mut bytes = reserve(end - start)?;
        bytes.resize(end - start, 0);
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.data_start + start as u64))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn floats<T: Element>(&self, key: &str) -> Result<Vec<T>, Fault> {
        let info = self.info(key)?;
        let wrong_type = || Fault::Type { key: key.to_owned(), actual: info.dtype.to_string() };
        let widen = widener(info.dtype).ok_or_else(wrong_type)?;
        let mut values = reserve(info.shape.iter().product())?;
        for value in self.bytes(info)?.chunks(info.dtype.bitsize() / 8).map(widen).enumerate() {
            values.push(round(key, value)?);
        }
        Ok(values)
    }

    pub(super) fn check_shape(&self, key: &str, expected: &[usize]) -> Result<(), Fault> {
        match self.info(key)?.shape.clone() {
            actual if actual == expected => Ok(()),
            actual => Err(Fault::Shape { key: key.to_owned(), expected: expected.into(), actual }),
        }
    }

    /// The tensor that replaces one of a layer's arrays, if the layer has that array.
    fn array<P: Param>(&self, key: &str, len: Option<usize>) -> Result<Option<Vec<P>>, Fault> {
        match len {
            Some(len) => self.check_shape(key, &[len]).and_then(|()| self.floats(key)).map(Some),
            None => self.check_absent(key).map(|()| None),
        }
    }

    /// With a tensor that the layer has no place for, the file and the layer are different functions.
    pub(super) fn check_absent(&self, key: &str) -> Result<(), Fault> {
        self.header.info(key).map_or(Ok(()), |_| Err(Fault::Unexpected { key: key.into() }))
    }

    /// Older PyTorch files, and candle's, have no counter.
    pub(super) fn counter(&self, key: &str) -> Result<Option<&TensorInfo>, Fault> {
        let Some(info) = self.header.info(key) else { return Ok(None) };
        if info.shape != [1] {
            self.check_shape(key, &[])?;
        }
        if integer_max(info.dtype).is_none() && widener(info.dtype).is_none() {
            return Err(Fault::CounterType { key: key.into(), actual: info.dtype.to_string() });
        }
        Ok(Some(info))
    }

    /// Some converters cast the counter to another integer type, or to a float.
    fn batches(&self, key: Option<String>) -> Result<u64, Fault> {
        let Some(key) = key else { return Ok(0) };
        let Some(info) = self.counter(&key)? else { return Ok(0) };
        let actual = match integer_max(info.dtype) {
            Some(max) => {
                let bytes = self.bytes(info)?;
                let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
                if bits <= max {
                    return Ok(bits);
                }
                // Its sign bit is set.
                (i128::from(bits) - (1 << info.dtype.bitsize())) as f64
            }
            None => self.floats(&key)?[0],
        };
        match actual >= 0.0 {
            true => Ok(actual as u64),
            false => Err(Fault::Value { key, index: 0, expected: "zero or more", actual }),
        }
    }
}

impl<P: Param> BatchNorm<P> {
    /// Replaces the layer's parameters and running statistics with those under `prefix`, which may
    /// be of any floating-point type. On an error the layer is unchanged.
    pub fn load(
        &mut self,
        checkpoint: &Checkpoint,
        prefix: &str,
        names: Names,
    ) -> Result<(), CheckpointError> {
        *self = at(&checkpoint.path, || checkpoint.layer_like(self, prefix, names, |len| len))?;
        Ok(())
    }
}

/// Returns the header, and where the data starts.
fn read_header(file: &mut File) -> Result<(Metadata, u64), Fault> {
    let actual = file.metadata()?.len();
    let require = |expected: u64| match actual < expected {
        true => Err(Fault::Truncated { expected, actual }),
        false => Ok(expected),
    };
    let mut length = [0; size_of::<u64>()];
    let header_start = require(length.len() as u64)?;
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(Fault::format("it does not start with the length of a header"));
    }
    let data_start = require(header_start + length)?;
    let mut json = vec![0; length as usize];
    file.read_exact(&mut json)?;
    let header: Metadata = serde_json::from_slice(&json).map_err(Fault::format)?;
    match actual - require(data_start.saturating_add(header.data_len() as u64))? {
        0 => Ok((header, data_start)),
        extra => Err(Fault::Format { why: format!("{extra} bytes follow its last tensor") }),
    }
}

/// Rounds the value at an index of a tensor. If it is finite, it must stay so.
pub(super) fn round<T: Element>(key: &str, (index, actual): (usize, f64)) -> Result<T, Fault> {
    match T::from_f64(actual) {
        rounded if rounded.to_f64().is_finite() == actual.is_finite() => Ok(rounded),
        _ => {
            let expected = "within the range of the type that it is converted to";
            Err(Fault::Value { key: key.to_owned(), index, expected, actual })
        }
    }
}

/// Room for `len` values, where the file says how many.
fn reserve<T>(len: usize) -> std::io::Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len)?;
    Ok(values)
}

/// The largest value of an integer type.
pub(super) fn integer_max(dtype: Dtype) -> Option<u64> {
    let sign_bits = match dtype {
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => 0,
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => 1,
        _ => return None,
    };
    Some(u64::MAX >> (64 - dtype.bitsize() + sign_bits))
}

/// What reads one value of a floating-point type from its bytes.
fn widener(dtype: Dtype) -> Option<fn(&[u8]) -> f64> {
    Some(match dtype {
        Dtype::F64 => |bytes| f64::from_le_bytes(array(bytes)),
        Dtype::F32 => |bytes| f32::from_le_bytes(array(bytes)).into(),
        Dtype::F16 => |bytes| f16::from_le_bytes(array(bytes)).into(),
        Dtype::BF16 => |bytes| bf16::from_le_bytes(array(bytes)).into(),
        // The upper byte of an f16.
        Dtype::F8_E5M2 => |bytes| f16::from_le_bytes([0, bytes[0]]).into(),
        // An f16 with one exponent bit fewer, so that its bias is lower by 8. It has no infinity.
        Dtype::F8_E4M3 => |bytes| match u16::from(bytes[0]) {
            0x7f | 0xff => f64::NAN,
            bits => f16::from_bits((bits & 0x80) << 8 | (bits & 0x7f) << 7).to_f64() * 256.0,
        },
        _ => return None,
    })
}

fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.try_into().expect("the header's sizes are checked against its types")
}
