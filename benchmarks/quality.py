"""Statistical checks of the samplers. The tests run the same ones on fewer values."""

import mxinit
from mxinit.sampling import BLOCK

import mxnet as mx
import numpy as np
from scipy import stats

SAMPLERS = {
    "Normal": (mxinit.Normal(1), stats.norm()),
    "Uniform": (mxinit.Uniform(1), stats.uniform(-1, 2)),
    "Truncated normal": (mxinit.TruncatedNormal(1), stats.truncnorm(-2, 2)),
}
LIMIT = 4.5  # standard errors; chance exceeds it once in 150,000 checks


def draw(init, size, dtype):
    array = mx.nd.empty((size,), dtype=dtype)
    init(mx.init.InitDesc("layer_weight"), array)
    return array.asnumpy().astype(np.float64)


def scores(name, size, dtype="float32"):
    """How many standard errors each statistic is from theory."""
    init, law = SAMPLERS[name]
    values, result = draw(init, size, dtype), {}
    power = np.ones(size)
    for order in (1, 2, 3, 4):
        power *= values
        spread = np.sqrt((law.moment(2 * order) - law.moment(order) ** 2) / size)
        result[f"moment {order}"] = (power.mean() - law.moment(order)) / spread
    for sigmas in (0.5, 1, 1.5, 2, 3, 4, 5):
        edge = sigmas * law.std()
        for side, count in (("above", (values > edge).sum()), ("below", (values < -edge).sum())):
            # Exact, because the counts at 5 sigmas are small.
            p = stats.binomtest(int(count), size, law.sf(edge)).pvalue
            result[f"{side} {sigmas} sigmas"] = stats.norm.isf(p / 2)
    # Box-Muller pairs the halves of a block, and threads take alternate blocks.
    lags = {"neighbours": 1, "halves": BLOCK // 2, "blocks": BLOCK, "threads": 2 * BLOCK}
    pairs = {label: (values[:-lag], values[lag:]) for label, lag in lags.items()}
    pairs["tensor halves"] = values[: size // 2], values[size - size // 2 :]
    pairs["tensors"] = values, draw(init, size, dtype)
    for label, (a, b) in pairs.items():
        result[label] = a @ b / law.var() / len(a) ** 0.5
        a, b = a * a - law.var(), b * b - law.var()
        result[f"{label}, squared"] = a @ b / (law.moment(4) - law.var() ** 2) / len(a) ** 0.5
    return result


def quality():
    mx.random.seed(0)
    for name in SAMPLERS:
        result = scores(name, 10**8)
        worst = max(abs(score) for score in result.values())
        summary = f"worst of {len(result)} statistics: {worst:.1f} standard errors"
        yield f"{name}, 10⁸ values", summary
