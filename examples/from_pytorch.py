"""Load timm's ResNet-18 into Gluon's resnet18_v1, and compare the outputs with PyTorch's.

It downloads 47 MB from Hugging Face, and needs: pip install huggingface_hub torch
"""

import mxinit

import mxnet as mx
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from mxnet.gluon.model_zoo import vision
from safetensors.torch import load_file
from torch.nn import functional

RENAME = {
    r"^conv1": "features.0",
    r"^bn1": "features.1",
    **{rf"^layer{stage}": f"features.{stage + 3}" for stage in range(1, 5)},
    r"\.conv1": ".body.0",
    r"\.bn1": ".body.1",
    r"\.conv2": ".body.3",
    r"\.bn2": ".body.4",
    r"^fc": "output",
}


def in_pytorch(weights, x):
    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        keys = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(weights[f"{norm}.{key}"] for key in keys))

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{place}" for stage in range(1, 5) for place in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        branch = layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        branch = layer(branch, f"{block}.conv2", f"{block}.bn2")
        if stride == 2:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + branch).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


file = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
images = np.random.RandomState(0).randn(2, 3, 224, 224).astype("float32")

net = vision.resnet18_v1()
net.initialize(mxinit.Pretrained(file, rename=RENAME))
logits = net(mx.nd.array(images)).asnumpy()

expected = in_pytorch(load_file(file), torch.from_numpy(images)).numpy()
print(f"The logits differ from PyTorch's by at most {np.abs(logits - expected).max():.1e}")
np.testing.assert_allclose(logits, expected, atol=1e-3)
