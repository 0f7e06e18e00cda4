"""The server process: its address, token, TLS files and shutdown."""

import contextlib
import ipaddress
import os
import secrets
import signal
import sys
import time
from pathlib import Path

import pyarrow as pa

from duckdb_tree.errors import TreeError, prefix_errors
from duckdb_tree.interfaces.flight.database import Database
from duckdb_tree.interfaces.flight.limits import ServerLimits
from duckdb_tree.interfaces.flight.server import Server


@prefix_errors("serve")
def run_server(
    *,
    database_path: str,
    host: str,
    port: int,
    data_directory: Path | None,
    read_only: bool,
    tls_certificate_path: Path | None,
    tls_key_path: Path | None,
    insecure: bool,
) -> None:
    """Serve until SIGTERM or SIGINT."""
    tls = _read_tls_pair(tls_certificate_path, tls_key_path, data_directory)
    base_uri = build_base_uri(host, has_tls=tls is not None, insecure=insecure)
    configured_token = _read_configured_token()
    token = configured_token or secrets.token_urlsafe()
    if not 0 <= port <= 65_535:
        raise TreeError(f"--port {port} is out of range", "choose a port up to 65535, or 0 for any free port")
    if data_directory and not data_directory.is_dir():
        raise TreeError(f"--data-dir {str(data_directory)!r} is not a directory", "create it, or omit the flag")

    with contextlib.closing(Database(database_path, data_directory, read_only)) as database:
        sys.tracebacklimit = 0  # pyarrow sends tracebacks to clients from GetSchema, and with UNIMPLEMENTED
        received_signals: list[int] = []
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda received, _: received_signals.append(received))
        if data_directory:
            os.chdir(data_directory)  # relative paths in client SQL resolve against it
        try:
            server = Server(database, f"{base_uri}:{port}", token, ServerLimits(), tls)
        except pa.ArrowException:
            hint = "choose another port or host" + (", or check the certificate and its key" if tls else "")
            raise TreeError(f"cannot listen on {base_uri}:{port}", hint) from None
        if not configured_token:
            print(f"Token: {token}")
        print(f"Listening on {base_uri}:{server.port}", flush=True)
        while not received_signals:
            time.sleep(0.1)
        has_stopped = server.stop_serving()
    if not has_stopped:
        os._exit(0)  # pyarrow cannot disconnect a client, and a normal exit would wait for it


def build_base_uri(host: str, has_tls: bool, insecure: bool) -> str:
    """Return the server's URI without its port. A non-loopback `host` requires `has_tls` or `insecure`."""
    host = host.strip("[]")
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if not (is_loopback or has_tls or insecure):
        reason = f"--host {host!r} is not a loopback address, so the token and the data would be sent unencrypted"
        raise TreeError(reason, "pass --tls-cert and --tls-key, or --insecure")
    return f"{'grpc+tls' if has_tls else 'grpc'}://{f'[{host}]' if ':' in host else host}"


def _read_configured_token() -> str:
    token = os.environ.get("DUCKDB_TREE_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise TreeError("DUCKDB_TREE_TOKEN is not a valid header value", "use printable ASCII characters")
    return token


def _read_tls_pair(certificate: Path | None, key: Path | None, data_dir: Path | None) -> tuple[bytes, bytes] | None:
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise TreeError("TLS requires a certificate and its private key", "pass both --tls-cert and --tls-key")
    if data_dir and key.resolve().is_relative_to(data_dir.resolve()):
        raise TreeError(f"clients could read the TLS key {str(key)!r}, which is in --data-dir", "move it elsewhere")
    return certificate.read_bytes(), key.read_bytes()
