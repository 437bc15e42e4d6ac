"""A relay in front of a server that cuts or stalls connections at an exact byte.

It relays shared-memory connections too, descriptors included: the server's handshake names its
Unix socket, and the relay puts the name of its own in that place.
"""

import collections
import contextlib
import re
import secrets
import select
import socket
import threading

UP, DOWN = "to the server", "to the client"

_UNIX_NAME = re.compile(rb"gradpool-[0-9a-f]{32}")


class Proxy:
    def __init__(self, target, record=False, host="127.0.0.1"):
        self.target = target  # may be changed
        self.refusing = False  # hang up on new connections
        self.fired = threading.Event()  # the last `cut` or `stall` has happened
        self.recorded = {UP: bytearray(), DOWN: bytearray()} if record else None
        self.round_trips = 0  # how often bytes to the client have followed bytes to the server
        self._last_direction = None
        self._lock = threading.Lock()
        self._armed = None
        self._flowing = threading.Event()
        self._pairs = collections.deque()
        self._threads = []
        self._name = b"gradpool-" + secrets.token_hex(16).encode()
        self._target_name = None
        self._tcp = socket.create_server((host, 0))
        self._unix = socket.create_server(b"\0" + self._name, family=socket.AF_UNIX)
        self.address = f"{host}:{self._tcp.getsockname()[1]}"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    @property
    def connections(self):
        return len(self._pairs)

    def cut(self, direction, after):
        """Ends the connection that carries the byte `after` bytes from now, just before it."""
        self._arm([direction, after, False])

    def stall(self, direction, after):
        """Likewise, but holds that byte and the rest of that direction until `resume`."""
        self._flowing.clear()
        self._arm([direction, after, True])

    def resume(self):
        self._flowing.set()

    def disarm(self):
        """Returns whether the fault had happened."""
        with self._lock:
            self._armed = None
            return self.fired.is_set()

    def drop(self, tell_server=True):
        """Ends every connection now, and returns how many there were."""
        pairs = list(self._pairs)
        for client, server in pairs:
            _shut(client, *([server] if tell_server else []))
        return len(pairs)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        _shut(self._tcp)
        self._acceptor.join()
        self.drop()
        self.resume()
        for thread in self._threads:
            thread.join()
        self._tcp.close()
        self._unix.close()

    def _arm(self, fault):
        with self._lock:
            self.fired.clear()
            self._armed = fault

    def _accept(self):
        poller = select.poll()
        listeners = {sock.fileno(): sock for sock in (self._tcp, self._unix)}
        for fd in listeners:
            poller.register(fd, select.POLLIN)
        while True:
            try:
                client = listeners[poller.poll()[0][0]].accept()[0]
            except OSError:
                return
            server = socket.socket(client.family)
            try:
                if self.refusing:
                    raise ConnectionRefusedError
                self._connect(client, server)
            except OSError:
                client.close()
                server.close()
                continue
            self._pairs.append((client, server))
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            self._threads.append(threading.Thread(target=self._relay, args=(client, server)))
            self._threads[-1].start()

    def _connect(self, client, server):
        if client.family == socket.AF_UNIX:
            return server.connect(b"\0" + self._target_name)
        host, port = self.target.rsplit(":", 1)
        server.connect((host, int(port)))
        if server.getsockname() == server.getpeername():  # TCP's answer to a port nobody has
            raise ConnectionRefusedError
        for sock in client, server:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _relay(self, client, server):
        with client, server:
            back = threading.Thread(target=self._pump, args=(server, client, DOWN))
            back.start()
            self._pump(client, server, UP)
            back.join()
            self._pairs.remove((client, server))

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while True:
                data, fds, _, _ = socket.recv_fds(source, 1 << 16, 128)
                try:
                    if not data or not self._forward(data, fds, sink, direction):
                        break
                finally:
                    for fd in fds:
                        socket.close(fd)
        _shut(source, sink)

    def _forward(self, data, fds, sink, direction):
        self.round_trips += (self._last_direction, direction) == (UP, DOWN)
        self._last_direction = direction
        if self.recorded is not None:
            self.recorded[direction] += data
        if direction == DOWN and (offer := _UNIX_NAME.search(data)):
            self._target_name = offer[0]
            data = data.replace(offer[0], self._name)
        allowed, stalls = self._allowance(direction, len(data))
        if allowed:
            sink.sendall(data[socket.send_fds(sink, [data[:allowed]], fds) if fds else 0 : allowed])
        if allowed < len(data) and stalls:
            self._flowing.wait()
            return self._forward(data[allowed:], [] if allowed else fds, sink, direction)
        return allowed == len(data)

    def _allowance(self, direction, size):
        with self._lock:
            fault = self._armed
            if fault is None or fault[0] != direction:
                return size, False
            if fault[1] >= size:
                fault[1] -= size
                return size, False
            self._armed = None
            self.fired.set()
            return fault[1], fault[2]


def _shut(*sockets):
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
