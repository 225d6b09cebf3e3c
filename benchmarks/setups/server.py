"""Serves `GET /N`, which decodes N tokens by replaying a CUDA graph. Usage: server.py PORT"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from model import ON_GPU, Decoder

decoder = Decoder(sequences=16 if ON_GPU else 2)
decoder.step()
if graph := torch.cuda.CUDAGraph() if ON_GPU else None:
    with torch.cuda.graph(graph):
        decoder.step()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        decoder.hidden.normal_()
        for _ in range(int(self.path[1:]) if graph else 1):
            graph.replay() if graph else decoder.step()
        body = f"{decoder.hidden.float().norm():.3f}".encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Requests are not logged."""


HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
