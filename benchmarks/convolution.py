"""ResNet-18's forward and backward pass in float32 on the CPU, with and without Winograd's convolution.

python benchmarks/convolution.py
"""

from functools import partial

import torch
import torchvision
from timing import side_by_side

from farfield.training.winograd import use_winograd

images = torch.randn(32, 3, 96, 96).to(memory_format=torch.channels_last)


def step(network):
    network(images).sum().backward()


def build(name):
    network = torchvision.models.resnet18().to(memory_format=torch.channels_last)
    if name == "Winograd":
        use_winograd(network)
    return partial(step, network)


times = side_by_side({name: build(name) for name in ("PyTorch", "Winograd")}, 15)
for name, milliseconds in times.items():
    print(f"{name:10}{milliseconds:8.0f} ms{times['PyTorch'] / milliseconds:7.2f}×")
