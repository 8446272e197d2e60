"""Which module and which phase a report charges work to."""

import pytest
import torch
from torch import nn

import torchtwin
from tests import support
from tests.report.test_controls import point_at
from torchtwin.reporters.reports.breakdown import folded
from torchtwin.results.show import Share


class Func(nn.Module):
    def forward(self, x):
        return x.sin().cos().tanh()


class Layer(nn.Module):
    def __init__(self, held, loose):
        super().__init__()
        self.linear, self.act, self.call = nn.Linear(8, 8), held, loose.__call__

    def forward(self, x):
        return self.call(self.act(self.linear(x)))


class Net(nn.Module):
    """Its layers share two modules, and it calls a grandchild itself."""

    def __init__(self):
        super().__init__()
        held, loose = Func(), Func()
        self.layers = nn.Sequential(*(Layer(held, loose) for _ in range(4)))
        self.head = nn.Sequential(nn.Linear(8, 8))

    def forward(self, x):
        return self.head(self.head[0](self.head[0](self.layers(x))))


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        loss = model(torch.randn(4, 8)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.randn(1000, 1000).exp().mul(2).sum().item()

    return support.recorded(tmp_path_factory.mktemp("shared"), step)


def test_no_child_is_larger_than_its_parent(twin):
    modules = {each.name: each for each in torchtwin.show(twin).by_module}
    for name, child in modules.items():
        if parent := modules.get(name.rpartition(".")[0]):
            assert child.count <= parent.count and child.moved_bytes <= parent.moved_bytes, name
            assert child.time_ms <= parent.time_ms + 1e-9, name
    assert len({modules[f"Net.layers.{n}.{name}"].count for n in range(4) for name in ("act", "Func")}) == 1


def test_a_folded_row_is_no_larger_than_its_parents():
    layers = [Share(f"h.{n}", 10 + (n == 0), 1, 1, 1) for n in range(3)]
    rows = folded([*layers, *(Share(f"h.{n}.mlp", 9, 1, 1, 1) for n in range(3))])
    assert {each.name: each.count for each in rows} == {
        "h.0": 11,
        "h.0.mlp": 9,
        "h.* (×2)": 20,
        "h.*.mlp (×2)": 18,
    }


def test_work_after_the_backward_pass_is_not_called_forward(twin, visit, tmp_path):
    result = torchtwin.report(twin, tmp_path / "page.html")
    assert {each.name: each.count for each in result.by_phase}["after backward"] == 5
    page = visit(tmp_path / "page.html")
    assert point_at(page, 0.9, 1).startswith("after backward\n")
    page.get_by_role("tab", name="By module").click()
    assert "Net.layers.3.Func" in page.locator("td").all_text_contents()
