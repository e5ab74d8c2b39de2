"""Runs the tutorials that export a decoder and generate text, on a tiny random model."""

import runpy
import sys

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support import ROOT


@pytest.mark.filterwarnings("ignore:::torch", "ignore::FutureWarning")  # of the exporter
def test_the_tutorials_generate_what_transformers_does(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "tutorials" / name), run_name="__main__")

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=49152,  # that of the tutorial's tokenizer
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.5,
        eos_token_id=None,
    )
    (model := LlamaForCausalLM(config)).save_pretrained(tmp_path)
    run("export_decoder.py", tmp_path, tmp_path / "tiny.onnx")
    names = run("generate.py", tmp_path / "tiny.onnx", "A compiler is")

    tokens = model.generate(torch.tensor([names["prompt"]]), max_new_tokens=48, do_sample=False)
    text, printed = names["tokenizer"].decode(tokens[0].tolist()), capsys.readouterr().out
    assert f"Python: {text!r}" in printed
    assert f"C: {text!r}" in printed
