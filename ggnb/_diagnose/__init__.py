"""Finding faults: check, audit and compare, and reproducers of what they find."""
