"""Every kind of finding. The spellings are public: none is renamed or changes its meaning."""

from enum import StrEnum


class CheckKind(StrEnum):
    BAD_BLOCK = "bad block"
    BAD_WEIGHT = "bad weight"
    BAD_INPUT = "bad input"
    NAN_UNDER_THE_MASK = "NaN under the mask"
    FULLY_MASKED_ROW = "fully masked row"
    INDEX_OUT_OF_RANGE = "index out of range"
    F16_OVERFLOW = "f16 overflow"
    Q8_1_OVERFLOW = "q8_1 overflow"
    OVERFLOW = "overflow"
    UNDEFINED_RESULT = "undefined result"
    NOT_FINITE = "not finite"
    CRASH = "crash"


class AuditKind(StrEnum):
    WRONG_RESULT = "wrong result"
    SCALED_RESULT = "scaled result"
    WRONG_ELEMENTS = "wrong elements"
    STRIDES_IGNORED = "strides ignored"
    OFFSET_IGNORED = "offset ignored"
    LOW_PRECISION = "low precision"


class CompareKind(StrEnum):
    INPUT = "input"
    HYPERPARAMETER = "hyperparameter"
    WEIGHT = "weight"
    WEIGHT_SCALE = "weight-scale"
    WEIGHT_OFFSET = "weight-offset"
    WEIGHT_ORDER = "weight-order"
    WEIGHT_SWAP = "weight-swap"
    WEIGHT_MISSING = "weight-missing"
    PARAMETER = "parameter"
    OP = "op"
    MASK = "mask"
    ROPE_FACTORS = "rope-factors"
    OPERANDS = "operands"
    BROADCAST = "broadcast"
    AXES = "axes"
    EXTRA_OP = "extra-op"
    MISSING_OP = "missing-op"
    MISSING_SCALE = "missing-scale"
    MISSING_BIAS = "missing-bias"
    STRUCTURE = "structure"
    SHAPE = "shape"
    DIFFERENCE = "difference"
    UNEXPLAINED = "unexplained"


Kind = CheckKind | AuditKind | CompareKind
