"""The API key, and the host and origin checks that apply without one."""

import pytest

from tileseek.errors import InvalidRequestError
from tileseek.validation import validate_model
from tileseek_service.settings import Settings

SEARCH = {"query": "a road"}


def test_api_key_is_required_except_for_probes(start_server, index):
    client, tile_id = start_server(api_key="sesame"), index.search_text("a road")[0].id
    paths = client.get("/openapi.json").json()["paths"]
    assert len(paths) >= 12
    for path, methods in paths.items():
        ((method, operation),) = methods.items()
        is_probe = path in ("/healthz", "/readyz")
        assert bool(operation["security"]) != is_probe
        for value in ("", "Bearer", "Bearer sesam", "Basic sesame", b"Bearer \xe9", "Bearer sesame"):
            response = client.request(method, path.format(id=tile_id), headers={"Authorization": value})
            assert (response.status_code == 401) == (not is_probe and value != "Bearer sesame")
    assert client.get("/info", params={"key": "sesame"}).headers["WWW-Authenticate"] == "Bearer"
    assert [client.get(path).status_code for path in ("/", "/docs", "/assets/main.js")] == [200] * 3


@pytest.mark.parametrize(
    "path", ["/assets/%2e%2e/pages.py", "/assets/%2e%2e/info", "/assets/leaflet/%2e%2e/__init__.py"]
)
def test_assets_reject_path_traversal(client, path):
    assert client.get(path).status_code == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "192.0.2.7"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:9000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}, 200),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_rejected_without_key(client, headers, status):
    response = client.post("/search/text", json=SEARCH, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_cross_site_navigation_is_allowed_but_embedding_is_not(client):
    for destination, status in {"document": 200, "image": 403, "iframe": 403}.items():
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
        assert client.get("/info", headers=headers).status_code == status


def test_configured_hosts_and_origins_are_allowed(start_server, monkeypatch):
    monkeypatch.setenv("TILESEEK_ALLOWED_HOSTS", "server, Tiles.example,")
    monkeypatch.setenv("TILESEEK_CORS_ORIGINS", "https://gis.example")
    client, headers = start_server(), {"Host": "tiles.example:80", "Origin": "https://gis.example"}
    preflight_headers = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    for response in (
        client.options("/search/text", headers=headers | preflight_headers),
        client.post("/search/text", json=SEARCH, headers=headers),
    ):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (
            200,
            "https://gis.example",
        )
    assert client.get("/info", headers={"Origin": "https://other.example"}).status_code == 403


@pytest.mark.parametrize("key", [" ", "open sesame", "sésame"])
def test_invalid_api_key_is_rejected_without_being_shown(key):
    with pytest.raises(InvalidRequestError, match="api_key") as raised:
        validate_model(Settings, index="index", api_key=key)
    assert "same" not in str(raised.value)
