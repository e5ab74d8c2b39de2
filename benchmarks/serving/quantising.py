"""Quantises ONNX files with ONNX Runtime's own tools, as their users would."""

import tempfile
from pathlib import Path

import numpy as np

IMAGE_SHAPE = (1, 3, 224, 224)
_CALIBRATION_IMAGES = 8
_BLOCK = 32


def image(seed):
    """A synthetic image of squares. Like a photograph, it has detail at several scales."""
    rng = np.random.default_rng(seed)
    *outer, height, width = IMAGE_SHAPE
    layers = (
        rng.standard_normal((*outer, height // n, width // n), np.float32).repeat(n, 2).repeat(n, 3)
        for n in (2, 8, 32, 56)
    )
    return {"pixel_values": sum(layers) / 2}


def to_static_int8(source, path):
    """Fixes the size of the image, and applies `quantize_static` with its defaults (QDQ)."""
    import onnx
    from onnxruntime import quantization
    from onnxruntime.tools import onnx_model_utils

    class Images(quantization.CalibrationDataReader):
        left = map(image, range(1, 1 + _CALIBRATION_IMAGES))  # the job runs image 0

        def get_next(self):
            return next(self.left, None)

    model = onnx.load(source)
    onnx_model_utils.make_input_shape_fixed(model.graph, "pixel_values", IMAGE_SHAPE)
    onnx_model_utils.fix_output_shapes(model)
    with tempfile.TemporaryDirectory() as folder:
        fixed, prepared = Path(folder, "fixed.onnx"), Path(folder, "prepared.onnx")
        onnx.save(model, fixed)
        quantization.quant_pre_process(fixed, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(prepared, path, Images())


def to_4_bits(source, path, accuracy_level=None):
    """At `accuracy_level` 4, a runtime may also round the activations to 8 bits."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(
        onnx.load(source), block_size=_BLOCK, accuracy_level=accuracy_level
    )
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))
