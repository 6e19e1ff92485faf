//! Builds the real kernel source for the CPU, where that can be done.

fn main() {
    println!("cargo::rerun-if-changed=shim");
    // A link to those of `batchnorm-cuda`, so that a package has them too.
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rustc-check-cfg=cfg(emulator)");
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").opt_level(2).debug(false).include("kernels");
    // The checked `longjmp` forbids jumps between stacks, which is what fibers use it for.
    build.flag("-U_FORTIFY_SOURCE").flag("-fno-strict-aliasing").warnings(false);

    let target = std::env::var("TARGET").expect("Cargo sets it");
    // NVRTC fuses a multiplication into an addition wherever it can, which rounds differently.
    build.flag("-ffp-contract=fast");
    #[cfg(target_arch = "x86_64")]
    if target.starts_with("x86_64") && is_x86_feature_detected!("fma") {
        build.flag("-mfma");
    }
    let runs = |tool: cc::Tool| tool.to_command().arg("--version").output().is_ok();
    if target.ends_with("linux-gnu") && build.try_get_compiler().is_ok_and(runs) {
        build.file("shim/kernel.cpp").compile("shim");
        println!("cargo::rustc-cfg=emulator");
    }
}
