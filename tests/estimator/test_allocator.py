"""The caching allocator's rules, by PyTorch's documentation and by a real allocator's events."""

import gzip
import json
import random

import numpy as np
import pytest

from torchtwin.estimator.allocator import MIB, CachingAllocator, rounded
from torchtwin.estimator.reservation import NEVER, Requests, reserve
from torchtwin.twin.allocator_settings import AllocatorSettings

PLAIN = AllocatorSettings()
EXPANDING = AllocatorSettings(expandable_segments=True)


def reserved_after(*sizes_mib, settings=PLAIN):
    """A negative size frees the last block of that size."""
    allocator, blocks = CachingAllocator(settings), {}
    for size in sizes_mib:
        if size > 0:
            blocks[size] = allocator.malloc(int(size * MIB), 0)
        else:
            allocator.free(blocks.pop(-size))
    return allocator.reserved_bytes / MIB


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ((0.5, 1, 0.5), "", 2),
        ((1, 1, 0.25), "", 4),
        ((1.5,), "", 20),
        ((9, 8, 2), "", 20),
        ((10,), "", 10),
        ((10.5,), "", 12),
        ((100, -100, 0.5), "", 102),  # A small request never takes a large block.
        ((100, -100, 30, 30, 30), "", 100),
        ((100, -100, 30, 70, -30, -70, 100), "", 100),
        ((50, 60, -50, -60, 110), "", 220),
        ((50, 60, -50, -60, 110), "expandable_segments:True", 120),
        ((50, 60, -50, -60, 110), "backend:cudaMallocAsync", 120),
        ((100, -100, 30), "max_split_size_mb:64", 130),
        ((100, -100, 90), "max_split_size_mb:64", 100),
        ((100, -100, 70), "max_split_size_mb: 64", 170),
        ((100, -100, 70), "max_split_size_mb:64,max_non_split_rounding_mb:40", 100),
        ((100, -100, 30), "max_split_size_mb:1,garbage_collection_threshold:0.6,nonsense", 100),
    ],
)
def test_what_is_reserved(sizes, options, expected):
    assert reserved_after(*sizes, settings=AllocatorSettings.parse(options)) == expected


def test_rounding():
    assert rounded(np.array([1, 512, 1200]), PLAIN).tolist() == [512, 512, 1536]
    # The documentation's list: 1 division under 256 MiB, 2 up to 512, 4 up to 1,024, and 8 from there on.
    listed = AllocatorSettings.parse("roundup_power2_divisions:[256:1,512:2,1024:4,>:8]")
    assert (rounded(np.array([100, 600, 1100, 4100]) * MIB, listed) // MIB).tolist() == [100, 768, 1280, 4608]
    assert (
        rounded(np.array([1200 * MIB]), AllocatorSettings.parse("roundup_power2_divisions:4")) == 1280 * MIB
    )


@pytest.mark.parametrize("settings", [PLAIN, EXPANDING, AllocatorSettings(max_split_size_mb=32)])
def test_blocks_never_overlap_and_all_memory_comes_back(settings):
    draw, allocator, blocks = random.Random(0), CachingAllocator(settings), []
    for turn in range(3000):
        if blocks and draw.random() < 0.48:
            allocator.free(blocks.pop(draw.randrange(len(blocks))))
        else:
            blocks.append(allocator.malloc(512 * int(2 ** draw.uniform(0, 18)), draw.randrange(2)))
        if not turn % 100:
            allocator.empty_cache()
            spans = sorted((id(pool), address, address + size) for pool, address, size in blocks)
            assert all(a[0] != b[0] or a[2] <= b[1] for a, b in zip(spans, spans[1:]))  # noqa: B905, RUF007
            assert allocator.reserved_bytes == allocator.cached_bytes + sum(size for *_, size in blocks)
    for block in blocks:
        allocator.free(block)
    allocator.empty_cache()
    assert allocator.reserved_bytes == 0


def step(*rows):
    """Each row has MiB, stream, born, freed and perhaps reusable."""
    sizes, *columns = np.array([(*row, row[-1])[:5] for row in rows]).T
    return Requests(sizes * MIB, *columns, 10)


def test_each_stream_has_its_own_cache():
    assert reserve(step((100, 0, 0, 0), (100, 0, 1, 1)), PLAIN, 1 << 40).peak_bytes == 100 * MIB
    assert reserve(step((100, 0, 0, 0), (100, 1, 1, 1)), PLAIN, 1 << 40).peak_bytes == 200 * MIB


def test_a_block_that_another_stream_uses_is_waited_for_only_when_memory_runs_out():
    requests = step((100, 0, 0, 0, 12), (100, 0, 1, 1))
    assert reserve(requests, PLAIN, 1 << 40)[:3] == (300 * MIB, True, 0)
    assert reserve(requests, PLAIN, 150 * MIB)[:3] == (100 * MIB, True, 1)


def test_state_from_the_first_step_strands_the_rest_of_its_segment():
    requests = step((100, 0, 0, 0), (40, 0, 1, NEVER))
    assert reserve(requests, PLAIN, 1 << 40) == (200 * MIB, True, 0, 60 * MIB)
    assert not reserve(requests, PLAIN, 190 * MIB).fits
    assert reserve(requests, EXPANDING, 150 * MIB).fits


def test_like_micro_batches_are_left_out_with_the_same_result():
    passes = [
        ((30, 0, at, at + 1), (50, 0, at + 1, at + 2), (70, 0, at + 2, at + 2)) for at in range(0, 60, 3)
    ]
    requests = step(*(row for rows in passes for row in rows), (90, 0, 30, 59))._replace(ops=60)
    whole = reserve(requests, PLAIN, 1 << 40)
    assert reserve(requests._replace(passes=tuple(range(3, 60, 3))), PLAIN, 1 << 40) == whole


def test_it_hands_out_the_addresses_that_an_h100s_allocator_did(data):
    """The trace begins with a warm cache, which is taken to be the pages that its large blocks cover."""
    with gzip.open(data / "traces/public/tracelens/h100/Qwen_Qwen1.5-0.5B-Chat__1016005.json.gz") as file:
        events = [each for each in json.load(file)["traceEvents"] if each.get("name") == "[memory]"]
    events = [each["args"] for each in sorted(events, key=lambda each: each["ts"])]
    events = [(e["Addr"], e["Bytes"]) for e in events if e["Device Type"] == 1 and abs(e["Bytes"]) > MIB]
    allocator, blocks, matches, covered = CachingAllocator(PLAIN), {}, [], 0
    pool = allocator._pools[False][0]
    for start, size in sorted({(address, size) for address, size in events if size > 0}):
        if (end := -(-(start + size) // (2 * MIB)) * 2 * MIB) > covered:
            pool.add(max(start, covered), end - max(start, covered))
            covered = end
    for address, size in events:
        if size > 0:
            blocks[address] = allocator.malloc(size, 0)
            matches.append(blocks[address][1:] == (address, size))
        elif address in blocks:
            allocator.free(blocks.pop(address))
    # The rest follow from a few segments whose ends no block reaches, and which so seem smaller than they are.
    assert (sum(matches), len(matches), allocator.reserved_bytes) == (751, 870, 0)
