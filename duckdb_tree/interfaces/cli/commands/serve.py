"""duckdb-tree serve"""

import argparse
from pathlib import Path


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="serve a database over Arrow Flight and Flight SQL",
        epilog="Clients need the token in DUCKDB_TREE_TOKEN. Without that variable, one is generated and printed.",
    )
    parser.add_argument("--db", default=":memory:", metavar="FILE", help="a database file; by default one in memory")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on; by default %(default)s")
    parser.add_argument("--port", type=int, default=8815, help="by default %(default)s; 0 takes any free port")
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help="the only directory that clients can access")
    parser.add_argument("--read-only", action="store_true", help="let clients change neither tables nor files")
    parser.add_argument("--tls-cert", type=Path, metavar="FILE", help="a certificate chain, as PEM")
    parser.add_argument("--tls-key", type=Path, metavar="FILE", help="the certificate's private key, as PEM")
    parser.add_argument("--insecure", action="store_true", help="allow an address other than loopback without TLS")
    parser.set_defaults(run_command=_serve_database)


def _serve_database(arguments: argparse.Namespace) -> None:
    from duckdb_tree.interfaces.flight.process import run_server  # gRPC and numba would slow every command's start

    run_server(
        database_path=arguments.db,
        host=arguments.host,
        port=arguments.port,
        data_directory=arguments.data_dir,
        read_only=arguments.read_only,
        tls_certificate_path=arguments.tls_cert,
        tls_key_path=arguments.tls_key,
        insecure=arguments.insecure,
    )
