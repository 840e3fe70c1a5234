"""The steps that `Pretrained` saves a net that has grown, measured as in `benchmarks.steps`.

The old net has had 2,000 steps, which are not counted. A wider net is compared with the best usual
initializer. One with more inputs, words or blocks is compared with loading only what fits.
"""

import math
from functools import partial

import mxinit

import mxnet as mx
import numpy as np
from mxnet import gluon
from tabulate import tabulate

from benchmarks import real_nets, steps
from benchmarks.outcomes import FOLDER, on_each_core
from benchmarks.workloads.nets import dense

OLD_STEPS, OLD_WORDS = 2000, 1000


def upper_half(images):
    return images[:, :, : images.shape[2] // 2]


def common_words(ids):
    return np.where(ids < OLD_WORDS, ids, 0)


# For each change: the net as it is now, the old one, and what that saw of the inputs.
WIDER = {
    "MLP": ("MLP, SGD", partial(dense, 3, 10, width=64), None),
    "CNN": ("CNN", partial(real_nets.cnn, 8), None),
    "BatchNorm CNN": ("BatchNorm CNN", partial(real_nets.batchnorm_cnn, 2), None),
    "ResNet": ("ResNet", partial(real_nets.resnet, 8), None),
    "Vision Transformer": ("Vision Transformer", partial(real_nets.vision_transformer, 16), None),
    "LSTM": ("LSTM on letters", partial(real_nets.recurrent_letters, gluon.rnn.LSTM, 12), None),
}
MORE = {
    "more inputs": ("MLP, Adam", partial(dense, 5, 10), upper_half),
    "more words": ("GRU tagger", partial(real_nets.tagger, OLD_WORDS), common_words),
    "more blocks": ("ResNet", partial(real_nets.resnet, has_second_block=False), None),
}


def old_checkpoint(change):
    name, make, view = {**WIDER, **MORE}[change]
    path = FOLDER / f"old {change}.params"
    if not path.exists():
        inputs, labels = steps.NETS[name][1]()
        data = view(inputs) if view else inputs, labels
        steps.NETS[change + ", old"] = make, lambda: data, *steps.NETS[name][2:]
        rival, rate = steps.best_rival(name)
        mx.random.seed(0)
        net = steps.initialized(change + ", old", rival, 0)
        steps.fit(net, change + ", old", rate / 2, OLD_STEPS, len(steps.SEEDS))
        net.save_parameters(str(path))
    return str(path)


def only_what_fits(name, file, default):
    net = steps.initialized(name, "Xavier", 0)
    old, rules = mx.nd.load(file), []
    for path, param in net._collect_params_with_prefix().items():
        if path in old and old[path].shape == param.shape:
            rules.append(mxinit.Rule(mxinit.Pretrained(file), path=path))
    return mxinit.Scheme(rules, default).dumps()


def judge(change):
    name, file = {**WIDER, **MORE}[change][0], old_checkpoint(change)
    ours = mxinit.Pretrained(file, default=mxinit.Xavier(), resize=True).dumps()
    rival = only_what_fits(name, file, mxinit.Xavier()) if change in MORE else None
    return [change, *steps.step_factor(name, ours, rival)[1:]]


def main():
    for changes in (WIDER, MORE):
        rows = on_each_core(judge, list(changes))
        print(tabulate(rows, ["Change", "Step factor", "Our loss", "Its loss"], "github", ".4g"))
        print(f"geometric mean: {math.exp(np.mean([math.log(row[1]) for row in rows])):.2f}\n")


if __name__ == "__main__":
    main()
