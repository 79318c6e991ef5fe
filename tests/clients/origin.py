"""A mock origin: an HTTPS server on loopback whose routes each test defines."""

import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOST = "api.weir.test"
OTHER_HOST = "other.weir.test"


class Pki:
    """A test CA and one server certificate for `names`, which default to every name under weir.test."""

    def __init__(self, directory, names=("*.weir.test",)):
        self.ca, self.certificate, self.key = (directory / name for name in ("ca.pem", "leaf.pem", "leaf.key"))
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        leaf = "-addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:" + ",DNS:".join(names)
        for arguments in (
            "-subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=critical,keyCertSign",
            f"-subj /CN=leaf -keyout leaf.key -out leaf.pem -CA ca.pem -CAkey ca.key {leaf}",
        ):
            subprocess.run(f"{new} {arguments}".split(), cwd=directory, check=True, capture_output=True)

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key)
        return context


class Exchange(BaseHTTPRequestHandler):
    """One request to the origin. A route uses it to read the body and to send the response."""

    protocol_version = "HTTP/1.1"

    def dispatch(self):
        self.server.seen.append((self.command, self.path))
        routes = self.server.routes
        routes.get(self.path.partition("?")[0], routes["*"])(self)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = dispatch

    def handle_expect_100(self):
        """Sends no `100 Continue`, like many real servers."""
        return True

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def start(self, headers, status=200):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, body, content_type="text/plain", status=200):
        self.start({"Content-Type": content_type, "Content-Length": len(body)}, status)
        if self.command != "HEAD":
            self.wfile.write(body)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


class Origin(ThreadingHTTPServer):
    """A mock origin. It answers `hello` on any path that is not in `routes`, and records each request in `seen`."""

    def __init__(self, pki, address=("127.0.0.1", 0)):
        super().__init__(address, Exchange)
        if pki:
            self.socket = pki.server_context().wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.port = self.server_address[1]
        self.url = f"https://{HOST}:{self.port}"
        self.routes = {"*": lambda exchange: (exchange.body(), exchange.reply(b"hello"))}
        self.seen = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, *_):
        """Ignores errors, because weir may disconnect at any point. The tests check the client's result and `seen`."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
