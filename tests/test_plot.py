import mxinit
from mxinit import MxinitError, plot

import mxnet as mx
import numpy as np
import pytest

from benchmarks.workloads.nets import Transformer

X = np.random.RandomState(0).randn(32, 8)


def trace(depth, init, prefix=None):
    net = mxinit.MLP([8] * depth, prefix=prefix)
    mxinit.initialize(net, init, X, seed=0)
    return mxinit.record(net, X)


def test_depth_draws_each_trace():
    before, after = trace(9, mxinit.Normal()), trace(9, mxinit.Kaiming())
    forward, backward = plot.depth(before, after).axes
    assert list(forward.lines[0].get_ydata()) == [layer.signal for layer in before.layers]
    assert list(backward.lines[1].get_ydata()) == [layer.grad_std for layer in after.layers]


@pytest.mark.parametrize(("depth", "kind", "axes"), [(3, None, 6), (5, "relu", 5), (100, None, 4)])
def test_histograms_stay_few(depth, kind, axes):
    assert len(plot.histograms(trace(depth, mxinit.Kaiming()), kind).axes) == axes


# The matplotlib of Python 3.9 uses pyparsing names whose deprecation is a UserWarning.
@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("init", [mxinit.Constant(0), mxinit.Normal(1e30)])
@pytest.mark.parametrize("depth", [2, 7])
def test_dead_and_overflowing_nets_with_markup_in_their_names(init, depth):
    result = trace(depth, init, prefix=r"_$\nonsense$_")
    figures = (
        plot.depth(result, labels=["_$^$"]),
        plot.histograms(result),
        plot.training([result] * 2),
    )
    assert all(figure._repr_png_().startswith(b"\x89PNG") for figure in figures)
    assert len(figures[0].axes[0].get_legend().texts) == 1


def test_training_uses_the_recorded_steps():
    net = mxinit.MLP([8])
    mxinit.initialize(net, mxinit.Kaiming(), X)
    recorder = mxinit.ActivationRecorder(net, every=3)
    with pytest.raises(MxinitError, match="nothing was recorded"):
        plot.training(recorder)
    for _ in range(7):
        recorder.observe(X)
    assert list(plot.training(recorder).axes[0].lines[0].get_xdata()) == [0, 3, 6]


def test_depth_follows_the_main_path_and_training_shows_the_loss():
    net, tokens = Transformer(3, True), np.arange(32).reshape(4, 8) % 10
    mxinit.initialize(net, mxinit.Normal(0.1), tokens)
    result = mxinit.record(net, tokens, loss=lambda out: out.square())
    names = [label.get_text() for label in plot.depth(result).axes[0].get_xticklabels()]
    assert len(names) == 9 and not any("softmax" in name or "relu" in name for name in names)
    assert list(plot.training([result] * 2).axes[0].lines[0].get_ydata()) == [result.loss] * 2


def test_report():
    report = mxinit.initialize(mxinit.MLP([50], 9), mxinit.LeCun(), X)
    intended = plot.report(report).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(intended, [8**-0.5, 50**-0.5])


def test_the_depth_plot_has_the_encoder_and_the_training_plot_names_the_outlier():
    class Translator(mx.gluon.Block):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mxinit.MLP([8] * 2), mxinit.MLP([8] * 5)

        def forward(self, source, target):
            return self.decoder(target) + self.encoder(source)

    net, x = Translator(), mx.nd.random.randn(16, 8)
    mxinit.initialize(net, mxinit.Kaiming(), x, x)
    net.decoder.hidden[4].weight.set_data(net.decoder.hidden[4].weight.data() * 1e-6)
    trace = mxinit.record(net, x, x)
    ticks = [label.get_text() for label in plot.depth(trace).axes[0].get_xticklabels()]
    assert {"encoder.hidden.0", "decoder.hidden.0"} <= set(ticks)
    named = [text.get_text() for text in plot.training([trace], "signal").axes[0].legend_.texts]
    assert "decoder.hidden.4" in named and len(named) == 4
