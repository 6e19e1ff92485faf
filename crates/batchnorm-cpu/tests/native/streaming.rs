//! Streaming stores and small channel blocks, which real caches keep for tensors of many megabytes.

use batchnorm_core::{Activation, Element, Format, Layout, Op, Plan, View, ViewMut, bf16, f16};
use batchnorm_testkit::{Group, Subject};

use crate::each_isa;
use crate::step::{Inputs, Masking};

const TINY: usize = 4096;

#[test]
fn conforms_with_tiny_caches() {
    let groups = [Group::Epilogues, Group::Gradients, Group::Sizes, Group::Large, Group::Random];
    for native in each_isa() {
        Subject::new(&native.with_cache_bytes(TINY)).sampled(2).run(&groups).assert_passed();
    }
}

fn streaming_changes_no_bit<T: Element>(format: Format) {
    let layout = Layout::dense(&[3, 40, 1064], 1, format).unwrap();
    let mask: Vec<bool> = (0..layout.values_per_channel()).map(|it| it % 7 < 5).collect();
    for native in each_isa() {
        let tiny = native.clone().with_cache_bytes(TINY);
        let (x, mut y) = (vec![T::default(); layout.len()], vec![T::default(); layout.len()]);
        let op =
            Op::forward(View::new(&x, &layout).unwrap(), ViewMut::new(&mut y, &layout).unwrap());
        let problem = op.problem().unwrap();
        let streams = |native| Plan::new(native, &problem).unwrap().kernel().contains("streaming");
        assert!(streams(&tiny) && !streams(&native), "{problem}");

        for activation in Activation::ALL {
            let with_residual = Inputs::<T>::new(layout, layout, activation);
            let plain = Inputs { residual: None, ..with_residual.clone() };
            let calls = [
                (&plain, Masking::None),
                (&plain, Masking::Mask(&mask)),
                (&with_residual, Masking::None),
            ];
            for (inputs, masking) in calls {
                let [cached, streamed] =
                    [&native, &tiny].map(|it| inputs.train(it, masking).unwrap());
                assert!(
                    cached.bits() == streamed.bits(),
                    "{problem} with {activation} on {native:?}"
                );
            }
        }
    }
}

#[test]
fn every_specialised_kernel_streams_the_same_bits() {
    for format in [Format::ChannelsFirst, Format::ChannelsLast] {
        streaming_changes_no_bit::<f32>(format);
        streaming_changes_no_bit::<f64>(format);
        streaming_changes_no_bit::<f16>(format);
        streaming_changes_no_bit::<bf16>(format);
    }
}
