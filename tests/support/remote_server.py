"""A loopback server for a directory: static HTTP, the S3 bucket `bucket`, a STAC API, and an HTTP proxy.

It runs in a subprocess, because rasterio makes some requests without releasing the GIL. `RemoteServer` passes its
configuration through a JSON file, which the server reads at each request.
"""

import json
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

PAGE_SIZE = 2


class RemoteServer:
    def __init__(self, root, state_directory):
        self.root, self._state_directory = root, state_directory
        self._config = {"secret": "", "ranges": True, "faults": [], "items": [], "paging": "get"}
        self.configure()
        self.clear_requests()
        with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
            self.host = f"127.0.0.1:{listener.getsockname()[1]}"
            command = [sys.executable, "-S", "-P", __file__, str(listener.fileno()), root, state_directory]
            self._process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        self.url = f"http://{self.host}"

    def close(self):
        self._process.kill()
        self._process.wait()

    def configure(self, **config):
        """Set `secret` (required in the query or Authorization header), `ranges`, `faults`, `items` or `paging`."""
        self._config |= config
        (self._state_directory / "config.new").write_text(json.dumps(self._config))
        (self._state_directory / "config.new").replace(self._state_directory / "config.json")

    def add_fault(self, pattern, status, *, skip=0, count=10**9, seconds=10**9, headers=None, body=""):
        """Answer requests that match `pattern` with `status`, or with half a response if it is "drop".

        `pattern` is searched in the method, URL, headers and body. The fault starts after `skip` matches, and ends
        after `count` more or after `seconds`.
        """
        fault = {"pattern": pattern, "status": status, "skip": skip, "count": count, "seconds": seconds}
        fault |= {"id": uuid.uuid4().hex, "headers": headers or {}, "body": body}
        self.configure(faults=[*self._config["faults"], fault])

    def clear_requests(self):
        (self._state_directory / "requests.jsonl").write_text("")

    def list_requests(self, pattern=""):
        lines = (self._state_directory / "requests.jsonl").read_text().splitlines()
        return [request for request in map(json.loads, lines) if re.search(pattern, request["text"])]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.config = json.loads((self.server.state_directory / "config.json").read_text())
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.text = f"{self.command} {self.path}\n{self.headers}{body}"
        self.fault = self.find_fault()
        url = urlsplit(self.path)
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        if self.fault and self.fault["status"] != "drop":
            return self.respond(self.fault["status"], self.fault["body"].encode(), self.fault["headers"])
        if path.startswith("/sas/"):
            token = {"token": self.config["secret"], "msft:expiry": "2100-01-01T00:00:00Z"}
            return self.respond_json(token)
        if path.startswith("/v1"):
            return self.serve_stac(path.strip("/").split("/")[1:], query | json.loads(body or "{}"))
        if self.config["secret"] not in self.headers.get("Authorization", "") + url.query:
            return self.respond(403)
        if "list-type" in query:
            return self.respond(200, self.list_bucket(query).encode())
        return self.serve_file(
            self.server.root / path.removeprefix("/bucket").lstrip("/") / query.get("id", "")
        )

    do_HEAD = do_POST = do_GET

    def find_fault(self):
        with self.server.lock:
            for fault in self.config["faults"]:
                if re.search(fault["pattern"], self.text, re.DOTALL):
                    self.server.match_counts[fault["id"]] += 1
                    if 0 < self.server.match_counts[fault["id"]] - fault["skip"] <= fault["count"]:
                        start_time = self.server.start_times.setdefault(fault["id"], time.monotonic())
                        if time.monotonic() - start_time < fault["seconds"]:
                            return fault
        return None

    def serve_file(self, path):
        if not path.is_file():
            return self.respond(404)
        data, headers = path.read_bytes(), {"ETag": f'"{path.stat().st_mtime_ns}"'}
        if data.startswith(b"{"):
            headers["Content-Type"] = "application/json"
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (match and self.config["ranges"]):
            return self.respond(200, data, headers)
        first, last = int(match[1]), min(int(match[2]), len(data) - 1)
        if first > last:
            return self.respond(416, headers={"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return self.respond(206, data[first : last + 1], headers)

    def list_bucket(self, query):
        root, start = self.server.root, int(query.get("continuation-token", 0))
        files = {
            str(path.relative_to(root)): path.stat() for path in sorted(root.rglob("*")) if path.is_file()
        }
        entries = [
            f'<Contents><Key>{key}</Key><Size>{stat.st_size}</Size><ETag>"{stat.st_mtime_ns}"</ETag></Contents>'
            for key, stat in files.items()
            if key.startswith(query.get("prefix", ""))
        ]
        end = start + PAGE_SIZE
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{end}</NextContinuationToken>"
        return (
            f"<ListBucketResult>{''.join(entries[start:end])}{more * (len(entries) > end)}</ListBucketResult>"
        )

    def serve_stac(self, route, parameters):
        api, items = f"http://{self.headers['Host']}/v1", self.config["items"]

        def describe(kind, name, **links):
            links = [{"rel": rel, "href": api + path} for rel, path in links.items()]
            return {"type": kind, "stac_version": "1.0.0", "id": name, "description": "", "links": links}

        names = sorted({item["collection"] for item in items})
        collections = {
            name: describe("Collection", name, items=f"/collections/{name}/items") for name in names
        }
        match route:
            case []:
                return self.respond_json(describe("Catalog", "api", self="", data="/collections"))
            case ["collections"]:
                return self.respond_page("collections", list(collections.values()), parameters, "get")
            case ["collections", name]:
                return self.respond_json(collections[name])
            case ["collections", name, "items"]:
                matches = [item for item in items if item["collection"] == name]
                return self.respond_page("features", matches, parameters, "get")
            case ["collections", name, "items", item_id]:
                return self.respond_json(
                    next(i for i in items if (i["collection"], i["id"]) == (name, item_id))
                )
        for parameter, field in {"ids": "id", "collections": "collection"}.items():
            if values := parameters.get(parameter):
                values = values.split(",") if isinstance(values, str) else values
                items = [item for item in items if item[field] in values]
        return self.respond_page("features", items, parameters, self.config["paging"])

    def respond_page(self, key, entries, parameters, paging):
        """`paging` is "get", "post" (the whole request in `body`), "merge" (only the cursor) or "none"."""
        start = int(parameters.get("token", 0))
        cursor, href = (
            {"token": start + PAGE_SIZE},
            f"http://{self.headers['Host']}{urlsplit(self.path).path}",
        )
        query = "&".join(f"{name}={value}" for name, value in (parameters | cursor).items())
        link = {
            "get": {"href": f"{href}?{query}"},
            "post": {"href": href, "method": "POST", "body": parameters | cursor, "merge": False},
            "merge": {"href": href, "method": "POST", "body": cursor, "merge": True},
        }.get(paging)
        links = [{"rel": "next", **link}] if link and cursor["token"] < len(entries) else []
        page = {key: entries[start : cursor["token"]], "links": links, "numberMatched": len(entries)}
        self.respond_json(page | ({"type": "FeatureCollection"} if key == "features" else {}))

    def respond_json(self, content):
        self.respond(200, json.dumps(content).encode(), {"Content-Type": "application/json"})

    def respond(self, status, body=b"", headers=None):
        size = 0 if self.command == "HEAD" else len(body)
        with self.server.lock, (self.server.state_directory / "requests.jsonl").open("a") as log:
            print(
                json.dumps({"text": self.text, "status": status, "size": size, "time": time.time()}), file=log
            )
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: size // 2 if self.fault and self.fault["status"] == "drop" else size])

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.socket = socket.socket(fileno=int(sys.argv[1]))
    server.root, server.state_directory = map(Path, sys.argv[2:])
    server.lock, server.match_counts, server.start_times = threading.Lock(), Counter(), {}
    server.handle_error = lambda *_: None  # Clients disconnect once they have the headers.
    server.serve_forever()
