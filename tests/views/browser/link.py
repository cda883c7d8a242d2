"""A loopback proxy between the browser and the server, which can go silent."""

import contextlib
import socket
import socketserver
import threading
from urllib.parse import urlsplit


class Link(socketserver.ThreadingTCPServer):
    def __init__(self, server_url):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"
        self._target = ("127.0.0.1", urlsplit(server_url).port)
        self._is_asleep = False
        self._open, self._dead, self._websockets = set(), set(), set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, browser, _address):
        with socket.create_connection(self._target) as server:
            self._open.add(pair := (browser, server))
            back = threading.Thread(target=self._pass_on, args=(server, browser, pair))
            back.start()
            self._pass_on(browser, server, pair)
            back.join()
            self._open.discard(pair)

    def _pass_on(self, source, sink, pair):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not self._is_asleep and pair not in self._dead:
                    sink.sendall(data)
                    if data.startswith(b"HTTP/1.1 101"):
                        self._websockets.add(pair)
        self._hang_up(pair)

    def _hang_up(self, pair):
        for end in pair:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def sleep(self):
        """Swallows all traffic, and tells neither side."""
        self._is_asleep = True

    def wake(self, websockets):
        """New connections work again. The old websockets are `reset`, `dead` or `resumed`."""
        old = self._open.copy()
        self._dead |= old if websockets == "dead" else set()
        self._is_asleep = False
        for pair in old if websockets == "reset" else old - self._websockets:
            self._hang_up(pair)

    def server_close(self):
        self.shutdown()
        for pair in self._open.copy():
            self._hang_up(pair)
        super().server_close()
