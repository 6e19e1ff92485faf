//! Gives the shared library the name that it is installed under. Before 1.0, each minor version may
//! change the structs, so each has a name of its own.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        let (major, minor) = (env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"));
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libbatchnorm.so.{major}.{minor}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
