import pytest

LINKS = """gpus_per_node = 2
[intra_node]
bandwidth = "100 GB/s"
latency = "1 us"
[inter_node]
bandwidth = "10 GB/s"
latency = "1 us"
"""


@pytest.fixture(scope="session")
def cluster_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "cluster.toml"
    path.write_text(f'target = "a100-sxm4-40gb"\n{LINKS}')
    return path
