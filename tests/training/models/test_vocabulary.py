import open_clip
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tileseek.captions.builtin import read_scene_descriptions
from tileseek.encoders.tokenizer import Tokenizer, pad_token_ids
from tileseek_train.models.vocabulary import build_tokenizer_json

TOKENIZER, OPEN_CLIP_TOKENIZER = Tokenizer(build_tokenizer_json(), 77), open_clip.SimpleTokenizer()


def assert_equal_to_open_clip(text):
    ids = TOKENIZER(text).ids
    assert ids + [0] * (77 - len(ids)) == OPEN_CLIP_TOKENIZER(text)[0].tolist()


@settings(max_examples=400)
@given(st.text(max_size=120) | st.text(" \t\n'&;#<>.!0123stdmpaÃ©İẞſ", max_size=60))
@example("Ships &amp;amp; cranes, it's 2024!")
@example("cafÃ© “quoted” ＦＵＬＬ ﬁeld\u00a0港口 🛳️")
@example("\ud800 lone")
@example("harbour " * 100)
@example("x" * 10_000)
def test_token_ids_match_open_clip(text):
    assert_equal_to_open_clip(text)


def test_token_ids_match_open_clip_on_the_built_in_descriptions():
    for text in read_scene_descriptions():
        assert_equal_to_open_clip(text)


@pytest.mark.parametrize(("words", "truncated"), [(75, False), (76, True)])
def test_truncation_is_reported(words, truncated):
    tokens = TOKENIZER("ship " * words)
    assert (len(tokens.ids), tokens.truncated) == (77, truncated)


def test_control_token_in_a_query_is_tokenized_as_text():
    assert max(TOKENIZER("a <end_of_text> b <start_of_text>").ids[1:-1]) < OPEN_CLIP_TOKENIZER.sot_token_id


def test_pad_appends_zeros():
    assert pad_token_ids([[5, 6, 7], [8]]).tolist() == [[5, 6, 7], [8, 0, 0]]
