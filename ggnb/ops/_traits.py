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


VIEW = Trait()  # another layout over the same bytes
WRITE = Trait()  # updates one of its operands, which `Op.writes` names
EXACT = Trait()  # rounds nothing, but to convert to the result's type
MOVE = Trait(EXACT)  # every result is an operand's value or a constant
TRANSFER = Trait(MOVE)  # the result holds all of the first operand's values, and nothing new
COPY = Trait(TRANSFER)  # in their order
SCATTER = Trait(TRANSFER)  # as the rows that slot 1 names
LOOKUP = Trait(MOVE)  # the rows of the table in slot 0 that slot 1 names

ELEMENTWISE = Trait()
BINARY = Trait(ELEMENTWISE)  # arithmetic of two operands, of which the second is broadcast
ACTIVATION = Trait(ELEMENTWISE)  # what networks commonly put between two products
GATED = Trait(ELEMENTWISE)

NORM = Trait()
ROW_NORM = Trait(NORM)
ROTATION = Trait()  # turns pairs of values by the positions in slot 1
SELECTION = Trait()  # gives the indices of its operand's values, by size
PRODUCT = Trait()  # weights in slot 0, activations in slot 1
ROUTING = Trait()  # gives each token to the experts that slot 2 names
CONVOLUTION = Trait()

ATTENTION = Trait()  # weighs cells against each other, under the operand named "mask"
SOFTMAX = Trait(ATTENTION)  # from scores to weights
FLASH_ATTENTION = Trait(ATTENTION)  # from queries, keys and values to the result
