"""Calls the native entry points with damaged arguments: fuzzer.py MODULE_FOLDER SEEDS FIRST COUNT.

SEEDS is a pickle of valid programs with their buffers. Case n depends only on n and on them. It
imports no ggnb, so that the only `_native` in the process is the one under test.
"""

import collections
import faulthandler
import json
import math
import os
import pickle
import random
import signal
import struct
import sys

import numpy as np

EXTREMES = [-(2**63), -1, 0, 1, 2**20, 2**31 - 1, 2**31, 2**40, 2**44, 2**62, 2**63 - 1]
INTEGERS = [-(2**31), -3, -1, 0, 1, 2, 3, 4, 7, 8, 24, 40, 64, 2**16, 2**30, 2**31 - 1]
REALS = [math.nan, math.inf, -math.inf, -1.0, 1e-45, 0.5, 3e38]


class Alarm(Exception):
    """Stands for Ctrl-C in a case whose shapes are valid but vast."""


class Case:
    def __init__(self, number, programs, types, native):
        self.random, self.types, self.native = random.Random(number), types, native
        self.pick = self.random.choice
        buffers, steps = self.pick(programs)
        self.buffers, self.steps = list(buffers), [list(step) for step in steps]

    def length(self, old):
        return self.pick([0, 1, 2, old + 1, old + 1, max(old - 1, 0), 2 * old, 33, 256])

    def dense(self, type, ne):
        """A layout that passes the checks, and its size."""
        block, size = self.types[type]
        ne = (-(-ne[0] // block) * block, *ne[1:])
        nb = [size, ne[0] // block * size]
        for n in ne[1:]:
            nb.append(nb[-1] * n)
        return (type, ne, tuple(nb[:4]), 0), nb[4]

    def replaced(self, four, value):
        at = self.random.randrange(4)
        return (*four[:at], value(four[at]), *four[at + 1 :])

    def damaged(self, type, ne, nb, offset):
        """Another layout, and the size of a new buffer for it, or None to keep the old one."""
        match self.random.randrange(10):
            case 0:
                return (type, self.replaced(ne, lambda n: self.pick(EXTREMES)), nb, offset), None
            case 1:
                return (type, ne, self.replaced(nb, lambda n: self.pick(EXTREMES)), offset), None
            case 2:
                return (type, ne, nb, self.pick([*EXTREMES, offset + 1])), None
            case 3:
                vast = self.replaced(ne, lambda n: self.pick([2**8, 2**12, 2**16]))
                still = tuple(
                    0 if a != b else step for a, b, step in zip(ne, vast, nb, strict=True)
                )
                return (type, vast, still, offset), None
            case 4:
                return (type, ne, self.replaced(nb, self.length), offset), None
            case 5 if min(ne) >= 0 and math.prod(ne) < 2**16 and max(ne) < 2**16:
                return self.dense(self.pick(list(self.types)), ne)
        return self.dense(type, self.replaced([min(abs(n), 70) for n in ne], self.length))

    def noise(self, size):
        style = self.pick(["zeros", "bytes", "small"])
        data = np.frombuffer(self.random.randbytes(size), np.uint8)
        return {"zeros": data * 0, "bytes": data, "small": data & (np.arange(size) % 4 == 0)}[style]

    def damage_program(self):
        step = self.steps[-1] if self.random.random() < 0.8 else self.pick(self.steps)
        op, params, sources, result, capacity, _ = step
        step[2] = sources = list(sources)
        slot = self.random.randrange(len(sources) or 1)
        match self.random.randrange(12):
            case 0 | 1 | 2:
                used = [at for at in range(0, 64, 4) if any(params[at : at + 4])]
                at = self.pick([*used, *used, *range(0, 32, 4), self.random.randrange(0, 64, 4)])
                format, values = self.pick([("i", INTEGERS), ("i", INTEGERS), ("f", REALS)])
                step[1] = params[:at] + struct.pack(format, self.pick(values)) + params[at + 4 :]
            case 3 | 4 | 5 | 6 if sources and sources[slot]:
                layout, size = self.damaged(*sources[slot][1:])
                number = sources[slot][0]
                if size is not None and number < len(self.buffers):
                    self.buffers[number] = self.noise(size)
                sources[slot] = (number, *layout)
            case 7 | 8:
                layout, size = self.damaged(*result[1:])
                step[3:5] = (
                    [(result[0], *layout), capacity] if size is None else [(-1, *layout), size]
                )
            case 9 if self.buffers:
                at = self.random.randrange(len(self.buffers))
                self.buffers[at] = self.noise(len(self.buffers[at]))
            case 10 if sources:
                sources.insert(slot, self.pick([None, *sources]))
                del sources[self.random.randrange(len(sources)) :: self.pick([1, 99])]
            case _:
                step[0] = self.pick([op, op, *self.pick([self.native.kernels(), ["?"]])])
                step[3] = (self.pick([-1, -1, -2, 0, 1, 99]), *result[1:])
                step[4] = self.pick([capacity, capacity, capacity + 1, self.pick(EXTREMES)])

    def exact(self, data):
        """A copy that ends where its allocation does, and is sometimes not aligned."""
        shift = self.pick([0, 0, 0, 1, 2])
        return np.concatenate([np.zeros(shift, np.uint8), data])[shift:]

    def run(self):
        self.native.use_target(self.pick(self.native.targets()))
        type, entry = self.pick(list(self.types)), self.random.randrange(12)
        if entry == 0:
            size = self.types[type][1] * self.random.randrange(20) + self.pick([0, 0, 0, 1])
            return self.native.decode(type, self.exact(self.noise(size)))
        if entry == 1:
            layout, size = self.dense(type, [self.random.randrange(n) + 1 for n in (600, 4, 3, 3)])
            layout, new_size = self.damaged(*layout)
            buffer = self.exact(self.noise(size if new_size is None else new_size))
            return self.native.stats(layout[0], buffer, *layout[1:])
        for _ in range(self.pick([0, 1, 1, 1, 2, 2, 3])):
            self.damage_program()
        program = self.native.Program([len(buffer) for buffer in self.buffers], self.steps)
        given = [self.exact(buffer) for buffer in self.buffers]
        results = program.run(given, self.pick([False, True]), self.pick([1, 1, 3]))
        assert all(map(np.array_equal, given, self.buffers)), "a caller's buffer was written"
        return results.buffer(len(self.steps) - 1)


def ring(*_):
    if armed:
        raise Alarm


if __name__ == "__main__":
    folder, seeds, first, count = sys.argv[1:]
    sys.path.insert(0, folder)
    import _native

    with open(seeds, "rb") as file:
        programs, types = pickle.load(file)
    outcomes = collections.Counter()
    signal.signal(signal.SIGALRM, ring)
    for number in range(int(first), int(first) + int(count)):
        os.write(1, b"%d\n" % number)  # so that a crash names its case
        faulthandler.dump_traceback_later(60, exit=True)
        case, armed = Case(number, programs, types, _native), True
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.5)
                case.run()
            finally:
                armed = False
            outcomes["computed"] += 1
        except (ValueError, TypeError, MemoryError):
            outcomes["refused"] += 1
        except Alarm:
            outcomes["interrupted"] += 1
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(json.dumps(outcomes))
