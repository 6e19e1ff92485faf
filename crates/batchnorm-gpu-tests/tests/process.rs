//! What depends on a process's surroundings: the libraries on its paths, and the cache of compiled
//! kernels. Each test runs itself again in a child process, where it only reports.

#![cfg(emulator)]

use std::path::Path;
use std::process::Command;

use batchnorm::gpu::Gpu;
use batchnorm::{Context, Layout, Op, View, ViewMut};
use batchnorm_gpu_tests::{Machine, trace};

const CHILD_VARIABLE: &str = "BATCHNORM_TEST_CHILD";

fn is_child() -> bool {
    std::env::var_os(CHILD_VARIABLE).is_some()
}

/// Runs this thread's test in a child with these variables, and returns what it printed.
fn child(variables: &[(&str, &Path)]) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    command.env(CHILD_VARIABLE, "1").env_remove("BATCHNORM_TEST_GPU");
    let output = command.envs(variables.iter().copied()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn report_a_call() {
    Machine::get().unwrap();
    let (gpu, layout) = (Gpu::new(0).unwrap(), Layout::channels_first(&[2, 1]).unwrap());
    let (x, mut y) = (gpu.upload(&[1f32, 3.]).unwrap(), gpu.zeros::<f32>(2).unwrap());
    let op = Op::forward(View::new(&x, &layout).unwrap(), ViewMut::new(&mut y, &layout).unwrap());
    let calls = trace(|| batchnorm::run(op.epsilon(0.0)).unwrap()).calls;
    assert_eq!(y.to_vec().unwrap(), [-1., 1.]);
    println!("compiled: {}", calls.contains(&"nvrtcCompileProgram"));
}

#[test]
fn a_kernel_is_compiled_once_and_a_bad_cache_only_costs_time() {
    if is_child() {
        return report_a_call();
    }
    let folder = tempfile::tempdir().unwrap();
    let compiles =
        |cache: &Path| child(&[("BATCHNORM_CACHE_DIR", cache)]).contains("compiled: true");
    assert!(compiles(folder.path()) && !compiles(folder.path()));

    let mut files = std::fs::read_dir(folder.path().join("kernels")).unwrap();
    let file = files.next().unwrap().unwrap().path();
    assert!(files.next().is_none());
    std::fs::write(&file, "not a kernel").unwrap();
    assert!(compiles(folder.path()) && !compiles(folder.path()));
    // No folder can be made under a file.
    assert!(compiles(&file) && compiles(&file));
}

fn report_versions() {
    // As a framework would have.
    if let Some(path) = std::env::var_os("HOSTS_CUDNN") {
        // SAFETY: it is the parent's stand-in, which has no initialiser.
        std::mem::forget(unsafe { libloading::Library::new(path) }.unwrap());
    }
    println!("{:?}", Context::global().unwrap().backends());
    println!("{}", std::fs::read_to_string("/proc/self/maps").unwrap());
}

/// The host's copy of cuDNN is only partly loaded, and the loader's path has another copy, with
/// unversioned names too.
#[test]
fn the_copy_of_a_library_that_the_process_has_is_used_and_never_mixed_with_another() {
    if is_child() {
        return report_versions();
    }
    let [hosts, systems] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let library = |folder: &Path, name: &str, code: &str| {
        let source = folder.join("source.c");
        std::fs::write(&source, code).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", &format!("-Wl,-soname,{name}"), "-o"]);
        assert!(cc.arg(folder.join(name)).arg(source).status().unwrap().success());
    };
    let parts = ["graph", "ops", "heuristic", "engines_precompiled"];
    let parts = parts.map(|part| format!("libcudnn_{part}.so.9"));
    for folder in [hosts.path(), systems.path()] {
        for name in parts.iter().map(String::as_str).chain(["libcudnn.so.9", "libcudnn.so"]) {
            library(folder, name, "long cudnnGetVersion() { return 90000; }");
        }
    }
    let driver = |version| {
        format!("int cuInit; int cuDriverGetVersion(int* v) {{ *v = {version}; return 0; }}")
    };
    library(systems.path(), "libcuda.so", &driver(10_000));
    library(systems.path(), "libcuda.so.1", &driver(11_000));

    let main = hosts.path().join("libcudnn.so.9");
    // The test itself may need what is already on the path.
    let inherited = std::env::var_os("LD_LIBRARY_PATH");
    let folders = [systems.path().to_owned()]
        .into_iter()
        .chain(inherited.iter().flat_map(std::env::split_paths));
    let path = std::env::join_paths(folders).unwrap();
    let said = child(&[("HOSTS_CUDNN", &main), ("LD_LIBRARY_PATH", path.as_ref())]);
    let mapped =
        |folder: &Path, name: &str| said.contains(&format!("{}\n", folder.join(name).display()));
    assert!(said.contains("for CUDA 11") && !mapped(systems.path(), "libcuda.so"), "{said}");
    assert!(parts.iter().all(|name| mapped(hosts.path(), name)), "{said}");
    assert!(!said.contains(&format!("{}/libcudnn", systems.path().display())), "{said}");
}
