"""Generates text with SmolLM2-135M, from Python and then from C. The model compiles just once.

    python tutorials/export_decoder.py HuggingFaceTB/SmolLM2-135M-Instruct smol.onnx
    python tutorials/generate.py smol.onnx "A compiler is"

It needs `pip install ".[onnx]" huggingface_hub "tokenizers<1"`.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import loopwright as lw
from loopwright import graph as G

REPOSITORY, COUNT = "HuggingFaceTB/SmolLM2-135M-Instruct", 48
if len(sys.argv) != 3:
    sys.exit("usage: python tutorials/generate.py MODEL.onnx PROMPT")

# 1. Import the model for one text at a time. The lengths of the prompt and the cache stay symbolic.
decoder = lw.from_onnx(sys.argv[1], {"batch_size": 1})
caches = {name: x for name, x in decoder.inputs.items() if name.startswith("past_key_values.")}

# 2. Build on it, so that it goes from tokens to the next token. Shapes are made of sizes.
tokens = G.input("tokens", (1, "count"), "int64")
count, past = tokens.shape[1], next(iter(caches.values())).shape[2]
given = {
    "input_ids": tokens,
    "attention_mask": G.full((1, past + count), 1),
    "position_ids": G.reshape(G.arange(count) + past, (1, count)),
}
outputs = dict(zip(decoder.outputs, decoder.evaluate(given | caches), strict=True))
following = G.argmax(outputs.pop("logits")[0, -1])
graph = G.Graph([tokens, *caches.values()], {"following": following, **outputs}, name="step")

# 3. Compile it with the cache as its state. Each run then appends to that, in place.
step = graph.compile(state={"past_key_values.*": "present.*"}, progress=True)
print(step)

# 4. Give it the prompt, and then each token that it chooses.
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
prompt = tokenizer.encode(sys.argv[2]).ids
made, start = [], time.perf_counter()
for _ in range(COUNT):
    (token,) = step.run([np.array([made[-1:] or prompt])])
    made.append(int(token))
print(f"Python: {tokenizer.decode(prompt + made)!r}")
print(f"{COUNT / (time.perf_counter() - start):.0f} tokens a second")

# 5. Export it. In C the caller owns the buffers of the cache, which generate.c sets aside once.
_, heads, _, width = next(iter(caches.values())).shape
with tempfile.TemporaryDirectory() as folder:
    step.export_library(Path(folder, "libstep.so"))
    source = Path(__file__).absolute().with_suffix(".c")
    macros = f"-DCACHES={len(caches)}", f"-DROW={heads * width}", f"-DCOUNT={COUNT}"
    command = ["cc", source, *macros, "-I.", "./libstep.so", "-o", "generate"]
    subprocess.run(command, cwd=folder, check=True)
    printed = subprocess.check_output(["./generate", *map(str, prompt)], cwd=folder, text=True)
print(f"C: {tokenizer.decode(prompt + list(map(int, printed.split())))!r}")
