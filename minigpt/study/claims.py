"""The claims, each with its origin, its rule and what has been published. See docs/study.md."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from minigpt.runs.records import ReportedModel
from minigpt.study import rules
from minigpt.study.arms import Arm
from minigpt.study.evidence import Evidence
from minigpt.study.statistics import Part, overall

HAVIV = "Haviv et al., arXiv 2203.16634"
PRESS = "Press et al., arXiv 2108.12409"
CHEN = "Chen et al., arXiv 2306.15595"
PENG = "Peng et al., arXiv 2309.00071"
SU = "Su et al., arXiv 2104.09864"
BARBERO = "Barbero et al., arXiv 2410.06205"
VASWANI = "Vaswani et al., arXiv 1706.03762"
TUTORIALS = "Common in tutorials"
SECOND_HAND = " (numbers taken second-hand)"
EXTENDABLE = " It needs a RoPE model that copies, and whose unscaled perplexity rises by half at 4×."
TWO_BUDGETS = " It needs two budgets, and is inconclusive if over half of the gap closes between them."
ROLES = (
    "On task:roles, where a bag of words scores 50%, a model of {} stays near chance. It needs a budget "
    "on which another model solves the task."
)
DECODING = (
    "With 4× in the cache, a step takes over a quarter longer than under RoPE. Each model is timed in "
    "turns with itself without positions. The verdict is on this implementation."
)
FLAT_AT_2X = "On the same targets, perplexity at 2× is within 5% of that at 1×."
NAMES = {"ntk": "NTK-aware scaling", "yarn": "YaRN"}
ORIGINS = {
    "ntk": f"A post by bloc97, as told in {PENG}, where it fails at the full factor (Table 5)",
    "yarn": f"{PENG}, which tests perplexity untuned (Table 5), and recall only after a fine-tune",
}
EXTENDS = {
    "perplexity": "Untuned, perplexity at {}× is within 5% of that at 1×.",
    "recall": "Untuned, at {}× it copies a passage from near the window's start.",
}


class Claim(NamedTuple):
    id: int  # released, and never given to another subject
    name: str
    statement: str
    origin: str
    rule: str
    parts: Callable[[Evidence], list[Part]]
    published: str | None = None
    source: str | None = None


IDENTITIES = (
    Claim(
        1,
        "unmasked-attention",
        "Attention without positions or a mask ignores order.",
        VASWANI,
        "With a run's positions and mask removed, shuffling the input only shuffles the output.",
        rules.unmasked_attention,
        "A masked language model has perplexity 147.18 without positions, and 4.06 with learned ones.",
        f"{HAVIV}, Table 4{SECOND_HAND}",
    ),
    Claim(
        5,
        "offsets-and-norms",
        "RoPE scores depend on the offset alone, and rotation keeps norms.",
        SU,
        "Adding 100 to every position leaves the output as it was, and a key keeps its length.",
        rules.offsets_and_norms,
        "Both follow from the form of the rotation.",
        f"{SU}, sections 3.2.2 and 3.3",
    ),
    Claim(
        8,
        "learned-positions-stop",
        "Learned positions stop at the training length.",
        "The table's size",
        "No longer length can be scored, where another scheme could be.",
        rules.learned_positions_stop,
    ),
)

WORD_ORDER = (
    Claim(
        2,
        "who-bit-whom",
        "A causal model without positions cannot tell who bit whom.",
        TUTORIALS,
        ROLES.format("two layers"),
        partial(rules.who_bit_whom, 2),
    ),
    Claim(
        15,
        "one-layer-who-bit-whom",
        "One causal layer without positions cannot tell who bit whom.",
        TUTORIALS,
        ROLES.format("one layer"),
        partial(rules.who_bit_whom, 1),
    ),
    Claim(
        3,
        "positions-help",
        "Positions lower perplexity.",
        TUTORIALS,
        "Every scheme ends with a lower validation perplexity than none." + TWO_BUDGETS,
        rules.positions_help,
        "On WikiText-103: none 20.97, learned 20.42, sinusoidal 20.16, ALiBi 19.71.",
        f"{HAVIV}, Table 1{SECOND_HAND}",
    ),
    Claim(
        4,
        "rotating-beats-adding",
        "Rotating beats adding: RoPE ends lower than sinusoidal and learned positions.",
        SU,
        "RoPE ends with a lower validation perplexity than both." + TWO_BUDGETS,
        rules.rope_ends_lower,
        "With 125 million parameters: rotary 15.78, learned 16.59.",
        "EleutherAI, “Rotary Embeddings: A Relative Revolution”",
    ),
    Claim(
        16,
        "rotating-learns-faster",
        "RoPE learns faster than sinusoidal and learned positions.",
        SU,
        "Its validation perplexity is below both after the shortest of two or more budgets.",
        rules.rope_learns_faster,
    ),
    Claim(
        6,
        "fast-and-slow-pairs",
        "Of RoPE's pairs, the fast ones carry local order.",
        TUTORIALS,
        "Stopping the fast half harms local order more than stopping the slow half.",
        rules.fast_pairs,
        "Fast pairs build positional heads.",
        BARBERO,
    ),
    Claim(
        7,
        "values-stay-still",
        "V should not be rotated.",
        "RoPE's design, which rotates q and k alone",
        "With --rope-values and nothing else changed, validation perplexity is higher. It needs the "
        "budget of the main comparison.",
        rules.values_stay_still,
        "Loss 2.712 with q and k rotated, and 2.783 with v too: a perplexity ratio of 1.07.",
        "Su, kexue.fm/archives/10862",
    ),
    Claim(
        12,
        "local-order-under-scaling",
        "NTK-aware scaling and YaRN keep local order better than linear does.",
        PENG,
        "At factor 4, each prefers a sentence to itself with two neighbours swapped by more than linear "
        "does.",
        rules.local_order_under_scaling,
        "Perplexity inside the training length at factor 4: linear 7.09, NTK-aware 4.27, YaRN 4.19.",
        f"{PENG}, Table 5",
    ),
)


def _extensions(first_id: int, scaling: str) -> list[Claim]:
    return [
        Claim(
            number,
            f"{scaling}-{by}-{multiple}x",
            f"{NAMES[scaling]} extends context to {multiple}×, by {by}.",
            ORIGINS[scaling],
            EXTENDS[by].format(multiple) + EXTENDABLE,
            partial(rules.keeps_recall if by == "recall" else rules.keeps_perplexity, scaling, multiple),
        )
        for number, (by, multiple) in enumerate(itertools.product(EXTENDS, (4, 8)), start=first_id)
    ]


LONG_CONTEXT = (
    Claim(
        9,
        "sinusoidal-extrapolates",
        "Sinusoidal positions extrapolate.",
        f"A hope in {VASWANI}",
        FLAT_AT_2X,
        partial(rules.extrapolates, "sinusoidal"),
        "18.35 at the training length of 512, and 204.42 at 1,024.",
        f"{PRESS}, Table 13",
    ),
    Claim(
        17,
        "absolute-positions-fail-at-once",
        "Absolute positions fail at once past the training length, not gradually.",
        f"A common reading of {PRESS}",
        "At 1.25×, where only some targets lie past the training length, sinusoidal perplexity is already "
        "over 1.5 times that at 1×.",
        rules.fails_at_once,
        "As chunks, which dilute the late positions: 20.05 at 512, 20.59 at 612 and 24.86 at 712.",
        f"{PRESS}, Table 2",
    ),
    Claim(
        10,
        "rope-extrapolates",
        "Unscaled RoPE extrapolates.",
        TUTORIALS,
        FLAT_AT_2X,
        partial(rules.extrapolates, "rope"),
        "LLaMA-7B: 7.20 at the training length of 2,048, and over 1,000 at 4,096.",
        f"{CHEN}, Table 1",
    ),
    Claim(
        11,
        "linear-interpolation",
        "Linear interpolation extends context after a fine-tune.",
        CHEN,
        "After the longest fine-tune at 4×, perplexity is within 5% of the parent's at 1×. The extra "
        "training counts in its favour." + EXTENDABLE,
        rules.linear_tuned,
        "LLaMA-7B at 4×: 7.12 after 200 steps and 6.95 after 1,000, against 7.20 at 1×.",
        f"{CHEN}, Tables 1 and 3",
    ),
    Claim(
        18,
        "linear-beats-plain-tuning",
        "A fine-tune under linear interpolation beats one with no scaling.",
        CHEN,
        "After the longest fine-tune at 4×, its perplexity is below the control's." + EXTENDABLE,
        rules.linear_beats_the_control,
        "LLaMA-7B at 4×: 6.95 after 1,000 steps, against 7.69 after 10,000 with no scaling.",
        f"{CHEN}, Table 1",
    ),
    Claim(
        19,
        "linear-untuned",
        "Linear interpolation helps even untuned.",
        CHEN,
        "At 4×, its perplexity is below that with no scaling." + EXTENDABLE,
        rules.linear_untuned,
        "LLaMA-7B at 4×: 16.10, against over 1,000 unscaled.",
        f"{CHEN}, Tables 1 and 3",
    ),
    *_extensions(20, "ntk"),
    *_extensions(24, "yarn"),
    Claim(
        28,
        "more-context-helps",
        "More context lowers perplexity, once a model is extended.",
        CHEN,
        "After the longest fine-tune under YaRN, the same targets are easier at 4× than at 2×." + EXTENDABLE,
        rules.more_context_helps,
        "LLaMA-7B, tuned under linear interpolation: 7.13 at 1×, 6.96 at 2× and 6.95 at 4×.",
        f"{CHEN}, Table 1",
    ),
    Claim(
        29,
        "hybrid-extrapolates",
        "Windowed RoPE with global unrotated layers extrapolates untuned.",
        "SWAN, arXiv 2504.08719",
        "With no scaling, perplexity at 8× is within 5% of that at 1×. It needs such a model that copies.",
        rules.hybrid_extrapolates,
        "It extrapolates, and does better still when attention is sharpened at inference, as logn does.",
        "SWAN, abstract",
    ),
    Claim(
        30,
        "slow-pairs-carry-range",
        "Of RoPE's pairs, the slow ones carry long range.",
        TUTORIALS,
        "Stopping the slow half costs over 5% of far recall. It needs a text model that copies from near "
        "the start of 1×. This tests their rotation, and not what they carry, nor that they matter more than "
        "the fast half.",
        rules.slow_pairs,
        "Slow pairs seem to carry meaning, rather than range.",
        BARBERO,
    ),
    Claim(
        14,
        "flat-means-used",
        "Flat perplexity at long lengths means that the far context is used.",
        "A common reading of perplexity plots",
        "Every model whose mean perplexity at 4× is within 5% of 1× finds a passage planted near the "
        "window's start. Only models that copy inside their training length count.",
        rules.flat_means_used,
        "ALiBi's gain at long lengths may come only from fewer tokens having little context.",
        f"{PRESS}, Appendix B.2",
    ),
    Claim(
        13,
        "biases-slow-decoding",
        "Score biases (ALiBi, T5) make cached decoding slow on a CPU.",
        TUTORIALS,
        DECODING,
        partial(rules.biases_slow_decoding, True),
    ),
    Claim(
        31,
        "biases-slow-decoding-gpu",
        "Score biases (ALiBi, T5) make cached decoding slow on a GPU.",
        TUTORIALS,
        DECODING,
        partial(rules.biases_slow_decoding, False),
        "No number for cached decoding. In batched evaluation at 512 tokens, thousands of words a second: "
        "ALiBi 85.8, rotary 43.4, T5 21.8.",
        f"{PRESS}, Table 1",
    ),
)
PRETRAINED = tuple(
    Claim(
        number,
        f"{scaling}-{by}-4x-pretrained",
        f"{NAMES[scaling]} extends a pretrained model's context to 4×, by {by}.",
        ORIGINS[scaling],
        EXTENDS[by].format(4) + EXTENDABLE + " The interval is over documents.",
        partial(rules.pretrained_recall if by == "recall" else rules.pretrained_perplexity, scaling),
    )
    for number, (scaling, by) in enumerate(itertools.product(NAMES, EXTENDS), start=32)
)
GROUPS = {
    "Identities": IDENTITIES,
    "Word order": WORD_ORDER,
    "Long context": LONG_CONTEXT,
    "Pretrained": PRETRAINED,
}
CLAIMS = sorted(itertools.chain(*GROUPS.values()), key=lambda claim: claim.id)


def judge_claims(arms: list[Arm], models: Sequence[ReportedModel] = ()) -> list[dict[str, Any]]:
    """What claims.json holds."""
    evidence, judged = Evidence(arms, models), []
    for claim in CLAIMS:
        parts, group = claim.parts(evidence), next(name for name in GROUPS if claim in GROUPS[name])
        entry = {"id": claim.id, "name": claim.name, "claim": claim.statement, "verdict": overall(parts)}
        entry |= {"group": group, "origin": claim.origin, "rule": claim.rule}
        judged.append(
            entry | {"published": claim.published, "source": claim.source, "parts": list(map(_plain, parts))}
        )
    return judged


def _plain(part: Part) -> dict[str, Any]:
    numbers = {
        name: x if x is None else float(f"{x:.6g}")
        for name, x in zip(("mean", "low", "high"), part.estimate or (None,) * 3, strict=False)
    }
    words = {"what": part.what, "needs": part.needs, "verdict": part.verdict, "figure": part.found}
    return words | numbers | {"seeds": part.estimate.seeds if part.estimate else 0, "basis": part.basis}
