"""The ggml backend: graphs run on the user's own build of ggml, in a child process."""

from ggnb._capture.ggml.build import Build as Build, Unsupported as Unsupported
from ggnb._capture.ggml.process import Crash as Crash
