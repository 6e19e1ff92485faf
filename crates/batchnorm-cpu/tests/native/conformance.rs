use batchnorm_cpu::{Isa, Native};
use batchnorm_testkit::{Group, Subject};

fn conforms(isa: Isa) {
    match Native::new().with_isa(isa) {
        Ok(native) => {
            let report = Subject::new(&native).run(Group::DEFAULT);
            report.assert_passed();
            // To compare two versions that should give the same bits.
            println!("{isa} digest: {:016x}", report.digest);
        }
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

/// A kernel that reads past an argument kills the process here, even if it drops what it read.
#[cfg(unix)]
fn stays_within_its_arguments(groups: &[Group], one_case_in: u32) {
    use batchnorm_testkit::Fence;
    for native in crate::each_isa() {
        for fence in [Fence::After, Fence::Before] {
            Subject::new(&native).memory(&fence).sampled(one_case_in).run(groups).assert_passed();
        }
    }
}

#[test]
#[cfg(unix)]
fn a_sample_beside_guard_pages() {
    stays_within_its_arguments(&[Group::Layouts, Group::Sizes, Group::Random], 8);
}

#[test]
#[cfg(unix)]
#[ignore = "runs the whole suite twice more"]
fn everything_beside_guard_pages() {
    stays_within_its_arguments(Group::DEFAULT, 1);
}

#[test]
#[ignore = "needs 9 GB of memory"]
fn huge() {
    Subject::new(&Native::new()).run(&[Group::Huge]).assert_passed();
}
