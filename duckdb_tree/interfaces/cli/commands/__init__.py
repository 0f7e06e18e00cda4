"""One module for each subcommand. Its `add_parser(subparsers)` declares the arguments and sets `run_command`."""
