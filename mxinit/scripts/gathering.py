"""`suggest` for a script, from the batches that its loop takes while the updates are skipped."""

from __future__ import annotations

import zlib
from glob import escape

from mxnet import gluon

from ..diagnosis.sample import Sample
from ..errors import MxinitError
from ..initializers.constant import Keep
from ..model import GluonModel
from ..param import Param
from ..replica import describe
from ..schemes.resolver import ORIGIN_DEFAULT, Resolver
from ..schemes.rule import Rule
from ..schemes.scheme import Scheme
from ..schemes.scopes import live_blocks
from ..suggesting.fitting import MAX_SAMPLES
from ..suggesting.suggestion import suggest_for
from ..training.epochs import SeenRows
from ..watching.steps import Step
from ..watching.watch import Watch

_MAX_BATCHES = 256


class Gathering:
    """Takes the first net's batches after some `skipped_steps`, until they begin to recur."""

    def __init__(self, watch: Watch, skipped_steps: int) -> None:
        watch.passes.skips_updates = True
        watch.schedule.every = 1
        self._watch = watch
        self._skipped_steps = skipped_steps
        self._first: Sample | None = None
        self._samples: list[Sample] = []
        self._seen = SeenRows()
        self._rows = 0
        self._is_alone = True  # the script has no other net

    def add(self, step: Step) -> bool:
        """Take in a step, and say whether more are wanted."""
        sample = step.first_pass.sample
        if step.run.makes_its_own_data:
            raise MxinitError("the net makes its own training data, which mxinit cannot follow")
        if not sample:
            return step.run.steps < _MAX_BATCHES
        if not self._first:
            self._first = step.run.run.first
            self._is_alone = _is_the_only_net(sample.model)
        assert self._first
        if step.run.run.first is not self._first:
            return step.run.steps < _MAX_BATCHES and self._watch.steps.count < 2 * _MAX_BATCHES
        inputs = sample.inputs_and_labels()[0]
        if not self._seen.is_new(inputs) and sample.step > 0:
            return False
        if sample.step >= self._skipped_steps:
            self._samples.append(sample)
            self._rows += len(inputs[0]) if inputs else 1
        return self._rows < MAX_SAMPLES and len(self._samples) < _MAX_BATCHES

    def suggestion(self) -> Scheme:
        """The scheme for the net as it was before its first step."""
        first = self._first
        if not first or not first.snapshot:
            raise MxinitError("it trains no block and no Module")
        samples = self._samples or [first]
        items = [(tuple(sample.data), sample.label) for sample in samples]
        # The draws that the script has made say which seed it has.
        weights = first.snapshot.values().values()
        seed = zlib.crc32(b"".join(x.asnumpy().reshape(-1)[:8].tobytes() for x in weights))
        scheme = suggest_for(
            first.snapshot, items, first.loss, None, seed, lead=(tuple(first.data), first.label)
        )
        if self._is_alone:
            return scheme
        return _by_name(scheme, describe(first.snapshot, first.data))


def _is_the_only_net(model: object) -> bool:
    """Whether paths and positions in `model` are those of the script's one net."""
    if not isinstance(model, gluon.Block):
        return not getattr(model, "inputs_need_grad", False)  # it is one of a chain
    own = set(GluonModel(model).parameters)
    blocks = [block for block in live_blocks.values() if "_params" in vars(block)]
    in_use = (p for block in blocks for p in block.params.values() if p._data or p._deferred_init)
    return not getattr(model, "is_replay", False) and all(param.name in own for param in in_use)


def _by_name(scheme: Scheme, params: dict[str, Param]) -> Scheme:
    """The same values with a rule for each parameter's name, which needs no whole model."""
    resolver = Resolver(scheme, params, GluonModel.default_scale)
    rules = []
    for name in params:
        for chosen in resolver.assignments(name):
            param = chosen.param
            if param.role != "constant" and (chosen.by_rule or chosen.origin == ORIGIN_DEFAULT):
                role = None if isinstance(chosen.init, Keep) else param.role
                rules.append(Rule(chosen.init, name=escape(param.name), role=role))
    return Scheme(rules)
