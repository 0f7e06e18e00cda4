"""Limits on the resources that clients hold on the server. docs/limits.md lists them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    max_calls: int = 256
    max_sessions: int = 256
    max_prepared_statements: int = 1_024
    max_results: int = 256
    idle_timeout_seconds: float = 1_800
    max_spooled_bytes: int = 2**30  # for each unread result
