//! The reference passes the suite. That holds it to the known answers and to finite differences, and
//! shows that the cases are valid.

use batchnorm_testkit::{Group, ReferenceBackend, Subject};

#[test]
fn the_reference_conforms() {
    Subject::new(&ReferenceBackend).max_elements(140_000).run(Group::DEFAULT).assert_passed();
}
