//! What the build script finds, and what it says when it finds nothing.

#[path = "../build/locate.rs"]
mod locate;

use std::fs;
use std::path::{Path, PathBuf};

const LIBRARY: &str = "lib/libdnnl.so.3";

fn install(prefix: &Path, major: u32, library: &str) -> PathBuf {
    let header = format!("/// Major version\r\n#define DNNL_VERSION_MAJOR  {major} \r\n");
    for (name, content) in [("include/oneapi/dnnl/dnnl_version.h", &*header), (library, "")] {
        fs::create_dir_all(prefix.join(name).parent().unwrap()).unwrap();
        fs::write(prefix.join(name), content).unwrap();
    }
    prefix.to_owned()
}

#[test]
fn takes_the_first_prefix_with_version_3_or_says_what_to_do() {
    let root = tempfile::tempdir().unwrap();
    let prefixes = [
        root.path().join("empty"),
        install(&root.path().join("old"), 2, "lib/libdnnl.so.2"),
        install(&root.path().join("static"), 3, "lib/libdnnl.a"),
        install(&root.path().join("good"), 3, LIBRARY),
        install(&root.path().join("later"), 3, LIBRARY),
    ];
    let names = [LIBRARY.to_owned()];
    assert_eq!(locate::library(&prefixes, &names), Ok(prefixes[3].join(LIBRARY)));

    let message = locate::library(&prefixes[..3], &names).unwrap_err();
    for part in [
        "empty has no oneDNN headers",
        "old has oneDNN 2.x",
        "static has its headers but none of lib/libdnnl.so.3",
        "DNNL_ROOT",
        "onednn-vendored",
    ] {
        assert!(message.contains(part), "no `{part}` in: {message}");
    }
}
