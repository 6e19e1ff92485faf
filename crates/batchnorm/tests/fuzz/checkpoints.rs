//! Files that are safetensors to any degree: right, inconsistent, damaged, or too large to load.

use std::fs::File;
use std::hint::black_box;
use std::io::Write;
use std::path::Path;

use batchnorm::{BatchNorm, Checkpoint, CheckpointError, Config, Names, Param, f16};
use serde_json::{Map, json};

use crate::dice::{Dice, fuzz};

/// Each type's name and bits, the floating-point ones first.
const FLOATS: [(&str, usize); 6] =
    [("F32", 32), ("F64", 64), ("F16", 16), ("BF16", 16), ("F8_E5M2", 8), ("F8_E4M3", 8)];
const OTHERS: [(&str, usize); 7] =
    [("I64", 64), ("I32", 32), ("U8", 8), ("BOOL", 8), ("F4", 4), ("C64", 64), ("F7", 7)];

/// Data of up to this many bytes is written.
const SMALL: usize = 1 << 16;
/// Data of these sizes is a hole in the file, which is more than can be allocated.
const HOLES: std::ops::Range<usize> = 1 << 31..1 << 40;

/// The header, and the bytes of data that it claims.
fn header(dice: &mut Dice, names: Names, channels: usize) -> (Vec<u8>, usize) {
    let (mut entries, mut end) = (Map::new(), 0usize);
    let arrays = [names.scale, names.shift, names.mean, names.variance];
    for name in arrays.into_iter().chain(names.batches) {
        let is_array = arrays.contains(&name);
        let (dtype, bits) =
            if dice.mostly(is_array) { dice.pick(&FLOATS) } else { dice.pick(&OTHERS) };
        let rank = dice.size(is_array.into()).min(4);
        let shape: Vec<_> = (0..rank).map(|_| dice.size(channels)).collect();
        let bytes = shape.iter().fold(bits, |bits, &dim| bits.wrapping_mul(dim)) / 8;
        // In between, a tensor is valid and merely slow to read.
        if !dice.slips() && !(SMALL..HOLES.start).contains(&bytes) {
            let start = dice.size(end);
            end = start.wrapping_add(dice.size(bytes));
            let entry = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
            entries.insert(format!("bn.{name}"), entry);
        }
    }
    if dice.one_in(2) {
        let metadata = json!({ "batchnorm.format_version": dice.size(1).to_string() });
        entries.insert("__metadata__".into(), metadata);
    }
    (serde_json::to_vec(&entries).unwrap(), end)
}

fn damage(dice: &mut Dice, bytes: &mut Vec<u8>) {
    let start = dice.below(bytes.len());
    let range = start..bytes.len().min(start + dice.below(40));
    match dice.below(4) {
        0 => bytes[start] ^= 1 << dice.below(8),
        1 => bytes[start] = dice.pick(b"{}[]\",:-.e09\\ \0"),
        2 => drop(bytes.splice(start..start, bytes[range].to_vec())),
        _ => drop(bytes.splice(range, dice.extreme().to_string().into_bytes())),
    }
}

fn write(dice: &mut Dice, path: &Path, names: Names, channels: usize) -> std::io::Result<()> {
    let (mut header, claimed) = header(dice, names, channels);
    while dice.one_in(4) {
        damage(dice, &mut header);
    }
    let mut bytes = [&(dice.size(header.len()) as u64).to_le_bytes()[..], &header].concat();
    let (data_start, highest) = (bytes.len(), dice.pick(&[0x40, 0x40, 0x80, 0x100]));
    bytes.extend((0..claimed.min(1 << 12)).map(|_| dice.below(highest) as u8));
    let mut file = File::create_new(path)?;
    file.write_all(&bytes)?;
    file.set_len(dice.size(data_start.saturating_add(claimed)).min(HOLES.end) as u64)
}

fn load<P: Param>(
    dice: &mut Dice,
    checkpoint: &Checkpoint,
    names: Names,
    channels: usize,
) -> Result<(), CheckpointError> {
    let [has_scale, has_shift, has_running] = [(); 3].map(|()| dice.mostly(true));
    let config = Config { has_scale, has_shift, has_running, ..Config::default() };
    let before = BatchNorm::<P>::with_config(channels.min(SMALL), config).unwrap();
    let mut layer = before.clone();
    if let Err(error) = layer.load(checkpoint, "bn", names) {
        assert!(layer == before, "the layer changed, in spite of: {error}");
    }
    drop(checkpoint.layer::<P>("bn", names, config)?.affine());
    Ok(())
}

#[test]
fn checkpoints() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("fuzzed.safetensors");
    fuzz(5000, |dice| {
        let names = dice.pick(&[Names::PYTORCH, Names::PYTORCH, Names::MXNET, Names::KERAS]);
        let channels = if dice.one_in(16) { dice.extreme() } else { dice.below(20) };
        write(dice, &path, names, channels).unwrap();
        let outcome = Checkpoint::open(&path).and_then(|checkpoint| {
            checkpoint.keys().iter().for_each(|key| drop(checkpoint.tensor::<f16>(key)));
            match dice.one_in(2) {
                true => load::<f32>(dice, &checkpoint, names, channels),
                false => load::<f64>(dice, &checkpoint, names, channels),
            }
        });
        // Overwriting it instead would make some file systems wait for the disk.
        std::fs::remove_file(&path).unwrap();
        black_box(outcome.map_err(|error| error.to_string())).is_ok()
    });
}
