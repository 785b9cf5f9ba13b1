"""The Hugging Face format. Llama and its near kin are read and written without `transformers`."""

from minigpt.hf.exporting import export
from minigpt.hf.importing import load, origin_of, tokenizer_of

__all__ = ["export", "load", "origin_of", "tokenizer_of"]
