"""Loopwright beside eager PyTorch and `torch.compile` on a GPU. Start reading at `rows.py`."""
