//! Saving and updating lose nothing.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use batchnorm::{
    BatchNorm, Checkpoint, CheckpointError, CheckpointFault, Names, Preset, bf16, f16,
};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::foreign::{Tensors, bytes_of, floats, model};
use crate::trained_layer;

const OUR_METADATA: [(&str, &str); 2] = [("batchnorm.format_version", "1"), ("format", "pt")];

/// A file that is alone in its folder.
fn file_of(bytes: &[u8]) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    fs::write(&path, bytes).unwrap();
    (folder, path)
}

/// The tensors of the model's layer `bn`.
fn one_layer() -> Tensors {
    model().into_iter().filter(|(key, _)| key.starts_with("bn.")).collect()
}

fn fresh() -> BatchNorm {
    BatchNorm::new(2).unwrap()
}

fn save(path: &Path) -> Result<(), CheckpointError> {
    Checkpoint::save(path, [("bn", &fresh())], Names::PYTORCH)
}

fn update(path: &Path) -> Result<(), CheckpointError> {
    Checkpoint::update(path, [("bn", &fresh())], Names::PYTORCH)
}

fn layer_in(path: &Path, prefix: &str) -> BatchNorm {
    Checkpoint::open(path).unwrap().layer(prefix, Names::PYTORCH, Preset::PYTORCH).unwrap()
}

/// Checks that `write` fails with `cause`, and changes nothing.
#[track_caller]
fn refused(path: &Path, cause: &str, write: impl FnOnce(&Path) -> Result<(), CheckpointError>) {
    let before = fs::read(path).unwrap();
    let error = write(path).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
    assert_eq!(fs::read(path).unwrap(), before);
    assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
}

#[test]
fn saving_replaces_a_file_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let (path, first) = (folder.path().join("layer.safetensors"), trained_layer::<f32>(2));
    first.save(&path, Names::PYTORCH).unwrap();
    let (before, reader) = (fs::read(&path).unwrap(), Checkpoint::open(&path).unwrap());

    let mut uneven = first.clone();
    uneven.shift = Some(Vec::new());
    let error = uneven.save(&path, Names::PYTORCH).unwrap_err().to_string();
    assert!(error.contains("`bias`: shift must hold 2 values"), "{error}");
    let error = Checkpoint::save(&path, [("a", &first), ("a.", &first)], Names::PYTORCH);
    assert!(matches!(error.unwrap_err().fault, CheckpointFault::Repeated { .. }));
    assert_eq!(fs::read(&path).unwrap(), before);

    // The old file is never written to, so whoever has it open still reads it.
    BatchNorm::<f32>::new(2).unwrap().save(&path, Names::PYTORCH).unwrap();
    assert_eq!(reader.layer("", Names::PYTORCH, Preset::PYTORCH).unwrap(), first);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn saving_replaces_whatever_layers_it_saved_before() {
    let (_folder, path) = file_of(&[]);
    Checkpoint::save(&path, [("a", &trained_layer::<f64>(3))], Names::KERAS).unwrap();
    save(&path).unwrap();
    assert_eq!(
        (Checkpoint::open(&path).unwrap().keys().len(), layer_in(&path, "bn")),
        (5, fresh())
    );
}

#[test]
fn saving_drops_no_tensor_of_another_program() {
    let with = |key, tensor| one_layer().into_iter().chain([(key, tensor)]).collect();
    let matrix = (Dtype::F32, vec![2, 1], vec![0; 8]);
    for (tensors, metadata, cause) in [
        (model(), &[][..], "would lose 2 of the file's tensors"),
        (with("bn2.weight", floats(&[1.])), &[("format", "pt")], "such as `bn2.weight`"),
        (with("bn.weight", matrix.clone()), &[], "such as `bn.weight`"),
        // A program has added to our file, and copied its metadata.
        (with("fc.weight", matrix), &OUR_METADATA, "such as `fc.weight`"),
        (with("thresholds", floats(&[1.])), &OUR_METADATA, "such as `thresholds`"),
        (with("ln.weight", floats(&[1.])), &OUR_METADATA, "such as `ln.weight`"),
    ] {
        refused(&file_of(&bytes_of(&tensors, metadata)).1, cause, save);
    }
}

#[test]
fn our_metadata_does_not_vouch_for_what_another_program_wrote() {
    let (_folder, path) = file_of(&[]);
    Checkpoint::save(&path, [("bn", &fresh()), ("bn2", &fresh())], Names::PYTORCH).unwrap();
    let ours = fs::read(&path).unwrap();
    let metadata = SafeTensors::read_metadata(&ours).unwrap().1.metadata().clone();
    let (dtype, shape, bytes) = floats(&[3., 4.]);
    let foreign = TensorView::new(dtype, shape, &bytes).unwrap();
    let rewrite = |keys: &[&str]| {
        let mut tensors = BTreeMap::from_iter(SafeTensors::deserialize(&ours).unwrap().tensors());
        tensors.extend(keys.iter().map(|&key| (key.into(), foreign.clone())));
        fs::write(&path, safetensors::serialize(tensors, metadata.clone()).unwrap()).unwrap();
    };
    rewrite(&["ln.weight", "ln.bias", "prelu.weight"]);
    refused(&path, "would lose 3", |path| {
        Checkpoint::save(path, [("bn", &fresh()), ("bn2", &fresh())], Names::PYTORCH)
    });
    rewrite(&["bn2.weight"]);
    refused(&path, "would lose 5", save);
    rewrite(&[]);
    save(&path).unwrap();
}

#[test]
fn a_file_of_the_first_release_is_saved_over_with_the_same_layers() {
    let (_folder, path) = file_of(include_bytes!("format-1/f32_all.safetensors"));
    let layer = trained_layer::<f32>(3);
    refused(&path, "would lose 5", |path| layer.save(path, Names::PYTORCH));
    Checkpoint::save(&path, [("bn", &layer)], Names::PYTORCH).unwrap();
    assert_eq!(layer_in(&path, "bn"), layer);
}

#[test]
fn a_counter_of_any_integer_type_is_read_and_updated() {
    use Dtype::{I8, I16, I32, I64, U8, U16, U32, U64};
    let types = [I8, U8, I16, U16, I32, U32, I64, U64];
    for (dtype, bits) in types.into_iter().zip([7, 8, 15, 16, 31, 32, 63, 64]) {
        let (mut tensors, twelve) = (model(), 12u64.to_le_bytes()[..dtype.bitsize() / 8].into());
        tensors.insert("bn.num_batches_tracked", (dtype, vec![], twelve));
        let (_folder, path) = file_of(&bytes_of(&tensors, &[]));
        let mut layer = layer_in(&path, "bn");
        assert_eq!(layer, trained_layer(2), "{dtype}");
        layer.running.as_mut().unwrap().batches = u64::MAX;
        Checkpoint::update(&path, [("bn", &layer)], Names::PYTORCH).unwrap();
        assert_eq!(layer_in(&path, "bn").running.unwrap().batches, u64::MAX >> (64 - bits));
    }
}

#[test]
fn saving_replaces_no_file_that_it_cannot_read() {
    let whole = bytes_of(&model(), &[]);
    for (bytes, cause) in [
        (&b"PK\x03\x04 is how torch.save starts"[..], "unknown (not a safetensors file"),
        (&whole[..whole.len() - 1], "unknown (the file is truncated"),
        (&bytes_of(&one_layer(), &[("batchnorm.format_version", "2")]), "format version 2"),
    ] {
        refused(&file_of(bytes).1, cause, save);
    }
}

#[test]
fn saving_over_the_same_tensors_keeps_the_metadata() {
    let (_folder, path) = file_of(&bytes_of(&one_layer(), &[("epoch", "3"), ("format", "np")]));
    for _ in 0..2 {
        save(&path).unwrap();
        let (_, header) = SafeTensors::read_metadata(&fs::read(&path).unwrap()).unwrap();
        let metadata = header.metadata().as_ref().unwrap();
        assert_eq!([&metadata["epoch"], &metadata["format"]], ["3", "np"]);
        assert_eq!(layer_in(&path, "bn"), fresh());
    }
}

#[test]
fn updating_changes_only_the_layers_bytes_and_keeps_their_types() {
    let file = |layer: &BatchNorm| {
        let (mut tensors, running) = (model(), layer.running.as_ref().unwrap());
        let mut put = |key, dtype, values: &[f32], bytes: fn(&f32) -> Vec<u8>| {
            tensors
                .insert(key, (dtype, vec![values.len()], values.iter().flat_map(bytes).collect()));
        };
        let [scale, shift] = [&layer.scale, &layer.shift].map(|it| it.as_ref().unwrap());
        put("bn.weight", Dtype::F16, scale, |&it| f16::from_f32(it).to_le_bytes().into());
        put("bn.bias", Dtype::BF16, shift, |&it| bf16::from_f32(it).to_le_bytes().into());
        put("bn.running_mean", Dtype::F64, &running.mean, |&it| f64::from(it).to_le_bytes().into());
        put("bn.running_var", Dtype::F32, &running.variance, |it| it.to_le_bytes().into());
        let batches = [running.batches as f32];
        put("bn.num_batches_tracked", Dtype::I32, &batches, |&it| (it as i32).to_le_bytes().into());
        bytes_of(&tensors, &[("licence", "Apache-2.0")])
    };
    let mut layer = trained_layer(2);
    layer.scale = Some(vec![0.1, 1e-3]);
    let (_folder, path) = file_of(&file(&fresh()));
    let reader = Checkpoint::open(&path).unwrap();
    Checkpoint::update(&path, [("bn", &layer)], Names::PYTORCH).unwrap();
    assert_eq!(fs::read(&path).unwrap(), file(&layer));
    assert_eq!(reader.layer("bn", Names::PYTORCH, Preset::PYTORCH).unwrap(), fresh());
    refused(&path, "would lose 2", save);
}

#[test]
fn a_file_of_ours_is_guarded_once_it_has_been_updated() {
    let ((_folder, path), trained) = (file_of(&[]), trained_layer(2));
    Checkpoint::save(&path, [("bn", &trained), ("other", &trained)], Names::PYTORCH).unwrap();
    update(&path).unwrap();
    assert_eq!([layer_in(&path, "bn"), layer_in(&path, "other")], [fresh(), trained]);
    refused(&path, "would lose 5", save);
}

#[test]
fn updating_refuses_a_layer_that_does_not_fit() {
    let mut tensors = model();
    tensors.insert("bn.weight", (Dtype::F16, vec![2], vec![0; 4]));
    let (_folder, path) = file_of(&bytes_of(&tensors, &[]));
    let with_scale = |scale| {
        let mut layer = fresh();
        layer.scale = scale;
        layer
    };
    for (prefix, layer, cause) in [
        ("bn1", fresh(), "`bn1.weight` is missing"),
        ("bn", trained_layer(3), "`bn.weight` must have shape [3], got [2]"),
        ("bn", with_scale(None), "it has `bn.weight`"),
        ("bn", with_scale(Some(vec![1., 1e5])), "`bn.weight` must be within the range"),
    ] {
        refused(&path, cause, |path| Checkpoint::update(path, [(prefix, &layer)], Names::PYTORCH));
    }
    let convolution = Tensors::from([("bn.weight", (Dtype::F32, vec![2, 1, 1, 1], vec![0; 8]))]);
    refused(&file_of(&bytes_of(&convolution, &[])).1, "such as a convolution", update);
    tensors.insert("bn.weight", (Dtype::F8_E4M3, vec![2], vec![0; 2]));
    refused(&file_of(&bytes_of(&tensors, &[])).1, "stored as F8_E4M3", update);

    let absent = path.with_file_name("absent");
    let error = update(&absent).unwrap_err();
    assert!(error.to_string().contains("no such file to update"), "{error}");
    assert!(matches!(error.fault, CheckpointFault::Io(it) if it.kind() == ErrorKind::NotFound));
    assert!(!absent.exists());
}

#[test]
fn updates_at_the_same_time_are_all_kept() {
    let ((_folder, path), prefixes) = (file_of(&[]), ["a", "b", "c", "d", "e", "f"]);
    let (old, new) = (fresh(), trained_layer(2));
    Checkpoint::save(&path, prefixes.map(|prefix| (prefix, &old)), Names::PYTORCH).unwrap();
    std::thread::scope(|scope| {
        for layer in prefixes.map(|prefix| (prefix, &new)) {
            let path = &path;
            scope.spawn(move || Checkpoint::update(path, [layer], Names::PYTORCH).unwrap());
        }
    });
    prefixes.iter().for_each(|prefix| assert_eq!(layer_in(&path, prefix), new, "{prefix}"));
}

#[test]
fn a_read_only_file_is_not_written() {
    let (_folder, path) = file_of(&bytes_of(&one_layer(), &[]));
    let mut permissions = fs::metadata(&path).unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&path, permissions).unwrap();
    [save, update].into_iter().for_each(|write| refused(&path, "it is read-only", write));
}

#[cfg(unix)]
mod unix {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
    use std::process::Command;

    use super::*;

    #[test]
    fn writing_goes_through_links_and_keeps_the_mode() {
        for write in [save, update] {
            let (folder, path) = file_of(&bytes_of(&one_layer(), &[]));
            fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
            fs::create_dir(folder.path().join("runs")).unwrap();
            let [best, latest] = ["best", "runs/latest"].map(|name| folder.path().join(name));
            symlink("../model.safetensors", &latest).unwrap();
            symlink("runs/latest", &best).unwrap();
            write(&best).unwrap();
            assert!(best.is_symlink() && latest.is_symlink());
            assert_eq!(layer_in(&path, "bn"), fresh());
            assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o640);

            fs::remove_file(&path).unwrap();
            save(&best).unwrap();
            assert!(best.is_symlink() && latest.is_symlink());
            assert_eq!(layer_in(&path, "bn"), fresh());
        }
    }

    #[test]
    fn only_regular_files_are_read_or_written() {
        let folder = tempfile::tempdir().unwrap();
        let [pipe, link, cycle] = ["pipe", "link", "cycle"].map(|name| folder.path().join(name));
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        symlink(&pipe, &link).unwrap();
        symlink(&cycle, &cycle).unwrap();
        for call in [save, update, |path: &Path| Checkpoint::open(path).map(drop)] {
            for path in [folder.path(), &pipe, &link] {
                assert!(matches!(call(path).unwrap_err().fault, CheckpointFault::NotAFile));
            }
            assert!(matches!(call(&cycle).unwrap_err().fault, CheckpointFault::Io(_)));
        }
        assert!(!pipe.is_file() && link.is_symlink() && cycle.is_symlink());
    }
}
