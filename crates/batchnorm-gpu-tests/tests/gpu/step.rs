//! A training step that every backend takes, and that uses all that a call can: scratch, a
//! workspace, the running update and its counter.

use batchnorm::backend::Arg;
use batchnorm::gpu::{DeviceBuffer, Gpu};
use batchnorm::{Activation, Context, ForwardRecord, Layout, Momentum, Op, Result, Running};
use batchnorm::{SavedMut, SavedRef, Stream, View, ViewMut, f16};
use batchnorm_testkit::ordinary;

const CHANNELS: usize = 16;

/// A context of the general kernel alone, one of the pipeline, and one of cuDNN.
pub(crate) fn contexts() -> [Context; 3] {
    let (general, pipeline) = (crate::in_teams(|_| {}), crate::pipelined_in_teams(|_| {}));
    [(general, "cuda"), (pipeline, "cuda"), (general, "cudnn")]
        .map(|(backend, name)| Context::builder().backend(backend).only(name).build().unwrap())
}

pub(crate) struct Step {
    layout: Layout,
    /// `x`, the residual and `dy`.
    inputs: [DeviceBuffer<f16>; 3],
    /// `y`, `dx` and `dresidual`.
    outputs: [DeviceBuffer<f16>; 3],
    affine: [DeviceBuffer<f32>; 2],
    /// The running mean and variance, `dscale`, and what forward saves.
    results: [DeviceBuffer<f32>; 4],
    workspace: DeviceBuffer<u8>,
    pub(crate) batches: DeviceBuffer<u64>,
}

impl Step {
    pub(crate) fn new(gpu: &'static Gpu, seed: u64) -> Self {
        let layout = Layout::channels_last(&[6, CHANNELS, 20, 21]).unwrap();
        let input = |arg| gpu.upload(&ordinary(arg, &layout, seed)).unwrap();
        Self {
            inputs: [Arg::X, Arg::Residual, Arg::Dy].map(input),
            outputs: [(); 3].map(|()| gpu.zeros(layout.span()).unwrap()),
            affine: [0.5, 0.25].map(|it| gpu.upload(&[it; CHANNELS]).unwrap()),
            results: [1, 1, 1, 4].map(|arrays| gpu.zeros(arrays * CHANNELS).unwrap()),
            workspace: gpu.zeros(1 << 20).unwrap(),
            batches: gpu.zeros(1).unwrap(),
            layout,
        }
    }

    pub(crate) fn run(&mut self, context: &Context, stream: Stream) -> Result<()> {
        let Self {
            layout, inputs, outputs: [y, dx, dresidual], affine, workspace, batches, ..
        } = self;
        let [mean, variance, dscale, saved] = &mut self.results;
        let [x, residual, dy] = inputs.each_ref().map(|input| View::new(input, layout).unwrap());
        let mut record = ForwardRecord::default();
        let forward = Op::forward(x, ViewMut::new(&mut *y, layout)?)
            .update(Running::new(mean, variance).batches(batches).momentum(Momentum::Cumulative))
            .save(SavedMut::lent(&mut *saved).with_workspace(&mut *workspace))
            .record(&mut record)
            .residual(residual)
            .shift(&affine[1]);
        context.run(forward.scale(&affine[0]).activation(Activation::Relu).stream(stream))?;
        let backward =
            Op::backward(x, dy, SavedRef::new(&*saved, &record).with_workspace(&*workspace))
                .output(View::new(&*y, layout)?)
                .dx(ViewMut::new(dx, layout)?)
                .dresidual(ViewMut::new(dresidual, layout)?)
                .dscale(dscale);
        context.run(backward.scale(&affine[0]).activation(Activation::Relu).stream(stream))
    }

    /// The addresses that cuDNN's arguments must have, by their names.
    pub(crate) fn cudnn_arguments(&self) -> Vec<(&'static str, Vec<usize>)> {
        let [x, residual, dy] = self.inputs.each_ref().map(|it| it.address().addr());
        let [y, dx, dresidual] = self.outputs.each_ref().map(|it| it.address().addr());
        let [.., dscale, saved] = self.results.each_ref().map(|it| it.address().addr());
        let array = |index| saved + index * CHANNELS * size_of::<f32>();
        vec![
            ("x", vec![x]),
            ("y", vec![y]),
            ("z", vec![residual]),
            ("dx", vec![dx]),
            ("dz", vec![dresidual]),
            // Unfused, the batch norm's gradient is what the ReLU has left in dresidual.
            ("dy", vec![dy, dresidual]),
            ("scale", vec![self.affine[0].address().addr()]),
            ("dscale", vec![dscale]),
            ("inverse", vec![array(3)]),
        ]
    }

    pub(crate) fn y(&self) -> Vec<f32> {
        self.outputs[0].to_vec().unwrap().into_iter().map(f16::to_f32).collect()
    }

    /// Every value that it has written.
    pub(crate) fn values(&self) -> Vec<f32> {
        let tensors = self.outputs.iter().flat_map(|it| it.to_vec().unwrap()).map(f16::to_f32);
        tensors.chain(self.results.iter().flat_map(|it| it.to_vec().unwrap())).collect()
    }

    /// The values after so many steps on the default stream.
    pub(crate) fn expected(
        gpu: &'static Gpu,
        context: &Context,
        seed: u64,
        steps: usize,
    ) -> Vec<f32> {
        let mut step = Self::new(gpu, seed);
        (0..steps).for_each(|_| step.run(context, Stream::default()).unwrap());
        step.values()
    }
}
