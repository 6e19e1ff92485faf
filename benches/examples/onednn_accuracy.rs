//! Prints the table of `docs/accuracy.md` that has the native backend beside oneDNN:
//! `cargo xtask onednn accuracy`.

use batchnorm::backend::Backend;
use batchnorm::{Native, OneDnn};
use batchnorm_testkit::{Accuracy, Subject};
use itertools::Itertools;

fn main() -> anyhow::Result<()> {
    let (native, onednn) = (Native::from_env()?, OneDnn::new());
    println!(
        "native {}, oneDNN {} on {} threads\n",
        native.version()?,
        onednn.version()?,
        onednn.threads()
    );
    println!("| Input | Shape | Native, first | Native, last | oneDNN, first | oneDNN, last |");
    println!("|---|---|--:|--:|--:|--:|");
    let [native, onednn] = [&native as &dyn Backend, &onednn].map(|it| Subject::new(it).accuracy());
    // Each input comes channels-first and then channels-last.
    for (native, onednn) in native.chunks(2).zip_eq(onednn.chunks(2)) {
        let Accuracy { input, dims, .. } = &native[0];
        let errors = native.iter().chain(onednn).map(cell).join(" | ");
        println!("| {input} | {} | {errors} |", dims.iter().join("×"));
    }
    Ok(())
}

fn cell(accuracy: &Accuracy) -> String {
    match accuracy.error {
        None => "refused".into(),
        Some(0.0) => "0".into(),
        Some(f64::INFINITY) => "not finite".into(),
        Some(error) => format!("{error:.1e}"),
    }
}
