"""Relevance feedback: a query from a text and from positive and negative example tiles."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from tileseek.encoders.bundle import LocalKind
from tileseek.errors import InvalidRequestError
from tileseek.search.options import SearchOptions
from tileseek.search.ranking import Query

MAX_EXAMPLES = 100

# Cosines between images are far higher than between a text and an image. So with a text alone, negatives need a small
# weight, or the top results would be whatever least resembles overhead imagery.
NEGATIVE_WEIGHT_WITH_IMAGES = 0.3
NEGATIVE_WEIGHT_WITH_TEXT = 0.08

TileIds = Annotated[tuple[Annotated[str, Field(max_length=80)], ...], Field(max_length=MAX_EXAMPLES)]


class FeedbackSearchOptions(SearchOptions):
    like: TileIds = Field(default=(), description="Ids of tiles that the results should resemble.")
    unlike: TileIds = Field(default=(), description="Ids of tiles that the results should not resemble.")


def build_rocchio_query(
    text: Query | None, positives: Sequence[Query], negatives: Sequence[Query], kind: LocalKind
) -> Query:
    """`text + mean(positives) - weight * mean(negatives)`, normalized.

    The local score has no sign, so only `text` and `positives` contribute to it, with equal total weights.
    """
    positive_terms = [(1 / len(positives), query) for query in positives] + ([(1.0, text)] if text else [])
    if not positive_terms and not negatives:
        raise InvalidRequestError("Give a query, or tiles in `like` or `unlike`.")
    negative_weight = NEGATIVE_WEIGHT_WITH_IMAGES if positives else NEGATIVE_WEIGHT_WITH_TEXT
    terms = positive_terms + [(-negative_weight / len(negatives), query) for query in negatives]
    direction = np.sum([weight * query.global_vector for weight, query in terms], axis=0)
    total_weight = sum(weight for weight, _ in positive_terms)
    # For tokens the result is the weighted RMS of the terms' local scores, and for perspectives their maximum.
    factors = [
        query.factors * ((weight / total_weight) ** 0.5 if kind == "tokens" else 1)
        for weight, query in positive_terms
    ]
    norm = float(np.linalg.norm(direction))
    return Query(
        (direction / norm).astype(np.float32),
        np.concatenate(factors or [np.zeros_like(direction)[None]]),
        bool(text and text.truncated),
        1 / norm if text else 0,
    )
