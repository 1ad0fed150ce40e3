"""A stand-in for SearXNG, given to a scripted server."""

import json
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import patch
from urllib.parse import parse_qs

from raysponse.service.tools.searxng import Searxng

PAGE = {"url": "https://port.example/", "title": "Tides", "content": "High tide is at noon."}
ADVERT = {"url": "https://ads.example/", "title": "Buy", "content": "Cheap boats."}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["content-length"])).decode())
        self.server.queries += form["q"]
        self.server.on_search()
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps({"results": [PAGE, ADVERT]}).encode())


@contextmanager
def search_engine(api, status=200, on_search=lambda: None):
    with HTTPServer(("127.0.0.1", 0), Handler) as engine:
        engine.queries, engine.status, engine.on_search = [], status, on_search
        threading.Thread(target=engine.serve_forever, args=[0.01], daemon=True).start()
        loader = api.service.loader
        searxng = Searxng(f"http://127.0.0.1:{engine.server_port}/")
        try:
            with patch.object(loader, "searches", replace(loader.searches, searxng=searxng)):
                yield engine
        finally:
            engine.shutdown()
