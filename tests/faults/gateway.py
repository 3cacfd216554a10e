"""An ingress that has lost its route or its login: it answers every request with one HTTP status."""

import contextlib
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

STATUSES = (401, 404)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = 30

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def refuse(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_error(self.server.server_address[1])

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = refuse

    def log_message(self, *_):
        pass


class Gateway(socketserver.ThreadingTCPServer):
    """Listens on `host`, at the port that has the number of its status. `tls` is an SSLContext."""

    daemon_threads = True

    def __init__(self, host, status, tls=None):
        host.call(super().__init__, (host.address, status), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=[None], daemon=True).start()
