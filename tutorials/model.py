"""Runs a pretrained model from Python, and then from C with no Python at all.

The model is MiniLM, which turns a sentence into a vector: sentences that mean the same point the
same way. It needs `pip install ".[onnx]" huggingface_hub "tokenizers<1"`, and downloads 90 MB.

    python tutorials/model.py [seconds of tuning]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import loopwright as lw
from loopwright import graph as G

REPOSITORY, LENGTH = "Xenova/all-MiniLM-L6-v2", 32
SENTENCES = [
    "The compiler makes the loops run fast.",
    "Good code generation speeds up a program.",
    "She planted tomatoes behind the house.",
]

# 1. Import the model. Its batch size and length would stay symbolic, but here we fix them.
names = ("input_ids", "attention_mask", "token_type_ids")
path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
encoder = lw.from_onnx(path, dict.fromkeys(names, (1, LENGTH)))

# 2. Build on it. The encoder gives a vector for each token, and we want their mean, of length 1.
tokens = G.input("tokens", (1, LENGTH), "int64")
mask = G.cast(G.not_equal(tokens, 0), "int64")  # token 0 is padding
(states,) = encoder.evaluate([tokens, mask, np.zeros((1, LENGTH), "int64")])
total = G.sum(states * mask[..., None], (0, 1))
graph = G.Graph([tokens], {"embedding": total * G.rsqrt(G.sum(total * total))}, name="embed")

# 3. Compile it. Tuning is optional, and its results are kept for later runs.
if len(sys.argv) > 1:
    print(graph.tune(seconds=float(sys.argv[1])))
embed = graph.compile(progress=True)
print(embed)

# 4. Run it, and see where the time goes.
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_truncation(LENGTH)
tokenizer.enable_padding(length=LENGTH)
ids = [np.array([tokenizer.encode(sentence).ids]) for sentence in SENTENCES]
vectors = [embed.run({"tokens": x})[0] for x in ids]
print(embed.profile({"tokens": ids[0]}))
for sentence, vector in zip(SENTENCES, vectors, strict=True):
    print(f"Python: {vector @ vectors[0]:5.2f}  {sentence}")

# 5. Export one library with the weights inside, and call it from model.c.
with tempfile.TemporaryDirectory() as folder:
    embed.export_library(Path(folder, "libembed.so"))
    source = Path(__file__).absolute().with_suffix(".c")
    subprocess.run(["cc", source, "-I.", "./libembed.so", "-o", "similar"], cwd=folder, check=True)
    text = "\n".join(" ".join(map(str, x[0])) for x in ids)
    sys.stdout.flush()
    subprocess.run(["./similar"], cwd=folder, input=text, text=True, check=True)
