"""Makes resnet18.safetensors: see README.md in this folder."""

from pathlib import Path

import skimage.data
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch.nn import functional

MODEL = "timm/resnet18.a1_in1k"
# Four tensors of 64 channels at half this size are as much as fits in a megabyte.
PIXELS = 56
BATCH = 32


def photograph() -> torch.Tensor:
    """The image as the model expects it: scaled by ImageNet's channel statistics."""
    image = torch.tensor(skimage.data.astronaut()).permute(2, 0, 1)[None] / 255
    image = functional.interpolate(image, size=PIXELS, mode="bicubic", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    normalised: torch.Tensor = (image - mean) / deviation
    return normalised


def main() -> None:
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    state = {key[4:]: value for key, value in weights.items() if key.startswith("bn1.")}
    layer = torch.nn.BatchNorm2d(len(state["weight"]))
    layer.load_state_dict(state)
    del state["num_batches_tracked"]

    sample = functional.conv2d(photograph(), weights["conv1.weight"], stride=2, padding=3)
    x = sample.repeat(BATCH, 1, 1, 1).requires_grad_()
    inference = layer.eval()(x).relu()
    y = layer.train()(x).relu()
    (y.square().sum() / 2).backward()

    # Every sample of the batch has the same results, so one is kept.
    results = {
        "x": sample,
        "inference": inference[:1],
        "y": y[:1],
        "dx": x.grad[:1],
        "dscale": layer.weight.grad,
        "dshift": layer.bias.grad,
        "updated_mean": layer.running_mean,
        "updated_variance": layer.running_var,
    }
    tensors = {key: value.detach().contiguous().clone() for key, value in (state | results).items()}
    save_file(tensors, Path(__file__).with_name("resnet18.safetensors"))


if __name__ == "__main__":
    main()
