"""The ONNX files of the jobs. Each is downloaded by name, or made once and kept under build/."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.serving import quantising

_FOLDER = Path(__file__).parents[2] / "build" / "serving"
LSTM_FEATURES, LOOP_WIDTH = 128, 64
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def downloaded(repository, file):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def decoder(name):
    return _kept(name.rpartition("/")[2], partial(_export_decoder, name))


def resnet():
    return _kept("resnet-50", _export_resnet)


def resnet_int8():
    return _kept("resnet-50-int8", lambda path: quantising.to_static_int8(resnet(), path))


def smollm2_4bit(accuracy_level=None):
    name = "smollm2-4bit" + (f"-level{accuracy_level}" if accuracy_level else "")
    return _kept(name, lambda path: quantising.to_4_bits(decoder(SMOLLM2), path, accuracy_level))


def fixed(name, model, inputs):
    """A copy of the file that `model` returns, with the shapes of the arrays in `inputs`."""

    def write(path):
        import onnx

        proto = onnx.load(model())
        for value in proto.graph.input:
            dims = value.type.tensor_type.shape.dim
            for dim, size in zip(dims, inputs[value.name].shape, strict=True):
                dim.dim_value = size
        del proto.graph.value_info[:]
        onnx.save(proto, path)

    return _kept(name, write)


def lstm(hidden=256):
    text = f"""
        lstm (float[length, 1, {LSTM_FEATURES}] x) => (float[length, 1, 1, {hidden}] y) {{
            y = LSTM <hidden_size = {hidden}> (x, w, r, b)
        }}"""
    gates = 4 * hidden
    shapes = {"w": (1, gates, LSTM_FEATURES), "r": (1, gates, hidden), "b": (1, 2 * gates)}
    return _kept("lstm", partial(_write, text, shapes))


def loop():
    """The number of steps is an input, so that nobody can unroll them."""
    state = f"float[1, {LOOP_WIDTH}]"
    text = f"""
        loop (int64 steps, {state} x) => ({state} y) <bool always = {{1}}> {{
            y = Loop (steps, always, x) <
                body = step (int64 n, bool go, {state} old) => (bool again, {state} new) {{
                    again = Identity (go)
                    product = MatMul (old, w)
                    total = Add (product, x)
                    new = Tanh (total)
                }}>
        }}"""
    return _kept("loop", partial(_write, text, {"w": (LOOP_WIDTH, LOOP_WIDTH)}))


def weight_bytes(path):
    """The size of a model's weights as its file stores them, scales and float tensors included."""
    import onnx

    return sum(onnx.numpy_helper.to_array(x).nbytes for x in onnx.load(path).graph.initializer)


def _kept(name, write):
    if not (path := _FOLDER / f"{name}.onnx").exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        write(unfinished := path.with_suffix(".unfinished.onnx"))
        unfinished.replace(path)
    return path


def _write(text, shapes, path):
    """Saves a graph in ONNX's text form, with random weights of `shapes`."""
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)


def _export_decoder(name, path):
    from tutorials.export_decoder import export

    export(name, path)


def _export_resnet(path):
    import torch
    from transformers import AutoModelForImageClassification

    torch.onnx.export(
        AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval(),
        (torch.zeros(2, 3, 224, 256),),
        path,
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
        external_data=False,
        verbose=False,
    )
