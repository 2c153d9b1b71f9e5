"""Servers on loopback that answer wrongly, or slowly."""

import contextlib
import socket
import threading
import time


@contextlib.contextmanager
def impostor(reply):
    """A server on loopback that answers each connection with `reply(connection)`."""
    connections = []

    def accept():
        with contextlib.suppress(OSError):
            while True:
                connections.append(server.accept()[0])
                with contextlib.suppress(OSError):
                    reply(connections[-1])

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield server.getsockname()[1], connections
        server.shutdown(socket.SHUT_RDWR)
        for connection in connections:
            connection.close()


def drip(connection):
    connection.sendall(b"$1000\r\n")
    for _ in range(50):
        connection.sendall(b"x")
        time.sleep(0.1)


@contextlib.contextmanager
def gate(port, marker):
    """A proxy to that port, which holds back what contains `marker` until the event that it also yields is set."""
    opened = threading.Event()

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if marker in data:
                    opened.wait()
                sink.sendall(data)
        sink.close()

    def relay(ours):
        theirs = socket.create_connection(("127.0.0.1", port))
        for ends in ((ours, theirs), (theirs, ours)):
            threading.Thread(target=pump, args=ends, daemon=True).start()

    with impostor(relay) as (own_port, _):
        yield own_port, opened
        opened.set()
