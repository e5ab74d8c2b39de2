"""Random ONNX models, compiled and compared with ONNX Runtime with its optimisations off.

    python -m tests.bridges.onnx_differential --cases 20000 --seed 1

A case is one model on one draw of values. A model is mostly one node, and runs on up to 4 draws.
ONNX's reference evaluator stands in for ONNX Runtime where an operator is too new for it.
Each model is imported again with some of its sizes symbolic, and that graph runs the first draw.
"""

# values      arrays with edge values, in any layout
# drawing     what a recipe draws with, and the model that is made of its draws
# operators   a recipe for each operator, with its tolerance
# opening     the same model with symbolic sizes
# tolerances  how near a result must be
# departures  where ONNX Runtime is known to be wrong, and what judges in its place
# judging     runs one model on both sides
