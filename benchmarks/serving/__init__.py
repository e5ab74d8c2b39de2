"""Models as a server runs them: loaded once, and then called at sizes that keep changing.

    python -m benchmarks --only serving --rows MiniLM LSTM --contenders Loopwright OpenVINO

`onnx_jobs.py` and `torch_jobs.py` list the rows. `race.py` runs each contender in a process of its
own (`worker.py`), checks the results, and times the contenders in turn.
"""
