"""What MXNet 1.9.1 needs in order to import."""

import re

import numpy

_DEBIAN_PACKAGES = {"libgomp": "libgomp1", "libquadmath": "libquadmath0"}


def explain_load_failure(error: OSError) -> str:
    """Turn the dynamic loader's complaint into the name of what to install."""
    missing = re.search(r"(lib[\w+-]+)\.so[.\d]*(?=: cannot open)", str(error))
    if not missing:
        return f"MXNet's native library failed to load: {error}"
    package = _DEBIAN_PACKAGES.get(missing[1])
    hint = f" On Debian or Ubuntu: apt-get install {package}" if package else ""
    return f"MXNet needs the system library {missing[0]}, which is not installed.{hint}"


# NumPy 1.24 removed this alias. MXNet reads it on import and afterwards, so it has to stay.
vars(numpy).setdefault("bool", bool)

try:
    import mxnet  # noqa: F401
except OSError as failure:
    raise ImportError(explain_load_failure(failure)) from None
