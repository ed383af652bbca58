"""`python -m ggnb` is the `ggnb` command."""

import sys

from ggnb._cli import main

sys.exit(main())
