"""For the hundreds of processes that the tests start. At its usual pace, the garbage collector takes nearly half of
the time that one needs to import torch and to exit."""

import atexit
import gc

gc.set_threshold(300_000)
atexit.register(gc.freeze)
