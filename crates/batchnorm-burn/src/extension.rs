//! The operation that burn dispatches to, and its place in the autodiff graph.
//!
//! burn has batch-norm operations, but only a backend's own crate can override them.

use batchnorm::Derivative;
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::autodiff::{NodeId, grads::Gradients};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, ExtensionType, Flex, backend_extension};

use crate::passes::{Kept, Layer, Options, Wanted};

/// An `Option`, in the form that burn can dispatch.
#[derive(ExtensionType)]
pub(crate) enum Residual<B: Backend> {
    Absent,
    Given(FloatTensor<B>),
}

impl<B: Backend> Residual<B> {
    fn into_option(self) -> Option<FloatTensor<B>> {
        match self {
            Self::Absent => None,
            Self::Given(tensor) => Some(tensor),
        }
    }
}

#[backend_extension(Autodiff, Flex)]
pub(crate) trait Normalize: Backend {
    /// Returns `y`, and the running mean and variance as they are afterwards.
    fn normalize(
        x: FloatTensor<Self>,
        #[extension_type] residual: Residual<Self>,
        scale: FloatTensor<Self>,
        shift: FloatTensor<Self>,
        mean: FloatTensor<Self>,
        variance: FloatTensor<Self>,
        options: Options,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);
}

impl Normalize for Flex {
    fn normalize(
        x: FloatTensor<Self>,
        residual: Residual<Self>,
        scale: FloatTensor<Self>,
        shift: FloatTensor<Self>,
        mean: FloatTensor<Self>,
        variance: FloatTensor<Self>,
        options: Options,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>) {
        let mut layer = Layer { scale, shift, mean, variance, options };
        (layer.forward(x, residual.into_option(), None), layer.mean, layer.variance)
    }
}

impl<C: CheckpointStrategy> Normalize for Autodiff<Flex, C> {
    fn normalize(
        x: FloatTensor<Self>,
        residual: Residual<Self>,
        scale: FloatTensor<Self>,
        shift: FloatTensor<Self>,
        mean: FloatTensor<Self>,
        variance: FloatTensor<Self>,
        options: Options,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>) {
        let residual = residual.into_option();
        // A step has a fixed number of parents. The mean, which has no gradient, fills the place.
        let parents = [&x, residual.as_ref().unwrap_or(&mean), &scale, &shift].map(|it| it.node());
        let [scale, shift, mean, variance] =
            [scale, shift, mean, variance].map(|it| it.into_primitive());
        let mut layer = Layer { scale, shift, mean, variance, options };

        let y = match Step.prepare::<C>(parents).compute_bound().stateful() {
            OpsKind::UnTracked(step) => {
                let residual = residual.map(|it| it.into_primitive());
                step.finish(layer.forward(x.into_primitive(), residual, None))
            }
            OpsKind::Tracked(mut step) => {
                let recomputes = options.activation.derivative() == Derivative::FromInput;
                let x_id = step.checkpoint(&x);
                let residual_id =
                    residual.as_ref().filter(|_| recomputes).map(|it| step.checkpoint(it));
                let (mut kept, residual) =
                    (Kept::default(), residual.map(|it| it.into_primitive()));
                let y = layer.forward(x.into_primitive(), residual, Some(&mut kept));
                step.finish(State { layer: layer.clone(), kept, x: x_id, residual: residual_id }, y)
            }
        };
        (y, FloatTensor::<Self>::new(layer.mean), FloatTensor::<Self>::new(layer.variance))
    }
}

/// Its parents are `x`, the residual, the scale and the shift.
#[derive(Debug)]
struct Step;

/// The large inputs are left to burn, which under gradient checkpointing computes them again.
#[derive(Clone, Debug)]
struct State {
    layer: Layer,
    kept: Kept,
    x: NodeId,
    residual: Option<NodeId>,
}

impl Backward<Flex, 4> for Step {
    type State = State;

    fn backward(self, ops: Ops<State, 4>, grads: &mut Gradients, checkpointer: &mut Checkpointer) {
        let State { layer, kept, x, residual } = ops.state;
        let x = checkpointer.retrieve_node_output(x);
        let residual = residual.map(|id| checkpointer.retrieve_node_output(id));
        let [dx, dresidual, dscale, dshift] = ops.parents.each_ref().map(Option::is_some);
        let wanted = Wanted { dx, dresidual, dscale, dshift };
        let gradients =
            layer.backward(x, residual, grads.consume::<Flex>(&ops.node), &kept, wanted);
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let Some((parent, gradient)) = parent.zip(gradient) {
                grads.register::<Flex>(parent.id, gradient);
            }
        }
    }
}
