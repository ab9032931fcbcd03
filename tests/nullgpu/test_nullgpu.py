"""The null GPU counts what torch launches, and refuses what would spoil a real CUDA graph."""

import json
import sys

import jobs

SCRIPT = """
import ctypes, json, torch

def count(name):
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"null_{name}").value

x, side, default = torch.ones(8, 8, device="cuda"), torch.cuda.Stream(), torch.cuda.default_stream()
pinned = torch.ones(8, 8).pin_memory()

def on(stream, work):
    with torch.cuda.stream(stream):
        work()

def forked():
    side.wait_stream(torch.cuda.current_stream())
    on(side, lambda: x @ x + 1)
    torch.cuda.current_stream().wait_stream(side)

def launches(work):
    before, graph = count("launches"), torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(graph):
            before = count("launches")
            work()
    except RuntimeError:
        return "refused"
    graph.replay()
    return count("launches") - before

print(json.dumps({
    "uuids": len({str(torch.cuda.get_device_properties(i).uuid) for i in range(2)}),
    "kernels": launches(lambda: (x @ x).relu().sum()),
    "a second stream": launches(forked),
    "pinned memory": launches(lambda: x.copy_(pinned, non_blocking=True)),
    "unpinned memory": launches(lambda: x.copy_(torch.ones(8, 8), non_blocking=True)),
    "a sync": launches(lambda: x.sum().item()),
    "the default stream": launches(lambda: on(default, lambda: x.add_(1))),
    "the default stream waits": launches(lambda: default.wait_stream(torch.cuda.current_stream())),
}))
"""


def test_a_replay_is_one_launch_and_what_cannot_be_captured_fails(null_gpu):
    output = jobs.finish(jobs.start([*null_gpu, sys.executable, "-c", SCRIPT], NULLGPU_COUNT="2"))
    assert json.loads(output.splitlines()[-1]) == {
        "uuids": 2,
        "kernels": 1,
        "a second stream": 1,
        "pinned memory": 1,
        "unpinned memory": "refused",
        "a sync": "refused",
        "the default stream": "refused",
        "the default stream waits": "refused",
    }
