"""Times ggnb against its peers: `python -m benchmarks [job...]` in a checkout."""

import sys
from pathlib import Path

# Jobs get their models and programs from the tests' helpers.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
