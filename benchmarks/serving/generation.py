"""Greedy generation of text, by a model from `tutorials/export_decoder.py`."""

import numpy as np

PROMPT_TOKENS, NEW_TOKENS = 32, 48


def generation(layers, heads, head_size, new_tokens=NEW_TOKENS, is_forced=False):
    """A round that gives the prompt, and feeds back each chosen token with the cache.

    The prompt's call chooses the first token. The round returns the logits of every choice.
    With `is_forced`, fixed tokens take the place of the chosen ones. Contenders that round
    differently would soon choose different texts, whose logits cannot be compared.
    """
    names = [f"past_key_values.{n}.{part}" for n in range(layers) for part in ("key", "value")]
    prompt = np.random.default_rng(0).integers(100, 20000, (1, PROMPT_TOKENS))
    forced = np.random.default_rng(1).integers(100, 20000, (new_tokens, 1, 1))

    def play(run):
        tokens, chosen_from = prompt, []
        cache = [np.zeros((1, heads, 0, head_size), np.float32)] * len(names)
        for total in range(PROMPT_TOKENS, PROMPT_TOKENS + new_tokens):
            inputs = {
                "input_ids": tokens,
                "attention_mask": np.ones((1, total), np.int64),
                "position_ids": np.arange(total - tokens.shape[1], total)[None],
            }
            logits, *cache = run(inputs | dict(zip(names, cache, strict=True)))
            chosen_from.append(logits[:, -1])
            tokens = logits[:, -1:].argmax(-1)
            if is_forced:
                tokens = forced[total - PROMPT_TOKENS]
        return chosen_from

    return play
