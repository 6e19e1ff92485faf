"""`freeze` and `unfreeze`."""

import copy

import batchnorm.torch as bn
import pytest
from support import pair, residual, step
from torch.testing import assert_close


@pytest.mark.parametrize("convert", [lambda it: it, lambda it: bn.convert(it, fuse=True)])
@pytest.mark.parametrize("parameters", [True, False])
def test_frozen_layers_stay_frozen_through_train_and_copies(x, convert, parameters):
    ours, stock = pair(residual, lambda it: convert(bn.freeze(it, parameters=parameters)))
    ours = copy.deepcopy(ours).train()
    stock.bn.eval().requires_grad_(not parameters)
    assert ours.conv.training
    assert_close(step(ours, x), step(stock, x))
    assert_close(step(bn.unfreeze(ours), x), step(stock.train().requires_grad_(), x))


@pytest.mark.parametrize("parameters", [True, False])
def test_unfreeze_leaves_a_parameter_that_the_user_fixed(parameters):
    layer = pair(residual)[1].bn
    layer.bias.requires_grad_(False)
    bn.unfreeze(bn.freeze(bn.freeze(layer, parameters=parameters), parameters=False))
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (True, False)
