"""Remember the biases that mxinit has drawn, which would otherwise look as if they had learned."""

from __future__ import annotations

from collections import deque

import numpy as np

_recent: deque[int] = deque(maxlen=20_000)


def note_fresh(values: np.ndarray) -> None:
    """Remember `values`, if they are a vector that is not constant."""
    if values.ndim == 1 and values.any() and (values.size == 1 or np.ptp(values)):
        _recent.append(hash(values.tobytes()))


def is_fresh(values: np.ndarray) -> bool:
    """Whether mxinit has drawn exactly these values in this process."""
    return hash(values.tobytes()) in _recent
