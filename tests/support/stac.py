"""STAC items for the loopback API of `RemoteServer`."""

from tests.support.imagery import create_landscape, to_planes, write_raster


def create_item(item_id, assets, collection="naip", **properties):
    """A string in `assets` is an href."""
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": item_id,
        "collection": collection,
        "properties": {"datetime": "2021-06-01T10:00:00Z"} | properties,
        "assets": {
            key: {"href": asset} if isinstance(asset, str) else asset for key, asset in assets.items()
        },
    }


def serve_items(server, count, *, base_url=None, query="", **config):
    """Serve the items `item-N`, each with the asset `data/N.tif`, and return them."""
    items = []
    for number in range(count):
        if not (path := server.root / "data" / f"{number}.tif").exists():
            write_raster(path, to_planes(create_landscape(48, 48, seed=number)))
        items.append(
            create_item(f"item-{number}", {"visual": f"{base_url or server.url}/data/{number}.tif{query}"})
        )
    server.configure(items=items, **config)
    return items


def route_through_proxy(monkeypatch, server):
    """Send every http request, to any host name, to the loopback server."""
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("https_proxy", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
