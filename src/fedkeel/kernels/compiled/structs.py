"""The structs of `job.h` and `optimizer.h`, field for field."""

import ctypes
from ctypes import c_double, c_int64, c_void_p

from fedkeel.core.training import StepRule


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class COptimizer(ctypes.Structure):
    _fields_ = (*fields(c_int64, "adam nesterov"), *fields(c_double, "momentum beta1 beta2 decoupled_decay"))

    @classmethod
    def of(cls, rule: StepRule) -> "COptimizer":
        return cls(rule.optimizer == "adam", rule.nesterov, rule.momentum, *rule.betas, rule.decoupled_decay)


class CParameter(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "rows columns wide_at narrow_at rank"),
        ("basis", c_void_p),
        ("trains", c_int64),
        *fields(c_double, "rate pull"),
        *fields(c_void_p, "first second count"),
    )


class Geometry(ctypes.Structure):
    _fields_ = (
        ("channels", c_int64),
        *fields(c_int64 * 2, "image filter stride padding dilation convolved window window_stride pooled"),
    )


class CLayer(ctypes.Structure):
    _fields_ = (
        *fields(CParameter, "weight bias"),
        *fields(c_int64, "inputs outputs relu"),
        ("geometry", Geometry),
        ("dropout", c_double),
        ("dropped_together", c_int64),
        ("generators", c_void_p),
    )


class Job(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(CLayer)),
        *fields(c_int64, "depth loss"),
        *fields(c_void_p, "x y"),
        ("x_is_bytes", c_int64),
        *fields(c_void_p, "order begins sizes"),
        *fields(c_int64, "ordered_rows clients steps widest_batch most_factored_rows"),
        ("lr", c_void_p),
        ("optimizer", COptimizer),
        *fields(c_double, "weight_decay clip"),
        *fields(c_void_p, "start anchor shift"),
        *fields(c_int64, "start_stride anchor_stride shift_stride"),
        *fields(c_void_p, "moves norms loss_sums"),
        ("moves_stride", c_int64),
    )
