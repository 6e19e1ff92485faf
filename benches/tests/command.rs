//! The command on small problems, with its real worker processes. No test looks at a time's size.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const SUITE: &str = "group\tshape\tepilogue\tcount\tgpu_n
resnet50\t2,19,3,5\tadd_relu\t2\t2
latency\t16,64\tnone\t1\t16
";

/// Runs the command in `folder`. Returns its report, or else its complaint.
fn bench(folder: &Path, options: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_batchnorm-bench"));
    command.current_dir(folder).args(["--turn", "0", "--rounds", "1"]).args(options.split(' '));
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn rows(path: &Path) -> Vec<Value> {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
fn a_suite_is_timed_saved_and_reported_again() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("suite.tsv"), SUITE).unwrap();
    let report = bench(folder, "--suite suite.tsv -c ours,floor --json run.json").unwrap();
    assert_eq!(report.matches("chain resnet50").count(), 6, "{report}");

    let mut rows = rows(&folder.join("run.json"));
    assert_eq!(rows.len(), 18 + 9);
    let row = rows[14].as_object_mut().unwrap();
    for time in ["ours_us", "floor_us"] {
        assert!(row.remove(time).unwrap().as_f64().unwrap() > 0.0);
    }
    assert!(row.remove("implementations").unwrap()["ours"].as_str().unwrap().starts_with("native"));
    let expected = json!({"group": "resnet50", "shape": [2, 19, 3, 5], "epilogue": "add_relu",
        "count": 2, "layout": "channels_last", "dtype": "bf16", "pass": "backward", "peers_us": {}});
    assert_eq!(rows[14], expected);

    assert_eq!(bench(folder, "--load run.json --chart run.svg").unwrap(), report);
    let chart = fs::read_to_string(folder.join("run.svg")).unwrap();
    assert!(["resnet50", "latency", "ours", "floor"].iter().all(|label| chart.contains(label)));
}

#[test]
fn targets_take_the_fastest_peer_of_the_rows_that_they_name() {
    let row = |pass, epilogue, torch: f64, onednn: f64| {
        json!({"group": "g", "shape": [32, 64, 56, 56], "epilogue": epilogue, "count": 1,
            "layout": "channels_last", "dtype": "f32", "pass": pass, "ours_us": 10.0,
            "floor_us": 9.0, "peers_us": {"torch": torch, "onednn": onednn}})
    };
    let run = json!([
        row("forward", "relu", 30.0, 12.5),
        row("backward", "add_relu", 120.0, 128.0),
        row("inference", "none", 8.0, 40.0),
    ]);
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("run.json"), format!("\u{feff}{run}\r\n")).unwrap();
    let report = bench(folder.path(), "--load run.json").unwrap();
    let words = report.split_whitespace().collect::<Vec<_>>().join(" ");
    for line in [
        "Training 2 3.873 ≥ 3.5 met",
        "oneDNN's ground 1 1.250 ≥ 1.4 MISSED",
        "floor's speed 1 0.900 ≥ 0.9 met",
        "Worst row 3 0.800 ≥ 0.9 MISSED",
        "Training against PyTorch 2 6.000 ≥ 2.5 met",
        "Inference against PyTorch, worst row 1 0.800 ≥ 1 MISSED",
    ] {
        assert!(words.contains(line), "no `{line}` in\n{report}");
    }
}

#[test]
fn the_sweep_and_every_variation_pass_their_checks() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let report = bench(folder, "--sweep --problems 12 --max-bytes 64KB --json sweep.json").unwrap();
    assert!(report.contains("0 of the 0 rows"), "{report}");
    assert_eq!(rows(&folder.join("sweep.json")).len(), 24);

    let report =
        bench(folder, "--extras -c ours -f 4x256x14x14.*(last|blocked).*backward").unwrap();
    for name in ["f64", "silu", "frozen", "blocked16", "in_place", "allocating", "Mish over"] {
        assert!(report.contains(name), "no {name} in\n{report}");
    }

    fs::write(folder.join("suite.tsv"), format!("{SUITE}sequence\t5,64,9\trelu\t1\t5\n")).unwrap();
    let report = bench(folder, "--statistics --suite suite.tsv --check all").unwrap();
    for name in ["synchronized", "lengths", "recalibrating", "Masked calls"] {
        assert!(report.contains(name), "no {name} in\n{report}");
    }
    let report = bench(folder, "--overhead").unwrap();
    assert!(report.contains("adds to our kernel") && !report.contains("wrong"), "{report}");
}

#[test]
fn what_cannot_run_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for (options, cause) in [
        ("--suite absent.tsv", "absent.tsv"),
        ("-f nothing", "no row has a name that matches"),
        ("-c tensorflow", "ours"),
        ("-f 16x64 -c torch --python absent", "cannot start absent"),
        ("-f 16x64 -c torch --python false", "the process of torch ended"),
    ] {
        let complaint = bench(folder.path(), options).unwrap_err();
        assert!(complaint.contains(cause), "{options}: {complaint}");
    }
}

#[cfg(feature = "onednn")]
#[test]
fn onednn_computes_each_row_and_names_its_implementation() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("suite.tsv"), format!("{SUITE}resnet50\t4,16,6,6\trelu\t1\t4\n"))
        .unwrap();
    bench(folder, "--suite suite.tsv -f f32 -c ours,onednn --check all --json run.json").unwrap();
    let rows = rows(&folder.join("run.json"));
    assert_eq!(rows.len(), 6 + 3 + 6);
    for row in rows {
        assert!(row["peers_us"]["onednn"].as_f64().unwrap() > 0.0, "{row}");
        assert!(row["implementations"]["onednn"].as_str().unwrap().contains("bnorm"), "{row}");
    }
}

#[cfg(feature = "candle")]
#[test]
fn each_feature_is_right_through_the_layer_and_candle() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    bench(folder, "--interfaces -f 4x40 -c layer,candle --json run.json").unwrap();
    let rows = rows(&folder.join("run.json"));
    let count = |name| rows.iter().filter(|row| row["routes_us"][name].is_f64()).count();
    assert_eq!(["layer", "candle"].map(count), [7, 10]);

    fs::write(folder.join("suite.tsv"), SUITE).unwrap();
    let report = bench(folder, "--through candle --suite suite.tsv").unwrap();
    assert!(report.contains("to candle") && !report.contains("wrong"), "{report}");
}

#[cfg(feature = "cuda")]
#[test]
fn the_gpu_contenders_run_on_the_emulator() {
    let Some(batchnorm_gpu_tests::Machine::Emulated) = batchnorm_gpu_tests::Machine::get() else {
        return batchnorm_gpu_tests::skip("it needs the emulator");
    };
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    // Two samples are made on the host, and repeated.
    let suite = "group\tshape\tepilogue\tcount\ng\t4,4,16,16\tadd_relu\t1\n";
    fs::write(folder.join("suite.tsv"), suite).unwrap();
    let options = "--device emulator --suite suite.tsv -f last.f16 -c ours,cudnn --json run.json";
    bench(folder, options).unwrap();
    let rows = rows(&folder.join("run.json"));
    assert_eq!(rows.len(), 3);
    assert!(rows.iter().all(|row| row["ours_us"].is_f64() && row["peers_us"]["cudnn"].is_f64()));
}

#[test]
fn the_python_contenders_compute_each_row() {
    let Ok(python) = std::env::var("BENCH_PYTHON") else {
        let why = "skipped the Python contenders: `cargo xtask test` sets them up, and runs them";
        return writeln!(std::io::stderr(), "{why}").unwrap();
    };
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("suite.tsv"), SUITE).unwrap();
    for options in ["-c ours,torch", "--through python"] {
        let options = format!("{options} --suite suite.tsv --json run.json --python {python}");
        bench(folder, &options).unwrap();
        for row in rows(&folder.join("run.json")) {
            let both = row["ours_us"].is_f64() && row["peers_us"]["torch"].is_f64();
            assert!(both && row["remarks"].is_null(), "{row}");
        }
    }
}

/// A script stands in for the interpreter. It dies on the second job of its life.
#[test]
fn a_peer_that_crashes_loses_only_its_own_row() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let script = "#!/bin/sh\nread job; echo 0; read job; exit 1\n";
    fs::write(folder.join("peer"), script).unwrap();
    fs::set_permissions(folder.join("peer"), PermissionsExt::from_mode(0o755)).unwrap();
    let report = bench(folder, "-f 16x64.*f32 -c ours,torch --python ./peer --json run.json");
    assert_eq!(report.unwrap().matches("the process of torch ended").count(), 1);
    assert!(rows(&folder.join("run.json")).iter().map(|row| row["ours_us"].is_f64()).eq([true; 3]));
}
