"""From a source of text to tokens that are mapped from disk. Importing this package does not import torch.

`corpus.py` runs the pipeline, and is the place to start reading. Its stages are:

1. Choose. `sources.py` says what --data names, with `folders.py` for files and `hub.py` for data sets.
2. Read. `formats.py` turns a file into documents, through `textfile.py`, `columns.py` and `delimited.py`.
   They are copied into a `Texts` of `texts.py`, and `gutenberg.py` takes the licence off a book.
3. Split. `splits.py` holds text out, and `overlap.py` finds the near copies that would leak.
4. Tokenise. `vocabularies.py` builds a tokenizer of `tokenizer.py`, and `encoder.py` runs it over the text.
5. Keep. `cache.py` stores the tokens, so that all this is done once.

Training then cuts its batches with `sampler.py` and `copying.py`. The tasks of `tasks.py` need no text.
"""

from minigpt.data.cache import TokenStore, find_store
from minigpt.data.corpus import Corpus, prepare, prepare_scored
from minigpt.data.sources import absolute_source
from minigpt.data.tokenizer import Tokenizer

__all__ = ["Corpus", "TokenStore", "Tokenizer", "absolute_source", "find_store", "prepare", "prepare_scored"]
