"""What each step trains on. A batch follows from the seed and the step alone, so a run resumes exactly."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minigpt.data import Corpus, sampler
from minigpt.data.copying import Drill, add_repeats
from minigpt.model.loss import IGNORE
from minigpt.settings import Settings
from minigpt.training.length_warmup import piece_length


class Batch(NamedTuple):
    inputs: Tensor  # [sequences, tokens]
    targets: Tensor  # the same shape
    piece: int  # Attention stays within pieces of this many tokens. After the warm-up, that is all of them.


class Batches:
    """A run's samples are numbered. Each is a task's example, a copying drill, or a window of text."""

    def __init__(self, settings: Settings, corpus: Corpus) -> None:
        self.settings = settings
        self.corpus = corpus
        if settings.copy_drill:
            self.drill = Drill(corpus.train.tokens, corpus.tokenizer.vocab_size, corpus.tokenizer.start_id)

    def at(self, step: int, samples: range) -> Batch:
        """Return these samples of the step."""
        tokens, is_scored = map(torch.from_numpy, self._sequences(step, samples))
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        # Where the next document starts, a model with an end token of its own must learn to say that one.
        tokenizer = self.corpus.tokenizer
        targets = targets.masked_fill(targets == tokenizer.start_id, tokenizer.end_id)
        piece = piece_length(self.settings, step)
        if self.settings.start_token == "on":
            inputs[:, ::piece] = tokenizer.start_id  # The targets are a copy, and stay as they are.
        return Batch(inputs, targets.where(is_scored, IGNORE), piece)

    def _sequences(self, step: int, samples: range) -> tuple[np.ndarray, ...]:
        """Return the tokens [sequences, length + 1], and which targets count [sequences, length]."""
        s, corpus = self.settings, self.corpus
        if corpus.task:
            return corpus.task.examples(s.context, s.seed, samples, held_out=False)
        generators = (np.random.default_rng([s.seed, sample]) for sample in samples)
        if step <= s.copy_drill:
            drills = [
                self.drill.rows(random, s.context, step / s.copy_drill, step % 2 == 1)
                for random in generators
            ]
            return tuple(map(np.concatenate, zip(*drills, strict=True)))

        tokens = sampler.batch(corpus.train.tokens, s.context, s.seed, samples)
        share = s.repeats
        if s.final_repeats is not None:
            share += (s.final_repeats - s.repeats) * step / s.steps
        if share:
            for row, random in zip(tokens, generators, strict=True):
                if random.random() < share:
                    add_repeats(row, corpus.train.tokens, random, s.near_repeats)
        return tokens, np.ones((len(tokens), s.context), bool)
