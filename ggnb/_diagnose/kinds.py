"""Every kind of finding. The spellings are public: none is renamed or changes its meaning."""

from enum import StrEnum


class CheckKind(StrEnum):
    BAD_BLOCK = "bad block"
    BAD_WEIGHT = "bad weight"
    BAD_INPUT = "bad input"
    BAD_FILE = "bad file"
    NAN_UNDER_THE_MASK = "NaN under the mask"
    FULLY_MASKED_ROW = "fully masked row"
    INDEX_OUT_OF_RANGE = "index out of range"
    F16_OVERFLOW = "f16 overflow"
    Q8_1_OVERFLOW = "q8_1 overflow"
    OVERFLOW = "overflow"
    UNDEFINED_RESULT = "undefined result"
    NOT_FINITE = "not finite"
    CRASH = "crash"
    ILLEGAL_VIEW = "illegal view"
    CHANGED_CELL = "changed cell"
    EMPTY_CELL = "empty cell"
    MISPLACED_WRITE = "misplaced write"
    OTHER_SEQUENCE = "other sequence"
    OTHER_BRANCH = "other branch"
    FUTURE_TOKEN = "future token"
    MISSING_CONTEXT = "missing context"
    REPEATED_TOKEN = "repeated token"
    WRONG_SHIFT = "wrong shift"
    WRONG_POSITION = "wrong position"
    WRONG_COPY = "wrong copy"
    WRONG_RESTORE = "wrong restore"
    WRONG_STATE = "wrong state"
    INCONSISTENT_VALUES = "inconsistent values"
    STALE_CACHE = "stale cache"
    WRONG_OUTPUT_ROW = "wrong output row"


class AuditKind(StrEnum):
    WRONG_RESULT = "wrong result"
    SCALED_RESULT = "scaled result"
    WRONG_ELEMENTS = "wrong elements"
    STRIDES_IGNORED = "strides ignored"
    OFFSET_IGNORED = "offset ignored"
    LOW_PRECISION = "low precision"
    FUSED_KERNEL = "fused kernel"
    TERMS_DROPPED = "terms dropped"
    TERMS_ADDED = "terms added"
    WRONG_INDEX = "wrong index"
    OPERAND_IGNORED = "operand ignored"
    WRONG_PARAMETER = "wrong parameter"
    WRONG_OP = "wrong op"
    NOT_WRITTEN = "not written"
    UNEXPLAINED_NAN = "unexplained NaN"
    RACE = "race"
    OVERWRITTEN = "overwritten"
    OVERLAP = "overlap"
    BACKEND_CHECK = "backend check"


class CompareKind(StrEnum):
    INPUT = "input"
    CHAT_TEMPLATE = "chat-template"
    HYPERPARAMETER = "hyperparameter"
    WEIGHT = "weight"
    WEIGHT_SCALE = "weight-scale"
    WEIGHT_OFFSET = "weight-offset"
    WEIGHT_ORDER = "weight-order"
    WEIGHT_SWAP = "weight-swap"
    WEIGHT_MISSING = "weight-missing"
    LORA_SCALE = "lora-scale"
    PARAMETER = "parameter"
    OP = "op"
    MASK = "mask"
    ROUTER = "router"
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
    CACHE_TYPE = "cache-type"


Kind = CheckKind | AuditKind | CompareKind

# For the kinds whose own spelling would not do as a title.
_TITLES: dict[Kind, str] = {
    CheckKind.F16_OVERFLOW: "Overflow of f16",
    CheckKind.Q8_1_OVERFLOW: "Overflow of q8_1",
    CheckKind.NOT_FINITE: "NaN or Inf",
    CheckKind.CHANGED_CELL: "A cache cell changed",
    CheckKind.EMPTY_CELL: "An empty cell is seen",
    CheckKind.OTHER_SEQUENCE: "Another sequence is seen",
    CheckKind.OTHER_BRANCH: "Another branch is seen",
    CheckKind.FUTURE_TOKEN: "A later token is seen",
    CheckKind.REPEATED_TOKEN: "A token is fed twice",
    CheckKind.WRONG_SHIFT: "Wrong context shift",
    CheckKind.WRONG_COPY: "Cache copied wrongly",
    CheckKind.WRONG_RESTORE: "Cache restored wrongly",
    CheckKind.WRONG_STATE: "Wrong recurrent state",
    CheckKind.INCONSISTENT_VALUES: "Same context, other values",
    CheckKind.STALE_CACHE: "Cache computed with other weights",
    AuditKind.FUSED_KERNEL: "Fault in a fused kernel",
    AuditKind.NOT_WRITTEN: "Output not written",
    AuditKind.UNEXPLAINED_NAN: "NaN or Inf from finite inputs",
    AuditKind.OVERWRITTEN: "A live tensor is overwritten",
    AuditKind.OVERLAP: "Destination overlaps a source",
    AuditKind.BACKEND_CHECK: "The backend's own check failed",
    CompareKind.INPUT: "Wrong input",
    CompareKind.CHAT_TEMPLATE: "Wrong chat template",
    CompareKind.HYPERPARAMETER: "Wrong hyperparameter",
    CompareKind.WEIGHT: "Wrong weight",
    CompareKind.WEIGHT_SCALE: "Scaled weight",
    CompareKind.WEIGHT_OFFSET: "Shifted weight",
    CompareKind.WEIGHT_ORDER: "Weight in the wrong order",
    CompareKind.WEIGHT_SWAP: "Swapped weights",
    CompareKind.WEIGHT_MISSING: "Missing weight",
    CompareKind.LORA_SCALE: "Wrong LoRA scale",
    CompareKind.PARAMETER: "Wrong parameter",
    CompareKind.OP: "Wrong op",
    CompareKind.MASK: "Wrong mask",
    CompareKind.ROUTER: "Wrong router",
    CompareKind.ROPE_FACTORS: "Wrong RoPE factors",
    CompareKind.OPERANDS: "Wrong operands",
    CompareKind.BROADCAST: "Wrong broadcast",
    CompareKind.AXES: "Wrong axes",
    CompareKind.STRUCTURE: "Different computation",
    CompareKind.CACHE_TYPE: "Cache type too coarse",
    CompareKind.SHAPE: "Wrong shape",
    CompareKind.DIFFERENCE: "Different values",
    CompareKind.UNEXPLAINED: "Unexplained difference",
}


def title_of(kind: Kind) -> str:
    """What heads a finding of this kind, unless its Fault has a more exact title."""
    words = kind.value.replace("-", " ")
    return _TITLES.get(kind, words[0].upper() + words[1:])
