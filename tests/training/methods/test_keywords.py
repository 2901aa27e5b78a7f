import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tileseek.errors import InvalidRequestError, TrainingError
from tileseek_train.methods.mps_clip.keywords import KeywordExtractor, KeywordSettings, extract_nouns
from tileseek_train.methods.mps_clip.method import MpsClipSettings


@pytest.fixture
def llm_server():
    """An OpenAI-compatible server. It returns the replies in `script` first, and then each caption's last word."""
    state = SimpleNamespace(script=[], requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            caption = body["messages"][-1]["content"]
            state.requests.append((self.path, self.headers["Authorization"], body["model"], caption))
            reply = state.script.pop(0) if state.script else json.dumps(caption.split()[-1:])
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        state.settings = {"extractor": "llm", "url": url, "model": "chat", "requests": 1}
        yield state
        server.shutdown()


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("Many green trees and a building are surrounding 3 tennis courts.", "trees building tennis courts"),
        ("it is a piece of densely forested land near the riverbed", "land riverbed"),
        ("it is very large .", ""),
    ],
)
def test_offline_keywords(caption, expected):
    assert extract_nouns(caption) == expected.split()


@pytest.mark.parametrize(
    "response_text",
    [
        '["Ships", "stone pier", "ships"]',
        'Sure [1]! Here they are:\n```json\n["ships", "stone pier", "sea"]\n```',
        "Nouns: ships, stone pier.",
        "1. ships\n2. 'stone pier'",
    ],
)
def test_llm_responses_are_parsed_in_common_formats(response_text, llm_server):
    llm_server.script = [response_text]
    keywords = KeywordExtractor(KeywordSettings(**llm_server.settings | {"model": response_text}))
    keywords.populate_cache(["Ships at a stone pier"])
    assert keywords.get_keywords("Ships at a stone pier") == ["ships", "stone pier"]


def test_llm_responses_are_cached_across_failures(llm_server):
    llm_server.script = [429, '["one"]', 401]
    with pytest.raises(TrainingError, match=r"401.*are cached"):
        KeywordExtractor(KeywordSettings(**llm_server.settings)).populate_cache(
            ["one", "two", "one", "three"]
        )
    keywords = KeywordExtractor(KeywordSettings(**llm_server.settings))
    keywords.populate_cache(["one", "two", "three"])
    assert [caption for *_, caption in llm_server.requests] == ["one", "one", "two", "two", "three"]
    assert keywords.get_keywords("three") == ["three"]


def test_the_api_key_is_sent_and_never_saved(llm_server, train_tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TILESEEK_LLM_API_KEY", "sk-not-for-disk\n")
    monkeypatch.setenv("TILESEEK_CACHE", str(tmp_path / "cache"))
    llm_server.script = [404]
    with pytest.raises(TrainingError, match="404"):
        train_tiny_model("mps-clip", tmp_path / "run", keywords=llm_server.settings | {"model": "misspelt"})
    llm_server.requests.clear()
    train_tiny_model("mps-clip", tmp_path / "run", epochs=1, keywords=llm_server.settings | {"requests": 3})
    assert {request[:3] for request in llm_server.requests} == {
        ("/v1/chat/completions", "Bearer sk-not-for-disk", "chat")
    }
    assert len(llm_server.requests) == 40
    assert not any(b"not-for-disk" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    for unsafe in ({"url": "http://me:not-for-disk@127.0.0.1/v1"}, {"api_key": "not-for-disk"}):
        with pytest.raises(InvalidRequestError) as raised:
            MpsClipSettings.from_config(None, {"keywords": llm_server.settings | unsafe})
        assert "not-for-disk" not in str(raised.value)
