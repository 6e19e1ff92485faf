"""Trains for one step with an installed `batchnorm`, and compares that with PyTorch's own layer."""

import copy
import importlib.metadata
import sys
from pathlib import Path


def main() -> None:
    # PyTorch is the one declared dependency, so what the tests install beside it is hidden.
    sys.modules.update(dict.fromkeys(["numpy", "onnx", "timm", "torchvision"]))  # type: ignore[arg-type]
    import batchnorm.torch
    import torch
    from torch import nn

    assert Path(batchnorm.__file__).is_relative_to(sys.prefix), batchnorm.__file__
    files = {file.name for file in importlib.metadata.files("batchnorm") or []}
    assert {"LICENSE-APACHE", "LICENSE-MIT", "py.typed", "_native.pyi"} <= files, files

    torch.manual_seed(0)
    stock = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    ours = batchnorm.torch.convert(copy.deepcopy(stock), fuse=True)
    x = torch.randn(4, 3, 16, 16)
    assert batchnorm.torch.summary(ours, x)[0][1:3] == (("relu",), "native")
    assert "batchnorm" in torch.compiler.list_backends()
    for model in stock, ours:
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    print(f"batchnorm {importlib.metadata.version('batchnorm')} trains as PyTorch does")


if __name__ == "__main__":
    main()
