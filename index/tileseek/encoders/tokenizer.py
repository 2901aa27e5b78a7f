"""CLIP's tokenizer without torch. Its output equals open_clip's."""

import html
from collections.abc import Sequence
from typing import NamedTuple

import ftfy
import numpy as np
import regex
import tokenizers
from numpy.typing import NDArray

START, END = "<start_of_text>", "<end_of_text>"

# Words are split here and not by `tokenizers`, whose regular expressions use another Unicode version
# and fold case differently.
_WORD_PATTERN = regex.compile(r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+", regex.IGNORECASE)


class Tokens(NamedTuple):
    ids: list[int]
    """From the start token to the end token, which has the highest id of the vocabulary."""
    truncated: bool


class Tokenizer:
    """Unlike open_clip's tokenizer, this treats a literal `<end_of_text>` as text, not as a control token."""

    def __init__(self, definition: str, context_length: int) -> None:
        self._bpe = tokenizers.Tokenizer.from_str(definition).compile()
        start_id, end_id = self._bpe.token_to_id(START), self._bpe.token_to_id(END)
        if start_id is None or end_id is None:
            raise ValueError("the tokenizer has no start or end token")
        self._start_id, self._end_id = start_id, end_id
        self._max_text_tokens = context_length - 2

    def __call__(self, text: str) -> Tokens:
        cleaned = html.unescape(html.unescape(ftfy.fix_text(text))).lower()
        words = _WORD_PATTERN.findall(" ".join(cleaned.split()))[: self._max_text_tokens + 1]
        ids = self._bpe.encode(" ".join(words), add_special_tokens=False).ids
        return Tokens(
            [self._start_id, *ids[: self._max_text_tokens], self._end_id], len(ids) > self._max_text_tokens
        )


def pad_token_ids(rows: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """Token ids as (B, L), with zeros after each end token."""
    padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
