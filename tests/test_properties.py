import contextlib
import json

import mxinit
from mxinit import MxinitError, Rule, Scheme
from mxinit.param import LAYER_KINDS, ROLE_ENDINGS

import mxnet as mx
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.helpers import same, small_cnn, weights

quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)

reals = st.floats(allow_nan=False, allow_infinity=False)
sizes = st.floats(0, 10) | st.floats(min_value=0, allow_infinity=False)
gains = sizes | st.sampled_from(["relu", "Tanh", "leaky"])
kinds, factors = st.sampled_from(["uniform", "gaussian"]), st.sampled_from(["in", "out", "avg"])
initializers = st.one_of(
    st.builds(mxinit.Uniform, sizes, mean=reals),
    st.builds(mxinit.Normal, sizes, mean=reals),
    st.builds(mxinit.TruncatedNormal, sizes, mean=reals, cut=st.floats(1e-9, 1e9)),
    st.builds(mxinit.Constant, reals | arrays(float, array_shapes(max_side=3), elements=reals)),
    st.builds(mxinit.Xavier, kinds, factors, sizes),
    st.builds(mxinit.VarianceScaling, sizes, kinds | st.just("truncated"), factors),
    st.builds(mxinit.Glorot, kinds, gains),
    st.builds(mxinit.Kaiming, kinds, factors, gains),
    st.builds(mxinit.LeCun, kinds),
    st.builds(mxinit.Orthogonal, gains, st.booleans()),
    st.builds(mxinit.DeltaOrthogonal, gains) | st.builds(mxinit.Identity, gains),
    st.builds(mxinit.Mirrored, st.booleans(), st.booleans(), gains),
    st.builds(mxinit.Sparse, st.floats(0, 1), sizes),
    st.builds(mxinit.LSTMBias, reals),
    st.sampled_from([mxinit.Bilinear(), mxinit.PyTorchDefault(), mxinit.KerasDefault()]),
)
globs = st.sampled_from(["*", "*bias", "4.*", "*weight"]) | st.text(min_size=1, max_size=5)
places = st.integers(-4, 4)
selectors = st.fixed_dictionaries(
    {},
    optional={
        "name": globs,
        "path": globs,
        "role": st.sampled_from(list(ROLE_ENDINGS)),
        "layer": st.sampled_from(LAYER_KINDS),
        "index": places | st.tuples(places, places | st.none()),
    },
)


def schemes_of(inits):
    inits |= st.sampled_from([mx.init.Bilinear(), mx.init.LSTMBias(2), mx.init.One()])
    rules = st.builds(lambda init, chosen: Rule(init, **chosen), inits, selectors)
    return st.builds(Scheme, st.lists(rules, max_size=3), st.none() | inits)


schemes = schemes_of(initializers | schemes_of(initializers))


def state(value):
    """All that an object holds. `==` would not do, as it compares `dumps()`."""
    if isinstance(value, (mx.init.Initializer, Rule)):
        held = {key: item for key, item in vars(value).items() if not key.startswith("_")}
        return type(value), {key: state(item) for key, item in held.items() if key != "kwargs"}
    if isinstance(value, (list, tuple)):
        return [state(item) for item in value]
    return (value.shape, value.tolist()) if isinstance(value, np.ndarray) else value


@quick
@given(initializers | schemes)
def test_anything_survives_dumps_and_loads(init):
    text = init.dumps()
    for twin in (mxinit.loads(text), mx.init.create(text), eval(repr(init), vars(mxinit))):
        assert state(twin) == state(init)


names = st.sampled_from(sorted(mx.registry.get_registry(mx.init.Initializer)))
keys = st.sampled_from(
    ["init", "rules", "default", "index", "step", "path", "role", "value", "gain", "sigma"]
    + ["scale", "slope", "inputs", "rnd_type", "forget_bias", "sparsity", "initializer"]
)
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | names,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3)
        | st.tuples(names | st.just("mxinit.scheme"), st.dictionaries(keys, inner, max_size=2))
    ),
    max_leaves=8,
)


@settings(quick, max_examples=600)
@given(documents.map(json.dumps) | st.binary(max_size=12))
def test_any_json_loads_or_raises_our_error(text):
    with contextlib.suppress(MxinitError):
        assert isinstance(mxinit.loads(text), mx.init.Initializer)


@quick
@given(schemes | initializers, st.booleans())
def test_initialize_gives_finite_weights_or_changes_nothing(init, force):
    net = small_cnn()
    mxinit.initialize(net, mxinit.Normal(), np.zeros((1, 2, 3, 3)), seed=0)
    before = weights(net)
    try:
        mxinit.initialize(net, init, seed=1, force=force)
    except MxinitError:
        assert same(weights(net), before)
    else:
        assert force and all(np.isfinite(values).all() for values in weights(net).values())
