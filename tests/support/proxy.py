"""A proxy for PostgreSQL that can go silent: it keeps both ends of a connection open, and passes nothing on."""

import select
import socket
import threading
import time
from contextlib import suppress

from support.postgres import at_port


class Passage:
    """One client's connection. `sent` is what the client has sent on it, in pieces."""

    def __init__(self):
        self.sent = []
        # Whether the server's side is passed on, and the client's.
        self.carries_down = self.carries_up = True

    def has_sent(self, text):
        return any(text in piece for piece in list(self.sent))

    def silence(self):
        self.carries_down = self.carries_up = False


class Proxy:
    """`fate(passage)` is asked about the last thing that a client sent.

    It gives None, a number of seconds by which to delay it, or whether to go silent "before" or "after" the server
    has it. `port` is where new connections go.
    """

    def __init__(self, server, url, fate=lambda passage: None):
        self.port, self.fate = server.port, fate
        self.passages = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.url = at_port(url, self._listener.getsockname()[1]) + "?sslmode=disable"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        for end in self._sockets:
            end.close()

    def cut(self):
        for end in self._sockets[1:]:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """The connections that are open now, for good."""
        for passage in list(self.passages):
            passage.silence()

    def black_out(self):
        """New connections too, until `fate` is changed."""
        self.fate = lambda passage: "before"
        self.silence()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self.port))
                for end in ends:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += ends
                self.passages.append(passage := Passage())
                threading.Thread(target=self._carry, args=(passage, *ends), daemon=True).start()

    def _carry(self, passage, client, server):
        watched = select.poll()
        for end in (client, server):
            watched.register(end, select.POLLIN)
        with suppress(OSError):
            while True:
                source = client if watched.poll()[0][0] == client.fileno() else server
                if not (data := source.recv(65536)):
                    break
                if source is server and passage.carries_down:
                    client.sendall(data)
                elif source is client and passage.carries_up and self._lets_through(passage, data):
                    server.sendall(data)
        # In silence, neither end learns that the other has gone.
        if passage.carries_up and passage.carries_down:
            client.close()
            server.close()

    def _lets_through(self, passage, data):
        passage.sent.append(data)
        fate = self.fate(passage)
        if fate in ("before", "after"):
            passage.silence()
        elif fate:
            time.sleep(fate)
        return fate != "before"
