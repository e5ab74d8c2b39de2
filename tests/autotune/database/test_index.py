import json
from pathlib import Path

import pytest

import loopwright as lw
from loopwright import ops, te
from loopwright.autotune.database import records
from loopwright.autotune.database.records import Log

ROWS = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "stored" / "log_v1.jsonl").read_text().splitlines()
]
WORKLOADS = sorted({row["workload"] for row in ROWS})


def written(path, rows, start="", end="\n", **style):
    path.write_bytes((start + end.join(json.dumps(x, **style) for x in rows)).encode())
    return Log(path)


@pytest.mark.parametrize(
    "form",
    [
        {"separators": (",", ":")},
        {"sort_keys": True},
        {"start": "\ufeff", "end": "\r\n"},
        {"start": "\n", "end": "\r\r  "},
    ],
)
def test_a_workload_has_the_records_that_the_whole_log_has_for_it(tmp_path, form):
    log, everything = written(tmp_path / "log", ROWS, **form), written(tmp_path / "a", ROWS).read()
    assert len(everything) == len(ROWS) and len(WORKLOADS) > 1
    for workload in [*WORKLOADS, "absent"]:
        assert log.read(workload) == [x for x in everything if x.task.workload == workload]


def test_a_log_is_indexed_again_when_it_changes(tmp_path):
    log, workload = written(tmp_path / "log", ROWS), WORKLOADS[0]
    own = log.read(workload)
    log.append(own[0])
    assert log.read(workload) == [*own, own[0]]
    log.rewrite(lambda old: old[::-1])
    assert log.read(workload) == [own[0], *own[::-1]]
    log.path.unlink()
    assert log.read(workload) == []


def test_damaged_lines_that_may_be_the_workloads_are_reported_by_number(tmp_path):
    line = json.dumps(ROWS[0])
    (path := tmp_path / "log").write_text(f"{line}\n\n{line[:100]}\n{line[:10]}\n")
    with pytest.warns(UserWarning, match="line 3: skipped, as it is damaged. .* for line 4"):
        assert len(Log(path).read(ROWS[0]["workload"])) == 1


def test_compiling_decodes_no_record_of_another_program(tmp_path, monkeypatch):
    log, decoded = written(tmp_path / "log", ROWS), []
    monkeypatch.setattr(records, "_decode", decoded.append)
    A = te.placeholder((8,))
    assert lw.compile([A, ops.relu(A)], log=log.path).origin == "model"
    assert decoded == []
