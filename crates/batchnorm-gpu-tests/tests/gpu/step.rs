//! A training step that both backends take, and that uses all that a call can: scratch, an
//! attachment, the running update and its counter.

use batchnorm::gpu::{DeviceBuffer, Gpu};
use batchnorm::{Activation, Arg, Context, Layout, Momentum, Op, Result, Running, SavedMut};
use batchnorm::{Device, SavedRef, Stream, Tag, View, ViewMut, f16};
use batchnorm_testkit::ordinary;

const CHANNELS: usize = 16;

/// A context of each GPU backend alone.
pub(crate) fn contexts() -> [Context; 2] {
    let builder = || Context::builder().backend(crate::in_teams(|_| {}));
    ["cuda", "cudnn"].map(|name| builder().only(name).build().unwrap())
}

pub(crate) struct Step {
    layout: Layout,
    /// `x`, the residual and `dy`.
    inputs: [DeviceBuffer<f16>; 3],
    /// `y`, `dx` and `dresidual`.
    outputs: [DeviceBuffer<f16>; 3],
    affine: DeviceBuffer<f32>,
    /// The running mean and variance, `dscale`, and what forward saves.
    results: [DeviceBuffer<f32>; 4],
    attachment: DeviceBuffer<u8>,
    pub(crate) batches: DeviceBuffer<u64>,
}

impl Step {
    pub(crate) fn new(gpu: &'static Gpu, seed: u64) -> Self {
        let layout = Layout::channels_last(&[6, CHANNELS, 20, 21]).unwrap();
        let input = |arg| gpu.upload(&ordinary(arg, &layout, seed)).unwrap();
        Self {
            inputs: [Arg::X, Arg::Residual, Arg::Dy].map(input),
            outputs: [(); 3].map(|()| gpu.zeros(layout.span()).unwrap()),
            affine: gpu.upload(&[0.5; CHANNELS]).unwrap(),
            results: [1, 1, 1, 4].map(|arrays| gpu.zeros(arrays * CHANNELS).unwrap()),
            attachment: gpu.zeros(1 << 20).unwrap(),
            batches: gpu.zeros(1).unwrap(),
            layout,
        }
    }

    pub(crate) fn run(&mut self, context: &Context, stream: Stream) -> Result<()> {
        let Self {
            layout, inputs, outputs: [y, dx, dresidual], affine, attachment, batches, ..
        } = self;
        let [mean, variance, dscale, saved] = &mut self.results;
        let [x, residual, dy] = inputs.each_ref().map(|input| View::new(input, layout).unwrap());
        let mut tag = Tag::NONE;
        let forward = Op::forward(x, ViewMut::new(&mut *y, layout)?)
            .update(Running::new(mean, variance).batches(batches).momentum(Momentum::Cumulative))
            .save(SavedMut::lent_with_attachment(&mut *saved, &mut *attachment, &mut tag))
            .residual(residual)
            .shift(&*affine);
        context.run(forward.scale(&*affine).activation(Activation::Relu).stream(stream))?;
        // On the emulator's second GPU, cuDNN has no kernel that leaves an attachment.
        assert!(tag != Tag::NONE || x.device() != Device::Cuda(0));
        let backward =
            Op::backward(x, dy, SavedRef::lent_with_attachment(&*saved, &*attachment, tag))
                .output(View::new(&*y, layout)?)
                .dx(ViewMut::new(dx, layout)?)
                .dresidual(ViewMut::new(dresidual, layout)?)
                .dscale(dscale);
        context.run(backward.scale(&*affine).activation(Activation::Relu).stream(stream))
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
