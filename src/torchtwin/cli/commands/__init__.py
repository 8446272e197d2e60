"""Each command's options and help, in the groups that `torchtwin --help` shows."""

from torchtwin.cli.commands import hardware, improving, predicting, recording, replaying

GROUPS = {
    "Get started": (recording.DEMO, recording.DOCTOR),
    "Record a step, and look at it": (recording.CAPTURE, recording.SHOW, recording.REPORT, recording.CONVERT),
    "Run it again": (replaying.REPLAY, replaying.VERIFY, replaying.GENERATE, replaying.FLEET),
    "Predict it on other hardware": (
        predicting.ESTIMATE,
        predicting.PLAN,
        predicting.SERVING,
        predicting.EMULATE,
    ),
    "Describe that hardware": (
        hardware.TARGETS,
        hardware.COLLECTIVES,
        hardware.CALIBRATE_NETWORK,
        hardware.CALIBRATE_DEVICE,
    ),
    "Make it faster": (improving.DIAGNOSE, improving.FIX, improving.COMPARE),
}
COMMANDS = [command for group in GROUPS.values() for command in group]
