"""The listening socket. This imports nothing heavy, so that a busy port fails at once."""

import socket

from megac.errors import InputError

_STALL_SECONDS = 60


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes a free one. Connections wait in the socket's queue until the server begins."""
    if not host:  # To a socket that means every address, and it is more likely a shell's variable that is not set.
        raise InputError("--host is empty. Give an address, such as 127.0.0.1, or 0.0.0.0 for all.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # A name that cannot be encoded is a TypeError.
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Give another --host or --port.") from None
    # Connections inherit these. Without the first, a token would wait for the one before to be acknowledged. The
    # second closes the connection of a client that has stopped reading, and so frees what is held for it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _STALL_SECONDS)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
