"""The result schemas of the evaluation functions, from which their SQL types derive. Importable without numba."""

import pyarrow as pa

_CLASSIFICATION_METRICS = ("accuracy", "baseline_accuracy", "balanced_accuracy", "macro_f1", "log_loss")
_POSITIVE_CLASS_METRICS = ("auc", "precision", "recall", "average_precision")
_METRICS = (*_CLASSIFICATION_METRICS, *_POSITIVE_CLASS_METRICS, "rmse", "mae", "r2")
_CONFUSION_COUNTS = ("true_positives", "false_positives", "false_negatives", "true_negatives")

METRICS_SCHEMA = pa.schema(
    {"row_count": pa.int64(), **dict.fromkeys(_METRICS, pa.float64()), "label": pa.string()}
    | dict.fromkeys(("brier_score", "calibration_error", "baseline_log_loss", "baseline_rmse"), pa.float64())
    | dict.fromkeys(("loss", "baseline_loss", "bias", "interval_coverage", "interval_width"), pa.float64())
)
EVALUATION_SCHEMA = METRICS_SCHEMA.insert(0, pa.field("segment", pa.string()))
FOLD_METRICS_SCHEMA = METRICS_SCHEMA.insert(0, pa.field("fold", pa.int32()))
CONFUSION_SCHEMA = pa.schema(
    {"actual": pa.string(), "predicted": pa.string(), "row_count": pa.int64(), "weight": pa.float64()}
)
THRESHOLD_SCHEMA = pa.schema(
    dict.fromkeys(
        ("threshold", *_CONFUSION_COUNTS, "precision", "recall", "false_positive_rate", "lift", "cost"), pa.float64()
    )
)

_DRIFT_METRICS = ("psi", "missing_rate", "training_missing_rate", "unseen_rate", "training_unseen_rate")
DRIFT_SCHEMA = pa.schema(
    {"feature": pa.string(), **dict.fromkeys(_DRIFT_METRICS, pa.float64()), "row_count": pa.int64()}
)
