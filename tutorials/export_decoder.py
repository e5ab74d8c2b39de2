"""Exports a causal language model from the Hugging Face hub to ONNX, with its key-value cache.

    python tutorials/export_decoder.py distilbert/distilgpt2 decoder.onnx

It needs `pip install torch transformers onnxscript`. The names are those that Optimum uses:

    in    input_ids, position_ids                          [batch, length]
          attention_mask                                   [batch, past + length]
          past_key_values.N.key, past_key_values.N.value   [batch, heads, past, head size]
    out   logits                                           [batch, length, vocabulary]
          present.N.key, present.N.value                   [batch, heads, past + length, head size]

Give the prompt with a past of 0, and then one token at a time with each `present` as the past.
"""

import inspect
import sys

import torch
from transformers import AutoModelForCausalLM, DynamicCache


class Decoder(torch.nn.Module):
    """Takes and returns the cache as a flat list of tensors, since ONNX has no cache object."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        # Newer versions of transformers have renamed the argument.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self.keyword = "cache" if renamed else "past_key_values"

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True) if past else None)
        result = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            use_cache=True,
            **{self.keyword: cache},
        )
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


@torch.no_grad()
def export(name, path):
    decoder = Decoder(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).eval()

    def tokens(start, stop):
        positions = torch.arange(start, stop).repeat(2, 1)
        return positions + 1, torch.ones(2, stop, dtype=torch.int64), positions

    # The sizes of the example differ and exceed 1, or the exporter would take them for constants.
    _, *past = decoder(*tokens(0, 5), [])
    new, total = ({0: "batch_size", 1: x} for x in ("sequence_length", "total_sequence_length"))
    cached = {0: "batch_size", 2: "past_sequence_length"}
    parts = [f"{n}.{part}" for n in range(len(past) // 2) for part in ("key", "value")]
    torch.onnx.export(
        decoder,
        (*tokens(5, 8), past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{x}" for x in parts],
        output_names=["logits"] + [f"present.{x}" for x in parts],
        dynamic_shapes=(new, total, new, [cached] * len(past)),
        external_data=sum(x.nbytes for x in decoder.parameters()) > 2**30,  # a file holds 2 GB
        verbose=False,
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: python tutorials/export_decoder.py MODEL_NAME OUTPUT.onnx")
    export(*sys.argv[1:])
