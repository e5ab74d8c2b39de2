"""The jobs whose model is an ONNX file: changing sizes, generating text and control flow.

The last ones are quantised versions of the first.
"""

from functools import partial

import numpy as np

from benchmarks.serving import files, quantising
from benchmarks.serving.generation import generation
from benchmarks.serving.job import Job, rotation
from benchmarks.serving.runtimes import LOADERS

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_SENTENCES = [(batch, length) for length in (24, 7, 61, 13, 128, 40) for batch in (1, 4, 2)]
_IMAGES = [(224, 224), (160, 160), (256, 320), (299, 299)]
_SMOLLM2_CACHE = 30, 3, 64  # layers, heads, and the size of a head


def _normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _sentences(batch, length):
    """Each sentence after the first is a little shorter, and padded."""
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _image(height, width):
    return {"pixel_values": _normal(1, 3, height, width)}


def _sequence(length):
    return {"x": _normal(length, 1, files.LSTM_FEATURES)}


def _steps(count):
    return {"steps": np.array(count), "x": _normal(1, files.LOOP_WIDTH)}


def _phonemes(count):
    """The scales are of noise, length and noise in durations. With no noise, results repeat."""
    ids = np.zeros((1, 2 * count + 1), np.int64)  # the voice expects a 0 between phonemes
    ids[0, 1::2] = np.random.default_rng(count).integers(14, 60, count)
    scales = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}


def _generating(name, repository, *cache):
    model, whole = partial(files.decoder, repository), partial(generation, *cache)
    return Job(f"generating, {name}", LOADERS, model, whole, partial(whole, new_tokens=1))


def _generating_in_4_bits(name, accuracy_level):
    whole = partial(generation, *_SMOLLM2_CACHE, is_forced=True)
    return Job(
        f"generating, SmolLM2-135M, {name}",
        LOADERS,
        partial(files.smollm2_4bit, accuracy_level),
        whole,
        partial(whole, new_tokens=1),
        float_model=partial(files.decoder, files.SMOLLM2),
    )


def _minilm(file):
    return partial(files.downloaded, "Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")


def _fixed(name, model, make_inputs, *size):
    file = partial(files.fixed, f"{name}-fixed".lower(), model, make_inputs(*size))
    title = f"{name}, fixed at {'x'.join(map(str, size))}"
    return Job(title, LOADERS, file, rotation(make_inputs, [size]))


JOBS = [
    _fixed("ResNet-50", files.resnet, _image, 224, 224),
    _fixed("MiniLM", _minilm("model"), _sentences, 1, 128),
    Job("MiniLM at 18 sizes", LOADERS, _minilm("model"), rotation(_sentences, _SENTENCES)),
    Job("ResNet-50 at 4 sizes", LOADERS, files.resnet, rotation(_image, _IMAGES)),
    _generating("DistilGPT-2", "distilbert/distilgpt2", 6, 12, 64),
    _generating("SmolLM2-135M", files.SMOLLM2, *_SMOLLM2_CACHE),
    Job("LSTM at 4 lengths", LOADERS, files.lstm, rotation(_sequence, [[32], [5], [250], [100]])),
    Job("Loop of 1,000 steps", LOADERS, files.loop, rotation(_steps, [[1000]])),
    Job(
        "Piper speech at 3 lengths",
        LOADERS,
        partial(files.downloaded, "rhasspy/piper-voices", _VOICE),
        rotation(_phonemes, [[20], [9], [45]]),
        tolerance=2e-3,
    ),
    Job(
        "MiniLM at 18 sizes, int8",
        LOADERS,
        _minilm("model_quantized"),
        rotation(_sentences, _SENTENCES),
        float_model=_minilm("model"),
    ),
    Job(
        "ResNet-50 at 224x224, int8",
        LOADERS,
        files.resnet_int8,
        rotation(quantising.image, [[0]]),
        float_model=files.resnet,
    ),
    _generating_in_4_bits("4-bit", None),
    _generating_in_4_bits("4-bit at accuracy level 4", 4),
]
