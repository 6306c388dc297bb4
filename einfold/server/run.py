"""Running the application under uvicorn, with a log of one JSON object a line."""

import json
import logging
import os
import signal
import socket
import ssl
import sys
from datetime import UTC, datetime

import uvicorn

from einfold.errors import NetworkError, OptionError
from einfold.server.app import create_app
from einfold.server.connection import connection_class
from einfold.server.service import Service
from einfold.server.settings import Settings

# Longer than clients and proxies keep an idle connection, so they never send into a closing one.
_KEEP_ALIVE_SECONDS = 75
# The event loop waits this long for the interpreter's lock, several times a request, while a
# thread plans or writes JSON. Python's default is 5 ms.
_SWITCH_SECONDS = 0.001
_LARGER_THAN_ANY_PIECE = 16 * 2**20


class _JsonLines(logging.Formatter):
    """Formats a record as JSON, which escapes a request's text, so no request can forge a line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def keep_heap_warm() -> None:
    """Stop glibc from returning and faulting in memory for every piece of a body, which takes two
    thirds of an upload's time. Freeing one larger block raises its threshold for that."""
    bytes(_LARGER_THAN_ANY_PIECE)


def serve_until_stopped(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM, give open requests `shutdown_seconds`, and end the process."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    keep_heap_warm()
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("einfold").setLevel(settings.log_level.upper())
    require_usable_certificate(settings)
    with _listen(settings.host, settings.port) as listener:
        config = uvicorn.Config(
            create_app(Service(settings)),
            http=connection_class(settings),
            ssl_certfile=settings.tls_certificate,
            ssl_keyfile=settings.tls_key,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.shutdown_seconds,
        )
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        scheme = "https" if config.is_ssl else "http"
        fields = {
            "url": f"{scheme}://{host}:{listener.getsockname()[1]}",
            "backend": settings.backend,
            "data_dir": str(settings.data_dir.absolute()),
        }
        # Uvicorn passes the signal on to these once it has shut down. An ordinary exit would wait
        # for the threads of contractions.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: os._exit(0))
        logging.getLogger("einfold").info("listening", extra={"fields": fields})
        uvicorn.Server(config).run([listener])


def require_usable_certificate(settings: Settings) -> None:
    """Uvicorn would load it only after the server has said that it listens."""
    certificate, key = settings.tls_certificate, settings.tls_key
    if certificate is None:
        return
    try:
        # With no password given, OpenSSL would ask the terminal for that of an encrypted key.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        cause = error.strerror
        if isinstance(error, ssl.SSLError):
            cause = "they must be PEM files that belong together, and the key must have no password"
        raise OptionError(
            f"cannot serve TLS with the certificate {certificate} and the key "
            f"{key or 'in that file'}: {cause}"
        ) from None


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise NetworkError(f"cannot listen on {host} port {port}: {error.strerror}") from None
