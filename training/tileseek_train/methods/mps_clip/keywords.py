"""Preprocessing step 1: extraction of each caption's nouns, with a word list or a language model."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import Literal, Self

import regex
import requests
from pydantic import Field, HttpUrl, model_validator
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from tileseek.errors import TrainingError
from tileseek_train.runtime.cache import StepCache
from tileseek_train.runtime.config import StrictModel

API_KEY_VARIABLE = "TILESEEK_LLM_API_KEY"

_INSTRUCTION = (
    "The user sends the caption of an aerial image. List the nouns in it that name something visible, in lower "
    'case and in their order. Answer with a JSON array of strings and nothing else, such as ["ships", "pier"].'
)
_WORD = regex.compile(r"\p{L}[\p{L}'-]+")
_NON_NOUN_SUFFIXES = regex.compile(r".{3,}(ed|ing|ly|ous|ful|less)|.*'s")
_NOUN_EXCEPTIONS = regex.compile(
    r"(build|park|cross|clear|hous|dwell|land|min|farm|swimm|spr|mark|pav|fenc|moor)ing"
    r"|.*(bed|shed|weed)|gully|assembly"
)
_RETRIES = Retry(total=4, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504), allowed_methods=None)
_TIMEOUT_SECONDS = 120


class KeywordSettings(StrictModel):
    extractor: Literal["offline", "llm"] = "offline"
    url: HttpUrl | None = None
    """The base URL of an OpenAI-compatible API, without `/chat/completions`."""
    model: str | None = None
    requests: int = Field(4, ge=1)
    """The number of concurrent requests."""

    @model_validator(mode="after")
    def _check_llm_fields(self) -> Self:
        if not (self.extractor == "llm") == (self.url is not None) == (self.model is not None):
            raise ValueError('extractor = "llm", url and model must be set together')
        if self.url and (self.url.username or self.url.password or self.url.query):
            raise ValueError(
                f"url is saved with the run, so it must have no credentials or query; use {API_KEY_VARIABLE}"
            )
        return self


def extract_nouns(caption: str) -> list[str]:
    """Return the English words that remain after removing function words, modifiers and verb forms.

    >>> extract_nouns("Many white planes are neatly parked near two buildings.")
    ['planes', 'buildings']
    """
    return [
        word
        for word in _WORD.findall(caption.lower())
        if word not in _load_stop_words()
        and (_NOUN_EXCEPTIONS.fullmatch(word) or not _NON_NOUN_SUFFIXES.fullmatch(word))
    ]


@cache
def _load_stop_words() -> frozenset[str]:
    return frozenset(files(__package__).joinpath("not_nouns.txt").read_text(encoding="utf-8").split())


class KeywordExtractor:
    def __init__(self, settings: KeywordSettings) -> None:
        self._settings = settings
        offline_key_fields = [
            sorted(_load_stop_words()),
            _NON_NOUN_SUFFIXES.pattern,
            _NOUN_EXCEPTIONS.pattern,
        ]
        cache_key_fields = (
            [str(settings.url), settings.model, _INSTRUCTION] if settings.url else offline_key_fields
        )
        self._cache = StepCache("keywords", cache_key_fields)

    def populate_cache(self, captions: Iterable[str]) -> None:
        use_llm = self._settings.extractor == "llm"
        extract: Callable[[str], list[str]] = self._request_keywords if use_llm else extract_nouns

        def process_batch(batch: Sequence[str]) -> dict[str, bytes]:
            return {caption: json.dumps(list(dict.fromkeys(extract(caption)))).encode() for caption in batch}

        batch_size, thread_count = (1, self._settings.requests) if use_llm else (1000, 1)
        self._cache.populate(
            "Finding keywords",
            self._cache.find_missing_keys(captions),
            process_batch,
            batch_size,
            thread_count,
        )

    def get_keywords(self, caption: str) -> list[str]:
        keywords: list[str] = json.loads(self._cache[caption])
        return keywords

    def _request_keywords(self, caption: str) -> list[str]:
        url = f"{str(self._settings.url).rstrip('/')}/chat/completions"
        api_key = os.environ.get(API_KEY_VARIABLE)
        messages = [{"role": "system", "content": _INSTRUCTION}, {"role": "user", "content": caption}]
        try:
            with requests.Session() as session:
                session.mount(url, HTTPAdapter(max_retries=_RETRIES))
                response = session.post(
                    url,
                    json={"model": self._settings.model, "messages": messages, "temperature": 0},
                    headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else {},
                    timeout=_TIMEOUT_SECONDS,
                )
            response.raise_for_status()
            return _parse_keywords(response.json()["choices"][0]["message"]["content"], caption)
        except (requests.RequestException, LookupError, TypeError) as error:
            raise TrainingError(
                f"{url} returned no keywords ({type(error).__name__}: {error}). Check the url, the model and "
                f"{API_KEY_VARIABLE}, then run the command again; earlier responses are cached."
            ) from error


def _parse_keywords(response_text: str, caption: str) -> list[str]:
    """Parse a JSON array or a plain list. Keep only the items in `caption`, because models add unrelated text."""
    if arrays := regex.findall(r"\[(.*?)\]", response_text, regex.DOTALL):
        response_text = arrays[-1]
    items = (
        " ".join(_WORD.findall(item)).strip("'") for item in regex.split(r"[,;:\n]", response_text.lower())
    )
    return [item for item in items if item and item in caption.lower()]
