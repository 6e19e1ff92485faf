//! The global context, and the variables that set it up. Each case has a process of its own.

use std::process::Command;

use batchnorm::{Context, ContextBuilder, Error, Invalid, Isa, Layout, Op, Result, View, ViewMut};
use batchnorm_testkit::ReferenceBackend;

/// Tells a child process what to do before its first call.
const SET_UP: &str = "BATCHNORM_TEST_SET_UP";

fn first_call(set_up: &str) -> Result<String> {
    let install = |builder: ContextBuilder| builder.backend(ReferenceBackend).build()?.install();
    match set_up {
        "prefer" => install(Context::builder().prefer("reference"))?,
        "only" => install(Context::builder().only("reference"))?,
        _ => {}
    }
    let (layout, x, mut y) = (Layout::channels_first(&[2, 1])?, [0f32; 2], [0f32; 2]);
    let op = Op::forward(View::new(&x, &layout)?, ViewMut::new(&mut y, &layout)?);
    let plan = batchnorm::plan(&op)?;
    batchnorm::run(op)?;
    let late = install(Context::builder().only("reference"));
    assert_eq!(late, Err(Error::Invalid(Invalid::GlobalInUse)));
    Ok(format!("ran {} {}", plan.backend(), plan.kernel()))
}

#[test]
fn the_environment_sets_up_the_global_context() {
    if let Ok(set_up) = std::env::var(SET_UP) {
        return println!("{}", first_call(&set_up).unwrap_or_else(|error| error.to_string()));
    }
    let expect = |set_up: &str, variable: &str, value: &str, expected: &str| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("--nocapture").env_remove("BATCHNORM_BACKEND").env_remove("BATCHNORM_ISA");
        let output = child.env(SET_UP, set_up).env(variable, value).output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(
            output.status.success() && said.contains(expected),
            "{variable}={value}: {output:?}"
        );
    };
    let backend = |set_up, value, expected| expect(set_up, "BATCHNORM_BACKEND", value, expected);
    backend("default", "", "ran native");
    backend("default", " Native\r\n", "ran native");
    backend(
        "default",
        "mkl",
        "BATCHNORM_BACKEND must be one of cuda, cudnn, native, onednn, got `mkl`",
    );
    backend("prefer", "", "ran reference");
    backend("prefer", "native", "ran native");
    backend("only", "native", "ran reference");
    let compiled = Context::builder().only("onednn").build().is_ok();
    backend(
        "default",
        "onednn",
        if compiled { "ran onednn" } else { "turn on the `onednn` feature" },
    );

    for isa in [Isa::Avx512, Isa::Avx2, Isa::Neon, Isa::Portable] {
        let available = Isa::available().any(|it| it == isa);
        let expected =
            format!("{} {isa}", if available { "ran native" } else { "this CPU has no" });
        expect("default", "BATCHNORM_ISA", isa.name(), &expected);
    }
    expect("default", "BATCHNORM_ISA", "sse9", "BATCHNORM_ISA must be one of avx512, avx2, neon");
}
