"""A private PostgreSQL server on loopback."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg


def find_server_directory():
    """Return the directory of PostgreSQL's programs, or None. Debian keeps them out of PATH."""
    paths = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return next((Path(path).resolve().parent for path in paths if path), None)


@contextlib.contextmanager
def connect_to_new_server(program_directory):
    user = "nobody" if os.name == "posix" and os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        password_path = Path(directory, "password")
        password_path.write_text(password := secrets.token_hex())
        for path in (directory, password_path) if user else ():
            shutil.chown(path, user)

        def run_program(name, *arguments):
            subprocess.run([program_directory / name, "-D", "data", *arguments], cwd=directory, user=user, check=True)

        run_program(
            "initdb", "--no-sync", "--no-locale", "-E", "UTF8", "-U", "test", "-A", "password", "--pwfile=password"
        )
        settings = f"-h 127.0.0.1 -p {port} -c unix_socket_directories= -c fsync=off -c jit=off"
        run_program("pg_ctl", "start", "-l", "server.log", "-o", settings)
        try:
            address = {"host": "127.0.0.1", "hostaddr": "127.0.0.1", "port": port, "dbname": "postgres"}
            with psycopg.connect(**address, user="test", password=password, autocommit=True) as connection:
                yield connection
        finally:
            run_program("pg_ctl", "stop", "-m", "immediate")
