from types import SimpleNamespace

from torchtwin.agent.pacing import Request
from torchtwin.replayer.probes.pacer import Pacer
from torchtwin.torch_private import profiler


def test_a_script_that_ends_while_its_memory_is_measured_leaves_no_profiler_to_crash_its_exit():
    message = SimpleNamespace(read=lambda _: Request("memory"))
    pacer = Pacer(SimpleNamespace(send=lambda *_: None, receive=lambda: message), "cpu")
    pacer.before_step()
    assert not profiler.is_running()  # A label that the last profiler saw open must close under none.
    pacer.after_step()
    pacer.before_step()
    assert profiler.is_running()
    pacer.close()
    assert not profiler.is_running()
