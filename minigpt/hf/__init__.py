"""Load models of the transformers library, and export ours to it. Start at importing.py or exporting.py.

A checkpoint here is a model's folder as transformers saves it. The library is imported only inside the
functions that use it, since that takes seconds.
"""

from minigpt.hf.exporting import export
from minigpt.hf.importing import load, tokenizer_of

__all__ = ["export", "load", "tokenizer_of"]
