"""The commands that describe GPUs and networks."""

from torchtwin.cli.options import CLUSTER, FORCE, Command, choice, count, flag, number, option, output, words
from torchtwin.files.units import parse_ranks

TARGETS = Command(
    "targets",
    "List the GPUs that `estimate` knows, and how far to trust each.\n\nOne target is shown with its sources.",
    "h100-sxm",
    words("names", "[NAME|FILE...]"),
)
COLLECTIVES = Command(
    "collectives",
    "Predict a collective's time on a cluster, in nccl-tests' terms.",
    "--cluster dgx-h100 --ranks 64 --bytes 1M,1G",
    CLUSTER,
    option(
        "--op",
        "OP",
        "all_reduce (the default), all_gather, reduce_scatter, alltoall, broadcast, reduce, gather, "
        "scatter, sendrecv, send or barrier",
    ),
    option("--ranks", "N", "ranks in the group", parse_ranks, required=True),
    option("--per-node", "N", "ranks on each node (default: all its GPUs)", parse_ranks),
    option(
        "--bytes",
        "B[,B...]",
        "sizes of the larger buffer on one rank, such as 4096, 8M or 1GiB (default: 1 KiB to 4 GiB)",
    ),
)
CALIBRATE_NETWORK = Command(
    "calibrate network",
    "Fit a cluster file to nccl-tests logs, or to collectives run now.\n\n"
    "\b\nWith no LOG, start it on every rank, as torchrun does:\n"
    "  torchrun --nproc-per-node 8 -m torchtwin calibrate network -o cluster.toml",
    "-o cluster.toml one_node.log many_nodes.log",
    words("logs", "[LOG...]"),
    output("FILE", "the cluster file to write"),
    FORCE,
    option("--target", "NAME|FILE", "the cluster's GPU, for estimates"),
    option("--per-node", "N", "ranks on each node, where that cannot be seen", parse_ranks),
    option("--op", "OP", "for a table without its header: the operation that it timed"),
    option("--ranks", "N", "for such a table: its ranks", parse_ranks),
    choice("--backend", "nccl gloo", "for a live run (default: nccl where there is a GPU)"),
    number("--seconds", "s", "about how long a live run measures (default: 30)"),
)
CALIBRATE_DEVICE = Command(
    "calibrate device",
    "Time single operators on this machine's GPU or CPU, and write a target for `estimate`.\n\n"
    "It takes about a minute. Keep the machine otherwise idle.",
    "-o here.toml",
    output("FILE", "the target file to write"),
    FORCE,
    option("--device", "D", "cpu, cuda or cuda:N (default: a GPU if there is one)"),
    count("--threads", "for a CPU (default: PyTorch's own)"),
    flag("--quick", "time small operators only, to try things out"),
)
