"""Each tutorial is run by a test of its own area, which knows what it should print."""

from tests.support import ROOT

RUN_BY = {
    "test_the_tutorial_runs_through_to_its_c_program": ["matmul.py", "matmul.c"],
    "test_the_cmake_example_builds": [
        "deploy/CMakeLists.txt",
        "deploy/kernels.py",
        "deploy/main.c",
    ],
    "test_the_tutorial_finds_the_similar_sentence_from_python_and_from_c": ["model.py", "model.c"],
    "test_the_tutorials_generate_what_transformers_does": [
        "generate.py",
        "generate.c",
        "export_decoder.py",
    ],
    "test_the_tutorials_learn_the_digits_alike": ["digits.py", "digits_mpi.py"],
    "test_the_tutorial_tunes_a_gradient_and_trains_with_it": ["gradient.py"],
    "test_the_tutorial_tensorizes_and_calls_c": ["tensorize.py"],
    "test_the_tutorial_finds_the_parameters": ["likelihood.py"],
    "test_the_tutorial_runs": ["gpu.py"],
}


def test_each_tutorial_is_run_by_one_test():
    folder = ROOT / "tutorials"
    files = (x for x in folder.rglob("*") if x.suffix in (".py", ".c", ".txt"))
    listed = [name for names in RUN_BY.values() for name in names]
    assert sorted(listed) == sorted(str(x.relative_to(folder)) for x in files)

    sources = [path.read_text() for path in ROOT.glob("tests/**/test_*.py")]
    for test, (first, *_) in RUN_BY.items():
        homes = [source for source in sources if f"def {test}(" in source]
        assert len(homes) == 1, f"{test} is gone"
        assert first.partition("/")[0].removesuffix(".py") in homes[0]
