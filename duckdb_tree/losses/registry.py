"""The registry of losses. It imports a loss's module, and with it numba, only on demand."""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from duckdb_tree.losses.base import Loss


class LossSpec(NamedTuple):
    class_path: str  # "module:Class", relative to this package
    task: str = "regression"
    option_name: str | None = None  # the option that sets the loss's parameter
    takes_exposure: bool = False  # requires the log link


LOSSES = {
    "log_loss": LossSpec("log_loss:LogLoss", task="classification"),
    "squared_error": LossSpec("squared_error:SquaredError"),
    "quantile": LossSpec("quantile:QuantileLoss", option_name="quantile"),
    "poisson": LossSpec("tweedie:PoissonLoss", takes_exposure=True),
    "tweedie": LossSpec("tweedie:TweedieLoss", option_name="tweedie_power", takes_exposure=True),
    "gamma": LossSpec("gamma:GammaLoss", takes_exposure=True),
}
EXPOSURE_LOSS_NAMES = [name for name, spec in LOSSES.items() if spec.takes_exposure]


def get_default_loss_name(class_count: int) -> str:
    return "log_loss" if class_count else "squared_error"


def create_loss(options: Mapping[str, Any], class_count: int) -> Loss:
    """Return the loss that training options select. `class_count` is 0 for regression."""
    spec = LOSSES[options.get("loss") or get_default_loss_name(class_count)]
    if (spec.task == "classification") != bool(class_count):
        raise ValueError(f"the loss {options['loss']!r} does not apply to {class_count} classes")
    loss_class = pkgutil.resolve_name(f"duckdb_tree.losses.{spec.class_path}")
    if spec.task == "classification":
        return loss_class(class_count)
    if spec.option_name:
        return loss_class(float(options[spec.option_name]))
    return loss_class()
