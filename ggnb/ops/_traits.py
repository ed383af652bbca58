"""What kind of thing an op is. Each op's declaration names its traits, and the rest of ggnb asks:

node.op in traits.NORM
"""


class Trait(set[str]):
    """The names of the ops that declare this trait, or a narrower one."""

    def __init__(self, *wider: "Trait") -> None:
        super().__init__()
        self._wider = wider

    def add(self, op: str) -> None:
        super().add(op)
        for trait in self._wider:
            trait.add(op)


# What an op does with the -Inf of a mask; `_analysis/masks.py` draws the conclusions.
MAKES_MASK = Trait()
CARRIES_MASK = Trait()  # masks are computed with it
USES_MASK = Trait()  # -Inf means "never" to it
REFUSES_MASK = Trait()  # it mixes values, so one -Inf ruins the others

# How an op's kernels round, beyond the usual; `audit` widens its limits by these.
F16_TABLE = Trait()  # the CPU looks its results up in f16
OLD_F16_TABLE = Trait()  # it did before ggml 1.0
TENSOR_CORES = Trait()  # no product of weights, yet GPUs may round its operands to f16 or TF32
# Terms cancel inside the formula, as in x · (1 + tanh x) and eˣ - 1. They are as large as:
CANCELS_OPERANDS = Trait()  # the product of the operands
CANCELS_RESULTS = Trait()  # the largest result
CANCELS_PIXELS = Trait()  # the pixels nearby, however small their weights come out
CANCELS_ONE = Trait()
FAST_MATH = Trait()  # 1, but only in GPUs' approximations

VIEW = Trait(CARRIES_MASK)  # another layout over the same bytes
WRITE = Trait()  # updates one of its operands, which `Op.writes` names
UPDATE = Trait()  # a write that also reads what it replaces
EXACT = Trait()  # rounds nothing, but to convert to the result's type
MOVE = Trait(EXACT, CARRIES_MASK)  # every result is an operand's value or a constant
TRANSFER = Trait(MOVE)  # the result holds all of the first operand's values, and nothing new
COPY = Trait(TRANSFER)  # in their order
SCATTER = Trait(TRANSFER)  # as the rows that slot 1 names
LOOKUP = Trait(MOVE)  # the rows of the table in slot 0 that slot 1 names

ELEMENTWISE = Trait()
BINARY = Trait(ELEMENTWISE, CARRIES_MASK)  # arithmetic of two operands; the second is broadcast
ACTIVATION = Trait(ELEMENTWISE)  # what networks commonly put between two products
GATED = Trait(ELEMENTWISE)
DIVISION = Trait()  # small operands can make it overflow

NORM = Trait(REFUSES_MASK)
ROW_NORM = Trait(NORM)
ROTATION = Trait(REFUSES_MASK)  # turns pairs of values by the positions in slot 1
SELECTION = Trait(USES_MASK)  # gives the indices of its operand's values, by size
PRODUCT = Trait(REFUSES_MASK)  # weights in slot 0, activations in slot 1
ROUTING = Trait()  # gives each token to the experts that slot 2 names
RECURRENCE = Trait()  # carries a decaying state from token to token
CONVOLUTION = Trait(REFUSES_MASK, TENSOR_CORES)

ATTENTION = Trait(USES_MASK)  # weighs cells against each other, under the operand named "mask"
SOFTMAX = Trait(ATTENTION)  # from scores to weights
FLASH_ATTENTION = Trait(ATTENTION)  # from queries, keys and values to the result
