import re
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from loopwright.cli import main
from tests.bridges.onnx_support import parsed, random

TUTORIAL = Path(__file__).parents[2] / "tutorials" / "model.py"
X = random(2, 3)
Y = np.maximum(X + np.float32([1, 0, -1]), 0)
MODELS = {
    "m": """g (float[n, 3] x) => (float[n, 3] y) <float[3] b = {1, 0, -1}> {
        t = Add(x, b)
        y = Relu(t)
    }""",
    "nonzero": "g (float[2, 3] x) => (int64[2, k] y) { y = NonZero(x) }",
    "noise": "g (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }",
    "sequence": "g (seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }",
    "half": "g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in MODELS.items():
        onnx.save(parsed(text), f"{name}.onnx")
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:30])
    np.save("x.npy", X)
    np.save("double.npy", X.astype(np.float64))
    np.save("text.npy", X.astype(str))
    Path("header.npy").write_bytes(Path("x.npy").read_bytes().replace(b"(2, 3)", b"((2, 3"))
    with zipfile.ZipFile("other.npz", "w") as archive:
        archive.writestr("x", "no array")
    np.savez_compressed("torn.npz", x=np.arange(600.0))
    whole = Path("torn.npz").read_bytes()
    Path("torn.npz").write_bytes(whole[:60] + b"\xff" * 10 + whole[70:])


@pytest.fixture
def loopwright(monkeypatch, capsys):
    """Runs a command in this process, and gives its error or else what it printed."""
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # `main` replaces it

    def run(line):
        monkeypatch.setattr(sys, "argv", ["loopwright", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr().out
        return stop.value.code or printed

    return run


def saved(name="y"):
    with np.load("out.npz") as archive:
        return archive[name]


def test_a_compiled_model_runs_from_the_command_and_from_c(loopwright):
    printed = loopwright("compile m.onnx -o libnet.so --shape x=2x3 --svg net.svg")
    assert "wrote libnet.so and libnet.h, with the function net" in printed
    assert "<svg" in Path("net.svg").read_text()
    assert "y: float32[2, 3]" in loopwright("run libnet.so -i x=x.npy -o out.npz")
    np.testing.assert_array_equal(saved(), Y, strict=True)
    Path("main.c").write_text(
        '#include "libnet.h"\n'
        "int main(void) {\n"
        "  float x[6] = {1, 2, 3, 4, -5, 6}, y[6];\n"
        "  return net(x, y) != LOOPWRIGHT_OK || y[0] != 2 || y[4] != 0 || y[5] != 5;\n"
        "}\n"
    )
    subprocess.run(["cc", "main.c", "./libnet.so", "-o", "main"], check=True)
    subprocess.run(["./main"], check=True)


def test_a_model_takes_its_shapes_from_its_inputs(loopwright):
    assert "add, maximum: float32[2, 3]" in loopwright("run m.onnx -i x=x.npy -o out.npz --profile")
    np.testing.assert_array_equal(saved(), Y, strict=True)


def test_a_library_with_a_symbolic_size_runs_at_any(loopwright):
    assert "wrote libnet.so" in loopwright("compile m.onnx -o libnet.so")
    assert "y: float32[2, 3]" in loopwright("run libnet.so -i x=x.npy -o out.npz")
    np.testing.assert_array_equal(saved(), Y, strict=True)
    assert "y: float32[7, 3]" in loopwright("run libnet.so --shape n=7")
    assert "y: float32[0, 3]" in loopwright("run libnet.so --shape x=0,3")
    assert "as in --shape n=8" in loopwright("run libnet.so")
    assert "no input or size 'm'. There is: x, n." in loopwright("run libnet.so --shape m=7")
    assert "(n, 3), so it cannot have (2, 4)" in loopwright("run libnet.so --shape x=2,4")


def test_a_dimension_is_fixed_by_its_name(loopwright):
    assert "y: float32[2, 3]" in loopwright("run m.onnx --shape n=2")


def test_a_model_whose_shapes_depend_on_its_data_runs(loopwright):
    assert "y: int64[2, 6]" in loopwright("run nonzero.onnx -o out.npz --profile")
    np.testing.assert_array_equal(saved(), np.nonzero(X))
    assert "wrote libnet.so" in loopwright("compile nonzero.onnx -o libnet.so")
    np.save("y.npy", Y)
    assert "y: int64" in loopwright("run libnet.so -i x=y.npy -o out.npz")
    np.testing.assert_array_equal(saved(), np.nonzero(Y))


def test_odd_paths_are_taken_as_they_are(loopwright):
    np.savez("rate=1.npz", x=X)
    Path("m.onnx").rename("m.so.onnx")
    assert "y: float32[2, 3]" in loopwright("run m.so.onnx -i rate=1.npz -o out.npz")
    np.testing.assert_array_equal(saved(), Y)


def test_a_saved_bfloat16_output_can_be_an_input(loopwright):
    loopwright("run half.onnx -o out.npz")
    np.save("half.npy", first := saved())
    assert "y: bfloat16[2]" in loopwright("run half.onnx -i x=half.npy -o out.npz")
    np.testing.assert_array_equal(saved().view(np.uint16), first.view(np.uint16) ^ 0x8000)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile sequence.onnx -o libn.so --tune 100", "cannot export sequence.onnx: the input x"),
        ("compile noise.onnx -o libn.so --tune 100", "runs in Python (standard_normal)"),
        ("compile m.onnx -o libn.so --shape n=2,3", "n is a dimension, so it takes an int"),
        ("compile m.onnx -o libn.so --shape y=2,3", "no input 'y'. The inputs are: x."),
        ("compile m.onnx -o libn.so --shape x=2,4", "cannot have the shape (2, 4)"),
        ("compile m.onnx -o libn.so --shape x=2,-3", "expected a shape such as"),
        ("compile m.onnx -o libn.so --shape x=2,3 --shape x=1,3", "two shapes"),
        ("compile m.onnx -o weights.bin --shape x=2,3", "name a file such as libmodel.so"),
        ("compile m.onnx -o no/libn.so", "there is no folder no"),
        ("compile m.onnx -o libint.so", "cannot be the name of a C function"),
        ("compile m.onnx -o libn.so --log no.jsonl", "there is no log"),
        ("compile cut.onnx -o libn.so", "truncated"),
        ("run m.onnx", "x has no fixed shape. Give --input, or else --shape, as in --shape n=8"),
        ("run sequence.onnx", "Run this model from Python"),
        ("run m.onnx -i x.npy", "say which input"),
        ("run m.onnx -i y=x.npy", "no input 'y'"),
        ("run m.onnx -i x=no.npy", "cannot read no.npy"),
        ("run m.onnx -i x=double.npy", "expected dtype float32, got float64"),
        ("run m.onnx -i x=text.npy", "not a .npy or .npz file"),
        ("run m.onnx -i x=header.npy", "not a .npy or .npz file"),
        ("run m.onnx -i other.npz", "not a .npy or .npz file"),
        ("run m.onnx -i torn.npz", "not a .npy or .npz file"),
        ("run m.onnx -i x=x.npy -o out.npy", "name a .npz file"),
        ("run m.onnx -i x=x.npy --log no.jsonl", "there is no log"),
        ("run m.onnx --shape x=9999999999999999,3", "no memory is left"),
        ("run libn.so --target cuda", "need the model, not a library"),
        ("run libn.a", "only a .so file"),
    ],
)
def test_a_mistake_is_a_clear_error_and_writes_nothing(loopwright, line, message):
    before = {x for x in Path().iterdir() if x.is_file()}
    assert message in loopwright(line).partition("error: ")[2]
    assert {x for x in Path().iterdir() if x.is_file()} == before


def test_the_tutorial_finds_the_similar_sentence_from_python_and_from_c():
    done = subprocess.run([sys.executable, TUTORIAL], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    from_python, from_c = (
        [float(x) for x in re.findall(rf"^{language}: +(\S+)", done.stdout, re.MULTILINE)]
        for language in ("Python", "C")
    )
    assert from_c == pytest.approx(from_python, abs=0.011)
    itself, similar, unrelated = from_python
    assert itself == 1
    assert similar > 0.4
    assert abs(unrelated) < 0.2
