"""What `%load_ext unstall` costs a kernel: a bare and a watched one take turns at the same cells.

python benchmarks/notebook.py
"""

import os
import sys
import tempfile
import time
from statistics import median

import psutil
from jupyter_client.manager import start_new_kernel

CELLS = {
    "an empty cell": ("pass", 200),
    "a cell of 0.3 s": ("import time; time.sleep(0.3)", 20),
    "a cell that prints 1,000 lines": ("for n in range(1000): print(n, flush=True)", 5),
}
IDLE_S = 20
WATCHER = "__import__('_unstall_probe.channel').channel.watcher_pid"


def seconds_for(client, code: str) -> float:
    began = time.perf_counter()
    reply = client.execute_interactive(code, output_hook=lambda _message: None)
    assert reply["content"]["status"] == "ok", reply["content"]
    return time.perf_counter() - began


def cpu_s(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:4])


def measure(kernels) -> None:
    (bare_kernel, bare), (watched_kernel, watched) = kernels
    print(f"loading: {seconds_for(watched, '%load_ext unstall'):.2f} s")
    for name, (code, count) in CELLS.items():
        pairs = [(seconds_for(bare, code), seconds_for(watched, code)) for _ in range(count)]
        before, after = map(median, zip(*pairs, strict=True))
        print(
            f"{name}: {1000 * before:.1f} ms bare, {1000 * after:.1f} ms watched, {after / before:.2f} times"
        )
    asked = watched.execute("", user_expressions={"pid": WATCHER}, reply=True)
    watcher = int(asked["content"]["user_expressions"]["pid"]["data"]["text/plain"])
    pids = {"bare kernel": bare_kernel.provisioner.pid, "watched kernel": watched_kernel.provisioner.pid}
    spent = {name: (pid, cpu_s(pid)) for name, pid in {**pids, "watcher": watcher}.items()}
    time.sleep(IDLE_S)
    for name, (pid, before) in spent.items():
        print(f"idle {name}: {(cpu_s(pid) - before) / IDLE_S:.2%} of a core")
    print(f"watcher's memory: {psutil.Process(watcher).memory_info().rss / 1e6:.0f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        os.environ.update(XDG_STATE_HOME=folder, IPYTHONDIR=folder, PATH=path)
        kernels = [start_new_kernel() for _ in range(2)]
        try:
            measure(kernels)
        finally:
            for kernel, client in kernels:
                client.stop_channels()
                kernel.shutdown_kernel()


if __name__ == "__main__":
    main()
