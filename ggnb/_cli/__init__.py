"""The `ggnb` command."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from ggnb._cli.arguments import parse
from ggnb._core.errors import Error

_UNUSABLE = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parse(sys.argv[1:] if argv is None else list(argv))
    try:
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`; Python would complain again while exiting
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Error, OSError, MemoryError) as error:
        print(f"ggnb: {str(error) or 'out of memory'}", file=sys.stderr)
        return _UNUSABLE
