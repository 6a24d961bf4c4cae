"""Listening for clients."""

from __future__ import annotations

import ipaddress
import socket

import uvicorn

from devfw.errors import InputError
from devfw.serving.app import Service

_GRACE_SECONDS = 5  # For the answers that are under way when the server is told to stop.


def listen(host: str, port: int) -> socket.socket:
    """The port 0 stands for any that is free."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it. A token must not wait.
    return listener


def is_local(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def server_of(service: Service) -> uvicorn.Server:
    """Its `run([listener])` serves until a signal comes, or `should_exit` is set."""
    settings = {"log_config": None, "server_header": False, "timeout_graceful_shutdown": _GRACE_SECONDS}
    return uvicorn.Server(uvicorn.Config(service.app, ws="none", lifespan="on", **settings))  # type: ignore[arg-type]
