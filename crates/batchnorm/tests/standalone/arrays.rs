use batchnorm::backend::Arg;
use batchnorm::{ArrayInput, ArrayOutput, BatchNorm, Layout, Op, Tensor};
use batchnorm_testkit::ordinary;
use ndarray::{Array, Array3, ArrayRef, ArrayView3, Axis, Ix3, SliceInfo, SliceInfoElem, s};

use crate::trained_layer;

type Slice = SliceInfo<[SliceInfoElem; 3], Ix3, Ix3>;

fn random(arg: Arg) -> Array3<f64> {
    let layout = Layout::channels_first(&[6, 6, 6]).unwrap();
    Array::from_shape_vec((6, 6, 6), ordinary(arg, &layout, 3)).unwrap()
}

fn slices() -> [Slice; 6] {
    [
        s![.., .., ..],
        s![1..;2, 2..5, ..;3],
        s![..;-1, .., ..],
        s![.., ..;-2, 1..],
        s![..1;-1, .., ..],
        s![..0, .., ..],
    ]
}

fn views(array: &Array3<f64>) -> Vec<ArrayView3<'_, f64>> {
    let mut views = slices().map(|slice| array.slice(slice)).to_vec();
    views.extend([array.t(), array.view().permuted_axes([0, 2, 1])]);
    views
}

fn assert_near(actual: &ArrayRef<f64, impl ndarray::Dimension>, expected: &[f64]) {
    assert_eq!(actual.len(), expected.len());
    assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-11), "{actual:?}");
}

#[test]
fn any_view_gives_the_results_of_a_dense_copy() {
    let (x, dy) = (random(Arg::X), random(Arg::Dy));
    for ((x, dy), axis) in itertools::iproduct!(views(&x).into_iter().zip(views(&dy)), 0..3) {
        // dy is broadcast, and has other strides than x.
        let dy = dy.slice(s![.., ..1, ..]);
        let dy = dy.broadcast(x.dim()).unwrap();
        let layout = Layout::contiguous(x.shape(), axis).unwrap();
        let [dense_x, dense_dy] = [x, dy].map(|it| it.iter().copied().collect::<Vec<_>>());
        let mut layer = trained_layer(layout.channels());
        let mut dense = layer.clone();

        let inferred = layer.infer_array(&x, Axis(axis)).unwrap();
        assert_near(&inferred, &dense.infer(&dense_x, &layout).unwrap());
        let trained = layer.train_array(&x, Axis(axis)).unwrap();
        let expected = dense.train(&dense_x, &layout).unwrap();
        assert_near(&trained.y.as_array(), &expected.y);
        let dx = layer.backward_array(&x, &dy, &trained).unwrap().dx.into_array();
        assert_eq!(dx.shape(), x.shape());
        assert_near(&dx, &dense.backward(&dense_x, &dense_dy, &expected).unwrap().dx);
    }
}

#[test]
fn an_output_changes_its_own_elements_alone() {
    for slice in slices() {
        let (mut actual, mut expected) = (random(Arg::X), random(Arg::X));
        let layer = trained_layer::<f64>(actual.slice(slice).len_of(Axis(1)));
        let y = layer.infer_array(&actual.slice(slice), Axis(1)).unwrap();
        expected.slice_mut(slice).assign(&y);

        let mut output = ArrayOutput::new(actual.slice_mut(slice), Axis(1)).unwrap();
        batchnorm::run(layer.infer_in_place_op(output.view_mut()).unwrap()).unwrap();
        drop(output);
        assert_near(&actual, expected.as_slice().unwrap());
    }
}

#[test]
fn nothing_is_copied_where_strides_allow() {
    let x = random(Arg::X);
    let x = x.slice(s![1..;2, .., ..]).permuted_axes([2, 0, 1]);
    let input = ArrayInput::new(x, Axis(2)).unwrap();
    assert_eq!(input.view().layout().strides(), [1, 72, 6]);

    let y = Tensor::<f32>::zeros_like(&Layout::channels_last(&[2, 3, 4]).unwrap()).unwrap();
    let first = y.as_ptr();
    assert_eq!(y.as_array().as_ptr(), first);
    let y = y.into_array();
    assert_eq!((y.as_ptr(), y.strides()), (first, &[12, 1, 3][..]));
}

#[test]
fn a_blocked_tensor_becomes_a_plain_array() {
    let mut tensor = Tensor::<f32>::zeros_like(&Layout::blocked(&[1, 2, 2], 8).unwrap()).unwrap();
    tensor.iter_mut().enumerate().for_each(|(offset, value)| *value = offset as f32);
    assert_eq!(tensor.into_array(), ndarray::array![[[0., 8.], [1., 9.]]].into_dyn());
}

#[test]
fn a_wrong_axis_rank_or_shape_is_an_error() {
    let (layer, x) = (BatchNorm::<f64>::new(6).unwrap(), random(Arg::X));
    let error = layer.infer_array(&x, Axis(3)).unwrap_err();
    assert_eq!(error.to_string(), "axis 3 does not exist in a tensor of rank 3: axes count from 0");
    let error = layer.infer_array(&x.slice(s![0, 0, ..]), Axis(0)).unwrap_err();
    assert!(error.to_string().contains("dimensions, got 1"), "{error}");

    let mut y = Array3::<f64>::zeros((6, 6, 5));
    let mut y = ArrayOutput::new(y.view_mut(), Axis(1)).unwrap();
    let x = ArrayInput::new(x.view(), Axis(1)).unwrap();
    let error = batchnorm::run(Op::forward(x.view(), y.view_mut())).unwrap_err();
    assert!(error.to_string().contains("y must have the shape of x"), "{error}");
}
