"""open_clip's byte-pair vocabulary, converted for the `tokenizers` library."""

from functools import cache

import open_clip
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers


@cache
def build_tokenizer_json() -> str:
    """Return the contents of a bundle's `tokenizer.json`. Its input is cleaned, space-separated words."""
    reference = open_clip.SimpleTokenizer()
    bpe = models.BPE(reference.encoder, list(reference.bpe_ranks), end_of_word_suffix="</w>")
    tokenizer = Tokenizer(bpe)
    tokenizer.normalizer = normalizers.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(reference.byte_encoder[ord(" ")])
    return tokenizer.to_str()
