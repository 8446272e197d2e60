import pytest

from torchtwin.hardware.clusters import Cluster, Link


@pytest.fixture(scope="session")
def cluster():
    """A megabyte takes about a millisecond between nodes."""
    return Cluster(
        gpus_per_node=4,
        intra_node=Link(bandwidth=10e9, latency=1e-6),
        inter_node=Link(bandwidth=0.25e9, latency=10e-6),
    )


@pytest.fixture(scope="session")
def cluster_file(cluster, tmp_path_factory):
    from torchtwin.hardware.cluster_files import cluster_text

    path = tmp_path_factory.mktemp("cluster") / "cluster.toml"
    path.write_text(cluster_text(cluster))
    return path
