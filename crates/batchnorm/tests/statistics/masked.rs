use batchnorm::{BatchNorm, DType, Estimator, Layout, Op, Population, View, ViewMut};
use batchnorm_core::with_element;

use crate::batch::{Batch, Options, Padding, SAMPLES};

#[test]
fn a_padded_batch_gives_the_results_of_its_valid_values() {
    let padded = Options::all().filter(|options| options.padding != Padding::None);
    for (options, dtype) in itertools::iproduct!(padded, DType::ALL) {
        with_element!(dtype, T => {
            let batch = Batch::<T>::new(options);
            batch.check(&[batch.step(0..SAMPLES, batchnorm::run)]);
        });
    }
}

#[test]
fn padding_stays_out_of_a_population() {
    let (x, mut y) = ([1., 2., 3., 4., 5., f32::NAN, 0., 0.], [0f32; 8]);
    let (layout, mut population) =
        (Layout::channels_first(&[1, 1, 8]).unwrap(), Population::new(1).unwrap());
    for length in [[5u64], [0]] {
        let (x, y) = (View::new(&x, &layout).unwrap(), ViewMut::new(&mut y, &layout).unwrap());
        population.run(Op::forward(x, y).lengths(&length)).unwrap();
    }
    let mut layer = BatchNorm::<f32>::new(1).unwrap();
    layer.estimator = Estimator::Biased;
    layer.recalibrate(&population).unwrap();
    let running = layer.running.unwrap();
    assert_eq!((running.mean[0], running.variance[0], running.batches), (3., 2., 1));
}
