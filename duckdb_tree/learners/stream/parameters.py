"""A stream tree's limits, option defaults and kernel parameters. See docs/limits.md and docs/streams.md."""

from statistics import NormalDist
from typing import Any, NamedTuple

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.options import Options

MAX_STREAM_CLASSES = 256
MAX_STREAM_CATEGORIES = 1_000  # also the index that all further categories share
MAX_STREAM_LEAVES = 100_000
MAX_STREAM_COUNTS = 2**30  # leaves × classes × bins

BOUNDS = ("observed", "gaussian", "mcdiarmid", "hoeffding")
OBSERVED, GAUSSIAN, MCDIARMID, HOEFFDING = range(4)
STORED_OPTIONS = ("bound", "alpha", "tie", "check_every", "leaves", "max_depth", "max_leaves", "smoothing")
DEFAULT_SMOOTHING = 32.0

_DEFAULT_MAX_LEAVES = 2_000
_DEFAULT_MAX_HISTOGRAMS = 100_000  # leaves × features


def resolve_defaults(options: Options, feature_count: int) -> dict[str, Any]:
    """Return a value for each of STORED_OPTIONS. The model stores them, so that updates use the same values."""
    if (options.max_leaves or 0) > MAX_STREAM_LEAVES:
        raise TreeError(
            t"{Argument('max_leaves')} must be at most {MAX_STREAM_LEAVES:,} for a stream tree, "
            t"got {options.max_leaves:,}",
            "pass a smaller value",
        )
    is_published_bound = options.bound != "observed"
    defaults = {
        "alpha": 1e-7 if is_published_bound else 0.05,
        "tie": 0.05 if is_published_bound else 0.2,
        "check_every": 200,
        "smoothing": DEFAULT_SMOOTHING,
        "max_leaves": min(_DEFAULT_MAX_LEAVES, _DEFAULT_MAX_HISTOGRAMS // feature_count),
    }
    return {name: defaults[name] if (value := getattr(options, name)) is None else value for name in STORED_OPTIONS}


class StreamParameters(NamedTuple):
    """The resolved options, in types that kernels accept."""

    bound: int  # index into BOUNDS
    alpha: float
    normal_quantile: float  # at 1 − alpha
    tie: float
    check_every: int
    has_adaptive_leaves: bool
    max_depth: int
    max_leaves: int

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> StreamParameters:
        return cls(
            bound=BOUNDS.index(options["bound"]),
            normal_quantile=-NormalDist().inv_cdf(options["alpha"]),
            has_adaptive_leaves=options["leaves"] == "adaptive",
            **{name: options[name] for name in ("alpha", "tie", "check_every", "max_depth", "max_leaves")},
        )
