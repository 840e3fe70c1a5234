import json

import mxinit
from mxinit import MxinitError
from mxinit.initializers.config import MAX_BYTES

import mxnet as mx
import pytest

from tests.helpers import ROOT, randn, small_cnn

CLEAN = (ROOT / "examples" / "init.json").read_text()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (mx.init.Normal(0.5).dumps(), mxinit.Normal(0.5)),
        (mx.init.Xavier("gaussian").dumps(), mxinit.Xavier("gaussian")),
        (mx.init.Orthogonal(2).dumps(), mxinit.Orthogonal(2, per_gate=False, flat=True)),
        ('{"initializer": "uniform", "scale": 2}', mxinit.Uniform(2)),
        ("zeros", mxinit.Constant(0)),
        ('"One"', mxinit.Constant(1)),
        (" mxinit.kaiming\n", mxinit.Kaiming()),
        (mx.init.Bilinear().dumps(), mx.init.Bilinear()),
        (mx.init.LSTMBias(2).dumps(), mx.init.LSTMBias(2)),
    ],
)
def test_reads_mxnets_forms(text, expected):
    assert mxinit.loads(text) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.upper().replace("TRUE", "true"),
        lambda text: "\n" + json.dumps(json.loads(text), indent="\t", sort_keys=True) + "\n\n",
    ],
)
def test_files_as_editors_save_them(encoding, edit, tmp_path):
    (tmp_path / "é.json").write_bytes(edit(CLEAN).encode(encoding))
    assert mxinit.load(tmp_path / "é.json") == mxinit.loads(CLEAN)


def scheme(**rule):
    return json.dumps(["mxinit.scheme", {"rules": [{"init": "zeros", "index": 0}, rule]}])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            scheme(init="mxinit.kaimng"),
            "rule 2: unknown initializer.*Did you mean 'mxinit.kaiming'",
        ),
        (scheme(init="kaiming"), "Did you mean 'mxinit.kaiming'"),
        (scheme(init="os.system"), "unknown initializer"),
        (
            scheme(init=["normal", {"sigam": 1}]),
            "rule 2: normal: unknown key.*Did you mean 'sigma'",
        ),
        (scheme(init=["normal", {"sigma": -1}]), "rule 2: normal: sigma must be at least 0"),
        (scheme(init="zeros", pth="a"), "rule 2: unknown key 'pth'. Did you mean 'path'"),
        (scheme(init="zeros", layer="covn"), "rule 2: unknown layer.*Did you mean 'conv'"),
        (scheme(init="zeros", role="biases"), "rule 2: unknown role.*Did you mean 'bias'"),
        (scheme(layer="conv"), "rule 2: the key 'init' is missing"),
        (scheme(init="zeros", index=[1, 2, 3]), r"rule 2: index must be an integer or \[start"),
        (scheme(init="zeros", index=1.5), "rule 2: index must be an integer"),
        (scheme(init="zeros", index=-4), "rule 2.*matches no parameter.*3 weighted layers"),
        (scheme(init="zeros", path="4.wieght"), "rule 2.*no parameter. Did you mean '4.weight'"),
        (scheme(init="zeros", path="1.*"), "rule 2.*only parameters with the role beta or gamma"),
        (scheme(init="zeros", name="head_*"), r"rule 2 \(name='head_\*'\) matches no parameter"),
        (scheme(init="xavier", role="bias"), "rule 2.*needs a matrix.*0.bias is a vector"),
        ('["mxinit.scheme", {"rules": [\n{"init": "zeros"}\n{}]}]', "broken JSON at line 3"),
        ('["normal", {"sigma": 1, "sigma": 2}]', "'sigma' is given twice"),
        ('["normal", {"sigma": 1, "Sigma": 2}]', "given twice"),
        ('["normal", {"sigma": NaN}]', "must be finite"),
        ('{"rules": []}', r'Write a scheme as \["mxinit.scheme"'),
        ("", "broken JSON at line 1"),
        ("[" * 70 + "]" * 70, "nested deeper than the limit of 64"),
        ("[" * 10**6, "nested deeper than the limit of 64"),
        (json.dumps(["mxinit.scheme", {"rules": [0] * 10_001}]), "limit of 10000"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_bad_config_fails_before_anything_is_written(text, message):
    net = small_cnn()
    with pytest.raises(MxinitError, match=message):
        mxinit.initialize(net, text, randn(2, 3, 6, 6))
    with pytest.raises(MxinitError, match=message):
        mxinit.loads(text).bind(net)
    assert all(p._data is None and not p._deferred_init for p in net.collect_params().values())


def test_files_that_cannot_be_read(tmp_path):
    with pytest.raises(MxinitError, match="missing.json: No such file"):
        mxinit.load(tmp_path / "missing.json")
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(100 * MAX_BYTES)
    with pytest.raises(MxinitError, match="larger than the limit of 64 MiB"):
        mxinit.load(tmp_path / "huge.json")
    (tmp_path / "latin.json").write_bytes('["é", {}]'.encode("latin-1"))
    with pytest.raises(MxinitError, match="not UTF-8"):
        mxinit.load(tmp_path / "latin.json")


def test_an_index_that_was_written_as_a_float():
    assert mxinit.loads(scheme(init="zeros", index=-1.0)).rules[1].index == -1
