//! The committed header is what cbindgen makes of the sources.

use std::fs;

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs");
    let (mut generated, path) = (Vec::new(), "include/batchnorm.h");
    builder.generate().unwrap().write(&mut generated);
    if std::env::var_os("UPDATE_HEADER").is_some() {
        fs::write(path, &generated).unwrap();
    }
    assert!(fs::read(path).unwrap() == generated, "run the tests again with UPDATE_HEADER=1");
}
