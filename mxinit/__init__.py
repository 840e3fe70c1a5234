"""Weight initialization for Apache MXNet and Gluon."""

from . import _compat  # noqa: F401, I001  (before anything imports mxnet)
from .analysis.callbacks import ActivationRecorder
from .analysis.record import record
from .analysis.trace import Trace
from .errors import MxinitError
from .experiments.mlp import MLP
from .initializers.config import load, loads
from .initializers.constant import Constant
from .initializers.distributions import Normal, Sparse, TruncatedNormal, Uniform
from .initializers.gains import gain
from .initializers.layer_specific import Bilinear, LSTMBias
from .initializers.orthogonal import DeltaOrthogonal, Identity, Mirrored, Orthogonal
from .initializers.variance import Glorot, Kaiming, LeCun, VarianceScaling, Xavier
from .schemes import presets
from .schemes.initialize import initialize
from .schemes.presets import KerasDefault, PyTorchDefault
from .schemes.report import Report
from .schemes.rule import Rule
from .schemes.scheme import Scheme

__version__ = "0.1.0"
