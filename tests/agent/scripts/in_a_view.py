"""Runs the command after `--` in a private view, with writes allowed under the paths before it."""

import sys

from torchtwin.agent.job import Job
from torchtwin.agent.script import Script

dashes = sys.argv.index("--")
script = Script.of(sys.argv[dashes + 1 :], allow_writes=sys.argv[1:dashes])
with Job(script) as job:
    status = job.wait()
print("held back:", *script.history.held_back, *script.history.warnings, file=sys.stderr)
sys.exit(status)
