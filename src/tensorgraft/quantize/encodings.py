"""Chooses the scales and zero points of int8 tensors from statistics."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorgraft.layers import reference
from tensorgraft.layers.expression import Apply, Constant, Load, walk
from tensorgraft.layers.layer import Conv, Copy, Layer, Pointwise, Pool
from tensorgraft.layers.program import Program
from tensorgraft.layers.tensor import INT8, Encoding, Origin
from tensorgraft.quantize.precision import passes_values
from tensorgraft.quantize.ranges import Method, kept_fraction
from tensorgraft.quantize.scheme import Scheme
from tensorgraft.quantize.statistics import Statistics
from tensorgraft.quantize.weights import Floats, grouped

K = dict(
    margin=1.0, balance="opt", lam=1.0, rownorm=True, tie=True, tiemul=False, trim=True, rare=64, cap=True
)


def choose_encodings(program, statistics, scheme, method):
    names = [n for n, t in program.tensors.items() if t.dtype == INT8]
    same = [(l.input, l.output) for l in program.layers if shares(program, l)]
    tied = [p for l in program.layers for p in ties(program, l, scheme)]
    groups = components(names, same)
    out = {}
    for family in components(names, same + tied):
        members = [Group(program, g, statistics, scheme) for g in groups if g[0] in family]
        wishes = [m.wish() for m in members]
        profile = np.max([w / np.sqrt(np.mean(w**2)) for w in wishes], axis=0)
        for m, w in zip(members, wishes):
            out |= dict.fromkeys(m.names, m.cover(profile, method))
    return out


def product(program, l):
    match l.epilogue:
        case Apply("Mul", (Load(a), Load(b))) if a != b:
            return sorted((a, b), key=lambda n: -program.tensors[n].rows)


def components(names, pairs):
    group = {n: [n] for n in names}
    for a, b in pairs:
        if a in group and b in group and group[a] is not group[b]:
            merged = group[a] + group[b]
            group |= dict.fromkeys(merged, merged)
    return list({id(g): g for g in group.values()}.values())


def shares(program, l):
    if not passes_values(l):
        return False
    keeps = not isinstance(l, Copy) or l.order[-1] == len(l.order) - 1
    return keeps and program.tensors[l.input].channels == program.tensors[l.output].channels


def ties(program, l, scheme):
    if not (K["tie"] or scheme.integer_operators):
        return
    if isinstance(l, Pool):
        yield l.input, l.output
    if K["tiemul"] and scheme.integer_operators and (p := product(program, l)):
        yield p[0], l.output
    for n in walk(l.epilogue):
        if isinstance(n, Apply) and n.operator in ("Add", "Sub"):
            for o in n.operands:
                if (
                    isinstance(o, Load)
                    and program.tensors[o.tensor].channels == program.tensors[l.output].channels
                ):
                    yield o.tensor, l.output


class Group:
    def __init__(self, program, names, statistics, scheme):
        self.names, self.scheme = names, scheme
        self.stats = [statistics[program.tensors[n].origin] for n in names]
        self.dense = [
            l
            for n in names
            for l in program.readers[n]
            if isinstance(l, Conv) and l.input == n and not l.depthwise
        ]
        self.zero_points = scheme.zero_points
        if not scheme.pads_with_zero_point and any(l.window.padded for l in self.dense):
            self.zero_points = "none"
        low = np.min([s.low for s in self.stats], axis=0)
        high = np.max([s.high for s in self.stats], axis=0)
        if not (high - low).any():
            high = high + 1
        live = (high - low) > 0
        fired = np.max([s.histogram[:, :-1].sum(1) for s in self.stats], axis=0)
        trust = 1 / np.sqrt(1 + fired / K["rare"]) * (fired < self.stats[0].count / 8)
        low = np.maximum(np.minimum(low * K["margin"], np.median(low[live]) * trust), low.min()).astype(
            np.float32
        )
        high = np.minimum(np.maximum(high * K["margin"], np.median(high[live]) * trust), high.max()).astype(
            np.float32
        )
        readers = [l for n in names for l in program.readers[n]]
        if (
            K["trim"]
            and len(readers) == 1
            and isinstance(readers[0], Pointwise)
            and len(readers[0].reads) == 1
        ):
            l = readers[0]
            if all(n.value.ndim <= 1 for n in walk(l.epilogue) if isinstance(n, Constant)):
                x = np.linspace(low, high, 65, dtype=np.float32)
                with np.errstate(all="ignore"):
                    y = reference.evaluate(l.epilogue, None, {l.reads[0]: x}, 1)
                tol = np.ptp(y, axis=0) / 1024
                first = np.maximum(np.argmin(np.abs(y - y[0]) <= tol, axis=0) - 1, 0)
                last = 64 - np.maximum(np.argmin(np.abs(y - y[-1])[::-1] <= tol, axis=0) - 1, 0)
                c = np.arange(len(low))
                low, high = np.minimum(x[first, c], 0), np.maximum(x[last, c], 0)
        self.low, self.high = low, high

    def fit(self, low, high, profile=None):
        if self.zero_points == "none":
            zero = np.zeros(len(low))
        elif self.zero_points == "channel":
            zero = np.rint(-128 - 255 * low / np.maximum(high - low, 1e-30))
        elif profile is not None:
            a, b = (low / profile).min(), (high / profile).max()
            zero = np.full(len(low), np.rint(-128 - 255 * a / max(b - a, 1e-30)))
        else:
            z = np.arange(-128, 128, 5)[:, None]
            need = np.maximum(high / np.maximum(127 - z, 1e-3), -low / np.maximum(z + 128, 1e-3))
            zero = np.full(len(low), z[np.argmin(((need / np.maximum(high - low, 1e-30)) ** 2).sum(1))])
        need = np.maximum(high / np.maximum(127 - zero, 0.5), -low / np.maximum(zero + 128, 0.5))
        return np.maximum(need, max(need.max() * 1e-5, 1e-20)), zero.astype(np.int32)

    def wish(self):
        need, _ = self.fit(self.low, self.high)
        if not self.scheme.channel_scales or not self.stats[0].count:
            return np.ones_like(need)
        if not self.dense:
            return need
        ws = [grouped(l) for l in self.dense]
        if K["balance"] == "probe":
            col = np.max(
                [
                    (lambda a: (a / np.maximum(a.max(2, keepdims=True), 1e-12)).max(1).ravel())(
                        np.abs(w).max(2)
                    )
                    for w in ws
                ],
                axis=0,
            )
            return np.sqrt(np.maximum(need, need.max() * 1e-3) / np.maximum(col, 1e-3))
        var = np.max([s.variance for s in self.stats], axis=0)
        norm, rough = 0, 0
        for w in ws:
            G = len(w)
            energy = np.einsum("gotc,gotc->goc", w, w)
            peak = (np.abs(w).max(2) * need.reshape(G, 1, -1).astype(np.float32)).max(2) / 127
            row = (energy @ var.reshape(G, -1, 1))[..., 0].astype(np.float64)
            imp = (
                1 / (row + row.mean() * K.get("rowfloor", 0.1) + 1e-30)
                if K["rownorm"]
                else np.full(row.shape, 1 / row.mean())
            )
            norm = norm + (imp[:, None, :] @ energy).ravel() / imp.size
            rough = rough + np.repeat((imp * peak**2).sum(1) * w.shape[2], w.shape[3]) / imp.size
        s = K["lam"] * (rough * var / np.maximum(norm, 1e-30)) ** 0.25
        s = np.maximum(need, s)
        return np.minimum(s, need.max()) if K["cap"] else s

    def cover(self, profile, method):
        low, high = self.low, self.high
        need, zero = self.fit(low, high, profile)
        scale = profile * (need / profile).max()
        levels = np.where(high >= -low, 127 - zero, zero + 128).clip(1)
        reach = scale * levels
        t = max(kept_fraction(s, reach, int(np.median(levels)), method) for s in self.stats)
        if t < 1:
            need, zero = self.fit(np.maximum(low, -t * reach), np.minimum(high, t * reach), profile)
            scale = profile * (need / profile).max()
        return Encoding(scale.astype(np.float32), zero)
