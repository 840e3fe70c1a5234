"""Weight initialization for Apache MXNet and Gluon.

On Python 3.12, import this package before `mxnet`.
"""

import importlib
from types import ModuleType

from . import _compat  # noqa: F401  (first: it makes mxnet importable)
from .comparing.compare import compare
from .comparing.comparison import Candidate, Comparison
from .diagnosis.diagnose import diagnose
from .diagnosis.findings import Diagnosis, Finding
from .diagnosis.recorder import ActivationRecorder
from .errors import MxinitError
from .initializers.base import Initializer
from .initializers.config import load, loads
from .initializers.constant import Constant, Keep
from .initializers.distributions import Normal, Sparse, TruncatedNormal, Uniform
from .initializers.fitted import Fitted, Seeded
from .initializers.gains import gain
from .initializers.layer_specific import Bilinear, LSTMBias
from .initializers.orthogonal import DeltaOrthogonal, Identity, Mirrored, Orthogonal
from .initializers.pretrained import Pretrained
from .initializers.standardized import Standardized
from .initializers.variance import Glorot, Kaiming, LeCun, VarianceScaling, Xavier
from .mlp import MLP
from .param import Layer, Param
from .recording.record import record
from .recording.trace import LayerStats, ParamStats, Trace
from .sampling import Distribution
from .schemes import presets
from .schemes.initialize import initialize
from .schemes.presets import KerasDefault, PyTorchDefault
from .schemes.report import Report
from .schemes.rule import Rule
from .schemes.scheme import Scheme
from .suggesting.calibrate import calibrate
from .suggesting.suggestion import suggest
from .watching.watch import watch

__version__ = "0.4.0"

__all__ = [
    "MLP",
    "ActivationRecorder",
    "Bilinear",
    "Candidate",
    "Comparison",
    "Constant",
    "DeltaOrthogonal",
    "Diagnosis",
    "Distribution",
    "Finding",
    "Fitted",
    "Glorot",
    "Identity",
    "Initializer",
    "Kaiming",
    "Keep",
    "KerasDefault",
    "LSTMBias",
    "Layer",
    "LayerStats",
    "LeCun",
    "Mirrored",
    "MxinitError",
    "Normal",
    "Orthogonal",
    "Param",
    "ParamStats",
    "Pretrained",
    "PyTorchDefault",
    "Report",
    "Rule",
    "Scheme",
    "Seeded",
    "Sparse",
    "Standardized",
    "Trace",
    "TruncatedNormal",
    "Uniform",
    "VarianceScaling",
    "Xavier",
    "calibrate",
    "compare",
    "diagnose",
    "gain",
    "initialize",
    "load",
    "loads",
    "presets",
    "record",
    "suggest",
    "watch",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # on first use, because matplotlib is slow to import
        return importlib.import_module(".plot", __name__)
    raise AttributeError(f"module 'mxinit' has no attribute {name!r}")
