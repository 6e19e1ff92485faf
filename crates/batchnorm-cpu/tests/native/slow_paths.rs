//! Data like that of real networks takes no second sweep, and does not go through f64.

use std::cell::Cell;

use batchnorm_core::{Activation, Element, Format, Layout, Moments, Op, View, bf16};
use batchnorm_cpu::{Native, Serial};

use crate::step::{Inputs, Masking, run};

thread_local! {
    static SLOW_CHANNELS: Cell<usize> = const { Cell::new(0) };
}

/// Adds up the channels that the backend's messages name.
struct Counter;

impl log::Log for Counter {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let channels =
            record.args().to_string().split(' ').find_map(|word| word.parse::<usize>().ok());
        SLOW_CHANNELS.set(SLOW_CHANNELS.get() + channels.unwrap_or(0));
    }

    fn flush(&self) {}
}

/// In a training step, and in the moments that synchronised and recalibrating calls take.
fn slow_channels<T: Element>(inputs: &Inputs<T>) -> usize {
    // Only the first test to come here can set it.
    let _ = log::set_logger(&Counter);
    log::set_max_level(log::LevelFilter::Debug);
    SLOW_CHANNELS.set(0);
    let native = Native::new().with_executor(Serial);
    inputs.train(&native, Masking::None).unwrap();
    let mut moments = vec![Moments::default(); inputs.layout.channels()];
    run(&native, Op::moments(View::new(&inputs.x, &inputs.layout).unwrap(), &mut moments)).unwrap();
    SLOW_CHANNELS.get()
}

/// What becomes of ordinary values of `x` and `dy`, and the scale.
type Kind = (&'static str, fn(f64) -> f64, fn(f64) -> f64, f32);

fn inputs<T: Element<Param = f32>>(format: Format, (_, x, dy, scale): Kind) -> Inputs<T> {
    let layout = Layout::dense(&[8, 256, 14, 14], 1, format).unwrap();
    let mut inputs = Inputs::<T>::new(layout, layout, Activation::Relu);
    for (values, change) in [(&mut inputs.x, x), (&mut inputs.dy, dy)] {
        values.iter_mut().for_each(|value| *value = T::from_f64(change(value.to_f64())));
    }
    inputs.scale.fill(scale);
    inputs
}

#[test]
fn real_data_takes_no_slow_path() {
    let kinds: [Kind; 12] = [
        ("a real scale", |x| x, |dy| dy, 12.7),
        ("a huge scale", |x| x, |dy| dy, -1e4),
        ("a zero scale", |x| x, |dy| dy, 0.0),
        ("a tiny scale", |x| x, |dy| dy * 1e-6, 1e-20),
        ("a far mean", |x| x + 30.0, |dy| dy, 1.0),
        ("dead", |_| 0.0, |dy| dy, 1.0),
        ("constant", |_| 0.37, |dy| dy, 1.0),
        ("switched off", |x| (x - 5.0) * 2.5e-21, |dy| dy * 1e-7, 0.3),
        ("a tiny constant", |_| 1e-20, |dy| dy, 1.0),
        ("sparse", |x| if (x * 4099.0).abs() % 97.0 < 0.2 { 9.0 } else { 0.0 }, |dy| dy, 1.0),
        ("tiny gradients", |x| x, |dy| dy * 1e-28, 1.0),
        ("no gradient", |x| x, |_| 0.0, 1.0),
    ];
    for format in [Format::ChannelsFirst, Format::ChannelsLast] {
        for kind in kinds {
            let slow = (
                slow_channels(&inputs::<f32>(format, kind)),
                slow_channels(&inputs::<bf16>(format, kind)),
            );
            assert_eq!(slow, (0, 0), "{} in {format:?}", kind.0);
        }
        assert!(
            slow_channels(&inputs::<f32>(format, ("overflow", |x| x * 1e30, |dy| dy, 1.0))) >= 256
        );
    }
}
