"""Makes some sizes of a drawn model symbolic. It still takes the values that were drawn for it."""

import copy
import math

import numpy as np
from onnx import TensorProto, defs, helper, numpy_helper

# The inputs that an exporter may compute with Shape.
SIZE_INPUTS = {
    "K", "ends", "image_shape", "output_shape", "pads", "repeats", "shape", "size", "sizes",
    "split", "starts",
}  # fmt: skip
MOST_ELEMENTS = 10**5


def opened(model, feed, rng):
    """Returns the new model, and the values of the inputs that it has gained.

    Equal extents share a name, or each has its own. Mostly only the first input has any.
    """
    model, odds, is_shared = copy.deepcopy(model), rng.choice([0.3, 0.6, 1]), rng.random() < 0.5
    gained = _sizes_from_shapes(model, rng)
    own = [x for x in model.graph.input if x.name not in gained]
    for x in model.graph.input:
        is_open = x.name in gained or x is own[0] or rng.random() < 0.5
        shape = (feed | gained)[x.name].shape
        for d, (dim, n) in enumerate(zip(x.type.tensor_type.shape.dim, shape, strict=True)):
            if is_open and rng.random() < odds:
                dim.dim_param = f"n{n}" if is_shared else f"{x.name}_{d}"
    return model, gained


def _sizes_from_shapes(model, rng):
    """Replaces some constant shapes by the Shape of a new input."""
    graph, gained, sizes = model.graph, {}, set()
    for node in graph.node:
        schema = defs.get_schema(node.op_type, model.opset_import[0].version, node.domain)
        pairs = zip(node.input, schema.inputs, strict=False)
        sizes |= {name for name, formal in pairs if formal.name in SIZE_INPUTS}
    for held in [x for x in graph.initializer if x.name in sizes]:
        array, name = numpy_helper.to_array(held), f"{held.name}_like"
        is_shape = array.dtype == np.int64 and array.ndim == 1 and (array >= 0).all()
        if is_shape and math.prod(array.clip(1).tolist()) < MOST_ELEMENTS and rng.random() < 0.6:
            gained[name] = np.zeros(array, np.float32)
            graph.input.append(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, array.tolist())
            )
            graph.node.insert(0, helper.make_node("Shape", [name], [held.name]))
            graph.initializer.remove(held)
    return gained
