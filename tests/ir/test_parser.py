import numpy as np
import pytest

import loopwright as lw

TEXT = """\
def f.g(A.in: bfloat16[n, 2], scale: float64, B: out(int8[n]), W: const(bool[()]), *, n: index):
    assert 0 < n
    slot0 = workspace(n * 4, per_thread=True)
    for i.outer in parallel(n):
        with block():
            T = allocate(float32[n], slot0)
            T[0] = neg(1.0) * -inf + float32(int32(index(3))) if W[()] and not n < 2 else nan
        prefetch(A[i.outer + 8, 0])
        B[i.outer] = extern(int8, 'own', scale, library='/a.b/c.so') << bitcast(int8, uint8(200))
""".replace("A.in", "A").rstrip()


def test_text_parses_back():
    assert str(lw.ir.parse(TEXT)) == TEXT


def test_text_as_windows_saves_it():
    assert str(lw.ir.parse("\ufeff\r\n" + TEXT.replace("\n", "\r\n\r\n"))) == TEXT


def test_a_parsed_function_builds():
    text = """
        def fill(A: out(int32[n]), *, n: index):
            for i in vectorized(n):
                A[i] = int32(i * i)
    """
    a = np.zeros(11, "i4")
    lw.build(lw.ir.parse(text))(a)
    np.testing.assert_array_equal(a, np.arange(11) ** 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("parallel", "sideways", "line 4: .* a loop is one of range, parallel"),
        ("B[i.outer]", "T[i.outer]", "line 9: `T`: there is no such buffer"),
        ("n * 4", "n * 4.0", "line 3: .* operands of type index, float32"),
        ("uint8(200)", "uint8(300)", "300 does not fit in uint8"),
        ("T[0] =", "T[0] +=", "line 7: .* not a statement"),
        ("0 < n", "(0 < n", "line 2"),
        ("0 < n", "-" * 100_000 + "n", "nests too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.ir.parse(TEXT.replace(old, new))
