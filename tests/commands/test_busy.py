from types import SimpleNamespace

import pytest

from torchtwin.api import busy


@pytest.mark.parametrize(
    ("stolen_s", "own_s", "codes"), [(0, 0, ["busy-machine"]), (0, 9, []), (5, 9, ["busy-machine"])]
)
def test_only_the_time_of_others_makes_a_machine_busy(monkeypatch, stolen_s, own_s, codes):
    def let_pass(seconds, used_s, stolen_s, own_s):
        core = SimpleNamespace(user=used_s, nice=0, system=0, steal=stolen_s)
        ours = SimpleNamespace(user=0, system=0, children_user=own_s, children_system=0)
        monkeypatch.setattr(busy, "psutil", SimpleNamespace(cpu_times=lambda percpu: [core]))
        monkeypatch.setattr(
            busy, "os", SimpleNamespace(times=lambda: ours, sched_getaffinity=lambda _: {0}, environ={})
        )
        monkeypatch.setattr(busy, "time", SimpleNamespace(monotonic=lambda: seconds))

    let_pass(0, 0, 0, 0)
    with busy.watching_load() as notices:
        let_pass(15, 10, stolen_s, own_s)
    assert [each.code for each in notices] == codes
