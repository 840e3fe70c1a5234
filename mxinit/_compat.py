"""What MXNet needs in order to import."""

import importlib.util
import re
import sys
import warnings
from pathlib import Path

import numpy

_DEBIAN_PACKAGES = {"libgomp": "libgomp1", "libquadmath": "libquadmath0"}


def explain_load_failure(error: Exception) -> str:
    """Turn the dynamic loader's complaint into the name of what to install."""
    missing = re.search(r"(lib[\w+-]+)\.so[.\d]*(?=: cannot open)", str(error))
    if not missing:
        return f"MXNet's native library failed to load: {error}"
    package = _DEBIAN_PACKAGES.get(missing[1])
    hint = f" On Debian or Ubuntu: apt-get install {package}" if package else ""
    return f"MXNet needs the system library {missing[0]}, which is not installed.{hint}"


def explain_clash(site: Path) -> str:
    """How to mend the folder of packages `site`, if builds of MXNet have overwritten each other."""
    found = (
        re.fullmatch(r"(mxnet(_(cu\d+|mkl|native)\w*)?)-.*-info", p.name)
        for p in site.glob("mxnet*")
    )
    builds = sorted({match[1].replace("_", "-") for match in found if match})
    is_gutted = bool(builds) and not (site / "mxnet" / "__init__.py").exists()
    if len(builds) < 2 and not is_gutted:
        return ""
    if len(builds) < 2:
        fault = f"{builds[0]} has lost its files, as it does when another build is uninstalled"
    else:
        fault = f"{' and '.join(builds)} have the same files, and have overwritten each other"
    return (
        f"{fault}. Run `pip uninstall {' '.join(builds)}`, and install just one of them again, "
        f"such as `pip install {builds[-1]}`."
    )


def _find_clash() -> str:
    """Return advice if the installed builds of MXNet have damaged each other, or else ""."""
    spec = importlib.util.find_spec("mxnet")
    sites = [Path(spec.origin).parents[1]] if spec and spec.origin else map(Path, sys.path)
    for site in sites:
        advice = explain_clash(site)
        if advice:
            return advice
    return ""


def _import_mxnet() -> None:
    if int(numpy.__version__.split(".")[0]) > 1:
        raise ImportError(f"MXNet needs NumPy 1, not {numpy.__version__}: pip install 'numpy<2'")
    # NumPy 1.24 removed this alias. MXNet reads it on import and afterwards, so it has to stay.
    vars(numpy).setdefault("bool", bool)
    clash = _find_clash()
    try:
        from mxnet import gluon  # noqa: F401
    except Exception as failure:
        if clash or isinstance(failure, OSError):
            raise ImportError(clash or explain_load_failure(failure)) from failure
        raise
    if clash:
        warnings.warn(clash, stacklevel=2)


_import_mxnet()
