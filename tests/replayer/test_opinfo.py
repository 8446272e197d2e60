import json
import subprocess
import sys


def test_a_seeded_sample_of_pytorchs_own_cases_replays(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.opinfo", "--operators", "100", "--samples", "2", "--json"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout.splitlines()[-1])
    assert len(report["failed"]) <= 0.02 * report["operators"], report["failed"]
