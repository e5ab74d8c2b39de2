"""Whole models against ONNX Runtime, and `torch.compile` against eager PyTorch.

The models come from the Hugging Face hub, and those in PyTorch's format are exported once into the
cache folder. Each is measured in a process of its own, so that its peak memory is its own.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import loopwright as lw
from benchmarks import memory
from benchmarks.timing import median_seconds
from loopwright import cache

COLUMNS = [
    "model",
    "ONNX Runtime, ms",
    "untuned",
    "tuned",
    "error",
    "tuned error",
    "compile s",
    "peak MB",
    "kernels (distinct)",
    "arena / live",
]
TORCH_COLUMNS = ["model", "eager, ms", "compiled", "frozen", "first call s", "fallbacks"]

_RNG = np.random.default_rng(0)
_IMAGE = {"pixel_values": _RNG.standard_normal((1, 3, 224, 224), np.float32)}
_TEXT = {"input_ids": _RNG.integers(0, 20000, (1, 128)), "attention_mask": np.ones((1, 128), int)}
_SOUND = {"input_features": _RNG.standard_normal((1, 80, 3000), np.float32)}


def _pretrained(kind, name, **options):
    return lambda T: getattr(T, kind).from_pretrained(name, **options)


def _untrained(kind, **options):
    return lambda T: getattr(T, f"{kind}Model")(getattr(T, f"{kind}Config")(**options))


# What makes each model from the transformers package, and its inputs. The first two are tuned.
MODELS = {
    "ResNet-50": (_pretrained("AutoModelForImageClassification", "microsoft/resnet-50"), _IMAGE),
    "MiniLM-L6": (None, _TEXT | {"token_type_ids": np.zeros((1, 128), int)}),
    "DistilBERT": (_pretrained("AutoModel", "distilbert/distilbert-base-uncased"), _TEXT),
    "DistilGPT-2": (
        _pretrained("AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False),
        _TEXT,
    ),
    "DINOv2 small": (_pretrained("AutoModel", "facebook/dinov2-small"), _IMAGE),
    "Whisper tiny encoder": (
        lambda T: T.AutoModel.from_pretrained("openai/whisper-tiny").encoder,
        _SOUND,
    ),
    "ConvNeXt tiny, untrained": (_untrained("ConvNext"), _IMAGE),
    "MobileNetV2, untrained": (_untrained("MobileNetV2", tf_padding=False), _IMAGE),
    "EfficientNet-B0, untrained": (
        _untrained("EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280),
        _IMAGE,
    ),
    "Llama, 4 layers of 576, untrained": (
        _untrained(
            "Llama",
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=4,
            num_attention_heads=9,
            num_key_value_heads=3,
            use_cache=False,
        ),
        _TEXT,
    ),
}
_TUNED = 2


def rows(words, seconds, rounds):
    for n, name in enumerate(MODELS):
        if any(word in name for word in words):
            _in_a_process("export", name)
            yield json.loads(_in_a_process("measure", name, seconds * (n < _TUNED), rounds))


def _in_a_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.models", json.dumps(arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _path(name):
    if MODELS[name][0] is None:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return cache.folder() / "benchmark models" / f"{name}.onnx"


def export(name):
    if (path := _path(name)).exists():
        return
    import torch
    import transformers

    make, inputs = MODELS[name]
    torch.manual_seed(0)
    model, given = make(transformers), {key: torch.tensor(x) for key, x in inputs.items()}
    if "untrained" in name:  # or the activations fade to subnormal numbers, which are slow
        for norm in (x for x in model.modules() if isinstance(x, torch.nn.BatchNorm2d)):
            norm.reset_parameters()
            norm.momentum = None
        model.train()(**given)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(model.eval(), (), path, kwargs=given, input_names=list(given), verbose=False)


def measure(name, seconds, rounds):
    path, inputs = _path(name), MODELS[name][1]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(LOOPWRIGHT_CACHE_DIR=folder, LOOPWRIGHT_CACHE_MB="")  # an empty cache
        log, start = Path(folder, "log.jsonl"), time.perf_counter()
        graph = lw.from_onnx(path, {key: x.shape for key, x in inputs.items()})
        ours = {"untuned": graph.compile(log=log)}
        took = time.perf_counter() - start
        peak = memory.peak_kb() + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        kernels = len(ours["untuned"].kernels), len(ours["untuned"].profile(inputs, 1).rows)
        if seconds:
            graph.tune(seconds=seconds, log=log, inputs=inputs, progress=sys.stderr.isatty())
            ours["tuned"] = graph.compile(log=log)
    import onnxruntime

    from loopwright.autotune.analysis.machine import Machine

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = Machine.of("llvm").threads
    session = onnxruntime.InferenceSession(path, options)
    calls = {key: lambda x=x: x.run(inputs) for key, x in ours.items()}
    calls["peer"] = lambda: session.run(None, inputs)
    wanted, times = calls["peer"]()[0], median_seconds(calls, rounds)
    ratios = [f"{times['peer'] / times[key]:.2f}" for key in ours]
    errors = [
        f"{np.abs(calls[key]()[0] - wanted).max() / np.abs(wanted).max():.0e}" for key in ours
    ]
    first, blank = ours["untuned"], [""] * (2 - len(ours))
    row = [name, f"{times['peer'] * 1e3:.1f}", *ratios, *blank, *errors, *blank, f"{took:.0f}"]
    arena = f"{first.arena_bytes / first.peak_live_bytes:.2f}"
    print(json.dumps([*row, f"{peak / 1024:,.0f}", "{} ({})".format(*kernels), arena]))


def torch_rows(rounds):
    import torch
    import transformers

    from loopwright.bridges import torch as bridge

    def resnet(**options):
        return transformers.ResNetModel(transformers.ResNetConfig(**options))

    def encoder(width, heads):
        return torch.nn.TransformerEncoderLayer(
            width, heads, 4 * width, 0, "gelu", batch_first=True
        )

    basic = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    for name, model, shape in (
        ("ResNet-18", resnet(**basic), (1, 3, 224, 224)),
        ("ResNet-50", resnet(), (1, 3, 224, 224)),
        ("encoder layer, 128 x 384", encoder(384, 12), (1, 128, 384)),
        ("encoder layer, 4 x 256 x 768", encoder(768, 12), (4, 256, 768)),
    ):
        x, models = torch.randn(shape), {"eager": model.eval()}
        for key in ("compiled", "frozen"):
            options = {"freeze": key == "frozen"}
            models[key] = torch.compile(model, backend="loopwright", options=options, dynamic=False)
        with torch.no_grad():
            start = time.perf_counter()
            models["compiled"](x)
            took, wanted = time.perf_counter() - start, model(x)[0]
            for own in models.values():
                assert (own(x)[0] - wanted).abs().max() <= 1e-4 * wanted.abs().max()
            times = median_seconds({k: lambda f=f, x=x: f(x) for k, f in models.items()}, rounds)
        ratios = (f"{times['eager'] / times[key]:.2f}" for key in ("compiled", "frozen"))
        fallbacks = len(bridge.report().fallbacks)
        yield [name, f"{times['eager'] * 1e3:.1f}", *ratios, f"{took:.0f}", fallbacks]


if __name__ == "__main__":
    function, *arguments = json.loads(sys.argv[1])
    {"export": export, "measure": measure}[function](*arguments)
