"""A JSON server on loopback that can misbehave on cue."""

import json
import socketserver
import threading
import traceback
from collections import Counter, defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit


class RefusalError(Exception):
    """Its arguments are the service's code and message."""


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True


class Service:
    """`faults` has for each action what its next requests meet:

    throttle  turned away, with no effect
    lose      the connection ends, with no effect
    drop      carried out, and the connection ends with no answer
    hang      carried out, and never answered
    """

    def __init__(self, clock):
        self.clock = clock
        self.faults = defaultdict(list)
        self.calls = Counter()
        """Those that were carried out."""
        self.crashes = []
        self.is_hanging = threading.Event()
        self._is_closed = threading.Event()
        self._lock = threading.Lock()
        service = self

        class Handler(BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def answer(self):
                with suppress(ConnectionError):
                    service._serve(self)

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer  # noqa: N815

        self._server = _Server(("127.0.0.1", 0), Handler)
        self.port = self._server.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._is_closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, handler):
        parts = urlsplit(handler.path)
        body = handler.rfile.read(int(handler.headers.get("Content-Length") or 0))
        request = SimpleNamespace(
            method=handler.command,
            path=parts.path,
            query=dict(parse_qsl(parts.query)),
            headers=handler.headers,
            body=json.loads(body or "{}")
            if not body or body[:1] in b"{["
            else dict(parse_qsl(body.decode())),
        )
        with self._lock:
            fault, status, answer, headers = self._answer(request)
        if fault == "hang":
            self.is_hanging.set()
            self._is_closed.wait()
        if fault in ("lose", "drop", "hang"):
            return
        data = b"" if answer is None else json.dumps(answer).encode()
        handler.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            **headers,
        }.items():
            handler.send_header(name, str(value))
        handler.end_headers()
        handler.wfile.write(data)

    def _answer(self, request):
        fault = None
        try:
            action, call = self.route(request)
            fault = self.faults[action].pop(0) if self.faults[action] else None
            if fault in ("throttle", "lose"):
                raise RefusalError(*self.THROTTLE)
            answer = call()
            self.calls[action] += 1
            return fault, *self.success(answer)
        except RefusalError as refusal:
            return fault, *self.failure(*refusal.args)
        except Exception:
            self.crashes.append(traceback.format_exc())
            return None, 400, {}, {}

    def success(self, answer):
        return 200, answer, {}
