"""The jobs for `torch.compile`. A step of training is the loss and its gradients."""

from functools import partial

from benchmarks.lazy import torch
from benchmarks.serving.job import Job, rotation

_SENTENCES = [(4, 24), (2, 61), (8, 13), (2, 128), (3, 40), (5, 7)]
_IMAGES = [(4, 96, 128), (2, 160, 144), (8, 72, 80), (2, 224, 224)]


def _encoder():
    torch.manual_seed(0)
    layer = partial(torch.nn.TransformerEncoderLayer, 384, 12, 1536, 0, "gelu", batch_first=True)
    return torch.nn.Sequential(layer(), layer(), torch.nn.Linear(384, 10))


def _convolutional():
    """With ReLU, rounding moves some inputs across 0, and gradients differ too much to check."""
    torch.manual_seed(0)
    nn = torch.nn

    def block(before, after, stride):
        convolution = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.SiLU())

    return nn.Sequential(
        block(3, 32, 2),
        block(32, 64, 2),
        block(64, 64, 1),
        block(64, 128, 2),
        block(128, 128, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(128, 10),
    )


def _load(backend, training, model, threads):
    torch.set_num_threads(threads)
    torch.set_grad_enabled(training)
    parameters = list(model.train(training).parameters())
    forward = torch.compile(model, backend=backend, dynamic=True) if backend else model

    def step(x):
        loss = (forward(x) - 1).square().mean()
        return [loss.detach(), *torch.autograd.grad(loss, parameters)]

    return step if training else lambda x: [forward(x)]


def _jobs(name, model, calls):
    backends = {"eager": None, "Inductor": "inductor", "Loopwright": "loopwright"}
    for mode, tolerance in (("inference", 1e-4), ("training", 1e-3)):
        loaders = {key: partial(_load, x, mode == "training") for key, x in backends.items()}
        yield Job(f"torch.compile, {name}, {mode}", loaders, model, calls, tolerance=tolerance)


def _sentences(batch, length):
    return torch.randn(batch, length, 384)


def _images(batch, height, width):
    return torch.randn(batch, 3, height, width)


JOBS = [
    *_jobs("encoder", _encoder, rotation(_sentences, _SENTENCES)),
    *_jobs("convolutions", _convolutional, rotation(_images, _IMAGES)),
]
