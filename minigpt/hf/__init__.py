"""To and from transformers, which is imported only where it is used, since that takes seconds."""

from minigpt.hf.exporting import export
from minigpt.hf.importing import load, tokenizer_of

__all__ = ["export", "load", "tokenizer_of"]
