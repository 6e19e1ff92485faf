"""PyTorch loads a layer that we saved, and a ResNet-18 that we folded gives the same logits.

Usage: pytorch.py PATH_OF_THE_FOLD_RESNET_EXAMPLE
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file


def check_saved_layer():
    # checkpoint.rs checks that this file is still what saving writes.
    layer = torch.nn.BatchNorm2d(4)
    layer.load_state_dict(load_file(Path(__file__).with_name("version1.safetensors")), strict=True)
    assert layer.weight.tolist() == [-0.75, -0.25, 0.25, 0.75]
    assert layer.bias.tolist() == [-1, -2, -3, -4]
    assert layer.running_mean.tolist() == [4, 5, 6, 7]
    assert layer.running_var.tolist() == [0.125, 0.5, 0.875, 1.25]
    assert layer.num_batches_tracked.item() == 12


def check_folded_resnet(example):
    try:
        checkpoint = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except LocalEntryNotFoundError as error:
        print(f"SKIPPED: folding ResNet-18, whose checkpoint cannot be downloaded: {error}")
        return
    stock = timm.create_model("resnet18").eval()
    stock.load_state_dict(load_file(checkpoint))

    folded = timm.create_model("resnet18").eval()
    for name, module in list(folded.named_modules()):
        if isinstance(module, torch.nn.BatchNorm2d):
            folded.set_submodule(name, torch.nn.Identity())
        elif isinstance(module, torch.nn.Conv2d):
            module.bias = torch.nn.Parameter(torch.empty(module.out_channels))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "folded.safetensors")
        subprocess.run([example, checkpoint, path], check=True)
        folded.load_state_dict(load_file(path), strict=True)

    images = torch.randn(4, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected, actual = stock(images), folded(images)
    print(
        f"Logits up to {expected.abs().max():.1f} differ by {(actual - expected).abs().max():.1e}"
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


if __name__ == "__main__":
    check_saved_layer()
    check_folded_resnet(sys.argv[1])
