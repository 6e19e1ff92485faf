use batchnorm_cpu::{Isa, Native};
use batchnorm_testkit::{Group, Subject};

fn conforms(isa: Isa) {
    match Native::new().with_isa(isa) {
        Ok(native) => Subject::new(&native).run(Group::DEFAULT).assert_passed(),
        Err(error) => batchnorm_testkit::skip(format_args!("the {isa} kernels: {error}")),
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx512() {
    conforms(Isa::Avx512);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx2() {
    conforms(Isa::Avx2);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn neon() {
    conforms(Isa::Neon);
}

#[test]
fn portable() {
    conforms(Isa::Portable);
}

#[test]
#[ignore = "needs 9 GB of memory"]
fn huge() {
    Subject::new(&Native::new()).run(&[Group::Huge]).assert_passed();
}
