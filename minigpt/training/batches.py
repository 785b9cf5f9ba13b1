"""What each step trains on. Like the sampler's, a batch follows from the seed and the step alone."""

import numpy as np
import torch
from torch import Tensor

from minigpt.data import Corpus, sampler
from minigpt.data.copying import Drill, add_repeats
from minigpt.model.loss import IGNORE
from minigpt.settings import Settings


class Batches:
    def __init__(self, s: Settings, corpus: Corpus) -> None:
        self.s, self.task, self.tokens = s, corpus.task, corpus.train.tokens
        tokenizer = corpus.tokenizer
        self.start_id, self.end_id = tokenizer.start_id, tokenizer.end_id
        self.drill = Drill(self.tokens, tokenizer.vocab_size, tokenizer.start_id) if s.copy_drill else None

    def at(self, step: int, samples: range) -> tuple[Tensor, Tensor]:
        """The inputs and the targets of some of the step's samples."""
        tokens, scored = map(torch.from_numpy, self._rows(step, samples))
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        # Where the next document starts, a model with an end token of its own must learn to say that one.
        targets = targets.masked_fill(targets == self.start_id, self.end_id)
        return inputs, targets.where(scored, IGNORE)

    def _rows(self, step: int, samples: range) -> tuple[np.ndarray, np.ndarray]:
        s = self.s
        if self.task:
            return self.task.examples(s.context, s.seed, samples, held_out=False)
        generators = (np.random.default_rng([s.seed, sample]) for sample in samples)
        if self.drill and step <= s.copy_drill:
            drilled = (
                self.drill.rows(random, s.context, step / s.copy_drill, step % 2 == 1)
                for random in generators
            )
            tokens, scored = map(np.concatenate, zip(*drilled, strict=True))
            return tokens, scored
        tokens = sampler.batch(self.tokens, s.context, s.seed, samples)
        final = s.repeats if s.final_repeats is None else s.final_repeats
        share = s.repeats + (final - s.repeats) * step / s.steps
        for row, random in zip(tokens, generators if share else (), strict=False):
            if random.random() < share:
                add_repeats(row, self.tokens, random, s.near_repeats)
        return tokens, np.ones((len(tokens), s.context), bool)
