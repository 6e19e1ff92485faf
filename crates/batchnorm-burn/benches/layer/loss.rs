//! A loss whose gradient is made beforehand.
//!
//! In a network, the next layer hands a batch norm its gradient. Calling `backward` on the layer's
//! own output would instead time burn filling a tensor of that size with ones.

use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, Flex, backend_extension};
use burn::tensor::{Device, Tensor};

/// One number, whose gradient with respect to `y` is `dy`.
pub(crate) fn with_gradient(y: Tensor<4>, dy: Tensor<4>) -> Tensor<1> {
    let value = Tensor::<1>::zeros([1], &Device::flex().autodiff()).into_dispatch();
    Tensor::from_dispatch(Dispatch::loss(value, y.into_dispatch(), dy.into_dispatch()))
}

#[backend_extension(Autodiff, Flex)]
trait Loss: Backend {
    fn loss(
        value: FloatTensor<Self>,
        _y: FloatTensor<Self>,
        _dy: FloatTensor<Self>,
    ) -> FloatTensor<Self> {
        value
    }
}

impl Loss for Flex {}

impl<C: CheckpointStrategy> Loss for Autodiff<Flex, C> {
    fn loss(
        value: FloatTensor<Self>,
        y: FloatTensor<Self>,
        dy: FloatTensor<Self>,
    ) -> FloatTensor<Self> {
        match Step.prepare::<C>([y.node()]).compute_bound().stateful() {
            OpsKind::Tracked(step) => step.finish(dy.into_primitive(), value.into_primitive()),
            OpsKind::UnTracked(_) => panic!("y has no gradient"),
        }
    }
}

#[derive(Debug)]
struct Step;

impl Backward<Flex, 1> for Step {
    type State = FloatTensor<Flex>;

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        if let [Some(y)] = ops.parents {
            grads.register::<Flex>(y.id, ops.state);
        }
    }
}
