"""Runs a worker that leaves its sender open: workers.py DIRECTORY START_METHOD KIND."""

import concurrent.futures
import multiprocessing
import os
import signal
import sys
import threading
import time

import tensorshm

directory, method, kind = sys.argv[1:]
kept = []
if kind == "import" and __name__ == "__mp_main__":
    kept.append(tensorshm.connect(directory).sender("c", device="cpu"))


def work(*_):
    if not kept:
        kept.append(tensorshm.connect(directory).sender("c", device="cpu"))
    kept[0].send(b"x")
    if kind == "thread":
        threading.Thread(target=lambda: (time.sleep(0.3), kept[0].send(b"x"))).start()
    if kind == "group":
        kept.append(tensorshm.connect(directory).group("g", rank=0, size=2, device="cpu"))
    if kind == "exception with a local sender":
        _sender = kept.pop()
    if kind == "exit":
        sys.exit(3)
    if kind.startswith("exception"):
        raise ValueError("on purpose")
    if kind == "signal":
        os.kill(os.getpid(), signal.SIGTERM)


def main():
    context = multiprocessing.get_context(method)
    multiprocessing.set_forkserver_preload([])  # Or newer Pythons import this file in the server.
    if kind == "pool":
        pool = context.Pool(1, work)
        pool.close()
        pool.join()
    elif kind == "executor":
        with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
            executor.submit(work).result()
    elif kind == "loader":
        from torch.utils.data import DataLoader

        list(DataLoader([0], num_workers=1, worker_init_fn=work, multiprocessing_context=context))
    else:
        worker = context.Process(target=work)
        worker.start()
        worker.join()


if __name__ == "__main__":
    main()
