"""Fill NumPy buffers with random values. This module does not import MXNet.

A buffer is filled in blocks. Each block has its own generator state, hashed from the key and
the block's number, so values do not depend on which thread fills it. Only SFC64's raw bits are
used: NumPy keeps those stable between versions, but not its distribution methods.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import MxinitError
from .threads import in_parallel

# Part of what a seed means: another size gives other values.
BLOCK = 1 << 17

_SIGNED = {4: np.int32, 8: np.int64}
_UNSIGNED = {4: np.uint32, 8: np.uint64}


def subkey(key: bytes, label: object) -> bytes:
    """The key of a stream that is independent of `key` and of every other label."""
    return hashlib.blake2b(key + b"/" + str(label).encode(), digest_size=32).digest()


@dataclass(frozen=True)
class Distribution:
    """mean + scale * z, where z is uniform on [-1, 1], or standard normal cut at ±`cut`.

    `Distribution(0.02).fill(out, key)` is the fast way for an initializer to draw its values.
    """

    scale: float
    mean: float = 0.0
    uniform: bool = False
    cut: float = math.inf

    @property
    def std(self) -> float:
        """The standard deviation of the values."""
        if self.uniform:
            return self.scale / math.sqrt(3)
        if self.cut > 40:
            return self.scale
        if self.cut < 1e-3:  # flat by now, and the formula below cancels to nothing
            return self.scale * self.cut / math.sqrt(3)
        density = math.exp(-(self.cut**2) / 2) / math.sqrt(2 * math.pi)
        return self.scale * math.sqrt(1 - 2 * self.cut * density / math.erf(self.cut / 2**0.5))

    @property
    def reach(self) -> float:
        """No value is further than this from the mean. 64 random bits end at 9.5 sigmas."""
        return self.scale * (1 if self.uniform else min(self.cut, 10))

    def fill(self, out: np.ndarray, key: bytes) -> None:
        """Fill a float array with the values that `key` stands for."""
        if out.dtype.kind != "f":
            raise MxinitError(f"a Distribution needs a float parameter, not one of {out.dtype}")
        if not out.flags.c_contiguous:
            values = np.empty(out.shape, out.dtype)
            self.fill(values, key)
            out[...] = values
            return
        flat = out.reshape(-1)
        bounds = self._representable_bounds(out.dtype) if self._is_bounded else None

        def fill_block(number: int) -> None:
            block = flat[number * BLOCK : (number + 1) * BLOCK]
            values = np.empty(block.size, np.float32) if block.itemsize == 2 else block
            self._draw(values, subkey(key, number))
            if bounds and (values.min() < bounds[0] or values.max() > bounds[1]):
                np.clip(values, *bounds, out=values)
            if values is not block:
                block[:] = values

        in_parallel(fill_block, math.ceil(flat.size / BLOCK))

    @property
    def _is_bounded(self) -> bool:
        return self.uniform or self.cut < 10

    def _draw(self, values: np.ndarray, key: bytes) -> None:
        """Fill one block of float32 or float64 values."""
        try:
            sampler = _idle_samplers.pop()
        except IndexError:
            sampler = _Sampler()
        sampler.seed(key)
        if self.uniform:
            sampler.uniform(values)
            values *= self.scale
        elif self._is_bounded:
            sampler.truncated_normal(values, self.cut)
            values *= self.scale
        else:
            sampler.normal(values, self.scale)
        _idle_samplers.append(sampler)
        if self.mean:
            values += self.mean

    def _representable_bounds(self, dtype: np.dtype) -> tuple[float, float] | None:
        """The bounds rounded inward, so that rounding a value cannot carry it outside."""
        low = self.mean - self.reach
        high = self.mean + self.reach
        first = dtype.type(low)
        last = dtype.type(high)
        if float(first) < low:
            first = np.nextafter(first, dtype.type(np.inf))
        if float(last) > high:
            last = np.nextafter(last, dtype.type(-np.inf))
        return (float(first), float(last)) if first <= last else None


class _Sampler:
    """A generator and its scratch memory. Both are slow to make, so idle ones are kept."""

    def __init__(self) -> None:
        self._bits = np.random.SFC64(0)
        self._scratch = np.empty(BLOCK // 2)

    def seed(self, key: bytes) -> None:
        state: Any = {"state": np.frombuffer(key, "<u8")}
        self._bits.state = {
            "bit_generator": "SFC64",
            "state": state,
            "has_uint32": 0,
            "uinteger": 0,
        }

    def _words(self, count: int, size: int) -> np.ndarray:
        """`count` random signed integers of `size` bytes."""
        raw = self._bits.random_raw(math.ceil(count * size / 8))
        return raw.view(_SIGNED[size])[:count]

    def uniform(self, out: np.ndarray) -> None:
        words = self._words(out.size, out.itemsize)
        np.multiply(words, 2.0 ** (1 - 8 * out.itemsize), out, dtype=out.dtype)

    def normal(self, out: np.ndarray, scale: float = 1.0) -> None:
        """Box-Muller: unlike NumPy's ziggurat, every step of it is a SIMD loop."""
        pairs = (out.size + 1) // 2
        unit = 2.0 ** (-8 * out.itemsize)
        words = self._words(2 * pairs, out.itemsize)
        # Apart from `out`: NumPy drops SIMD when an input so much as touches the output.
        angle = self._scratch.view(out.dtype)[:pairs]
        np.multiply(words[pairs:], 2 * math.pi * unit, angle, dtype=out.dtype)
        first = out[:pairs]
        second = out[pairs:]
        np.cos(angle, first)
        np.sin(angle[: second.size], second)
        radius = angle  # the angles are used up, so their memory is free
        np.multiply(words[:pairs].view(_UNSIGNED[out.itemsize]), unit, radius, dtype=out.dtype)
        radius += unit / 2
        np.log(radius, radius)
        radius *= -2.0
        np.sqrt(radius, radius)
        radius *= scale
        first *= radius
        second *= radius[: second.size]

    def truncated_normal(self, out: np.ndarray, cut: float) -> None:
        """Rejection sampling, from whichever proposal is accepted at least two times in three."""
        rejected = np.flatnonzero(self._propose(out, cut))
        while rejected.size:
            retry = np.empty(rejected.size, out.dtype)
            again = self._propose(retry, cut)
            out[rejected] = retry
            rejected = rejected[again]

    def _propose(self, values: np.ndarray, cut: float) -> np.ndarray:
        """Fill `values`, and say which of them to draw again."""
        if cut >= 1:
            self.normal(values)
            return np.abs(values) > cut
        threshold = np.empty_like(values)
        self.uniform(values)
        self.uniform(threshold)
        values *= cut
        return np.abs(threshold) > np.exp(-(values**2) / 2)


_idle_samplers: list[_Sampler] = []


def orthogonal(rows: int, columns: int, dtype: np.dtype, key: bytes) -> np.ndarray:
    """A matrix drawn uniformly from those with orthonormal rows, or columns if it is tall.

    The Householder vectors in the QR decomposition of a Gaussian matrix are themselves Gaussian
    (Stewart 1980), so they are drawn directly and only Q is computed.
    """
    from scipy.linalg import get_lapack_funcs  # slow to import

    short, long = sorted((rows, columns))
    vectors = np.empty((short, long), np.promote_types(dtype, np.float32))
    Distribution(1.0).fill(vectors, key)
    vectors[np.tri(short, long, -1, dtype=bool)] = 0
    lead = vectors.diagonal().astype(np.float64)
    norm = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    image = -np.copysign(np.maximum(norm, 1e-30), lead)  # where each reflection sends its vector
    vectors /= (lead - image).astype(vectors.dtype)[:, None]
    weights = np.where(norm > 0, 1 - lead / image, 0).astype(vectors.dtype)
    (orgqr,) = get_lapack_funcs(("orgqr",), (vectors,))
    q = orgqr(vectors.T, weights, lwork=64 * short, overwrite_a=True)[0]
    q *= np.sign(image).astype(q.dtype)  # LAPACK's sign convention would bias the result
    return q.T if rows <= columns else q
