"""An estimator's parameters, which are generated from its learner's options."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numba
import numpy as np

from duckdb_tree.errors import Argument, TreeError, suggest_name
from duckdb_tree.learners.registry import LEARNERS
from duckdb_tree.options import OPTION_SPECS
from duckdb_tree.runtime.cpus import get_cpu_count

_PARAMETER_BY_OPTION = {"seed": "random_state"}
_N_JOBS_DESCRIPTION = "The number of threads. -1 is all cores. Default: all cores, or a joblib worker's share."


def generate_parameters[Estimator: type](kind: str, **descriptions: str) -> Callable[[Estimator], Estimator]:
    """Return a class decorator that adds `__init__` and documents its parameters, whose default is None.

    They are the options of the learner `kind`, `n_jobs`, and the keys of `descriptions`.
    """

    def decorate_class(estimator_class: Any) -> Any:
        learner = LEARNERS[kind]
        option_names = [name for name in learner.option_names if name not in estimator_class._omitted_options]
        description_by_parameter = {get_parameter_name(name): _describe_option(name) for name in option_names}
        description_by_parameter |= {**descriptions, "n_jobs": _N_JOBS_DESCRIPTION}

        estimator_class._learner = learner
        estimator_class._option_names = option_names
        estimator_class.__init__ = _create_constructor(estimator_class.__name__, list(description_by_parameter))
        for name in description_by_parameter:
            setattr(estimator_class, name, None)  # for a pickle from a release that lacked the parameter
        entries = (f"{name} : default=None\n    {text}" for name, text in description_by_parameter.items())
        estimator_class.__doc__ = "\n".join([estimator_class.__doc__ or "", "", "Parameters", "----------", *entries])
        return estimator_class

    return decorate_class


def get_parameter_name(option_name: str) -> str:
    return _PARAMETER_BY_OPTION.get(option_name, option_name)


def format_python_argument(argument: Argument) -> str:
    name = get_parameter_name(argument.name)
    return name if argument.value is None else f"{name}={argument.value!r}"


def convert_parameter(value: Any) -> Any:
    """Return a parameter's value in built-in types. Searches pass NumPy's, and users pass pandas' column indexes."""
    if isinstance(value, np.random.RandomState):
        return int(value.randint(np.iinfo(np.int32).max))
    if isinstance(value, Mapping):
        return {convert_parameter(key): convert_parameter(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(convert_parameter, value))
    return value.tolist() if hasattr(value, "tolist") else value


def resolve_thread_count(n_jobs: Any) -> int:
    if n_jobs is None:
        return min(get_cpu_count(), numba.config.NUMBA_NUM_THREADS)  # joblib sets that variable in its workers
    if not isinstance(n_jobs, numbers.Integral) or n_jobs == 0:
        raise TreeError(f"n_jobs cannot be {n_jobs!r}", "pass a number of threads, or -1 for all cores")
    return int(n_jobs) if int(n_jobs) > 0 else max(get_cpu_count() + 1 + int(n_jobs), 1)


def _describe_option(name: str) -> str:
    spec = OPTION_SPECS[name]
    return f"{spec.description} Accepts {spec.domain.description}. Default: {spec.default_text}."


def _create_constructor(class_name: str, parameter_names: list[str]) -> Callable[..., None]:
    """scikit-learn finds the parameters in the signature of `__init__`."""

    def __init__(self: Any, **arguments: Any) -> None:
        for name in parameter_names:
            setattr(self, name, arguments.pop(name, None))
        if arguments:
            name = next(iter(arguments))
            raise TypeError(f"{class_name} has no parameter {name!r}; {_suggest_parameter(name, parameter_names)}")

    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in parameter_names]
    signature = inspect.Signature([inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD), *keywords])
    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__


def _suggest_parameter(name: str, parameter_names: list[str]) -> str:
    """Recognize the names of scikit-learn and LightGBM, such as n_estimators, before misspellings."""
    for option_name, spec in OPTION_SPECS.items():
        parameter_name = get_parameter_name(option_name)
        if parameter_name in parameter_names and name in (spec.sklearn_equivalent, spec.lightgbm_equivalent):
            return f"did you mean {parameter_name!r}?"
    return suggest_name(name, parameter_names)
