"""Tends four children with psutil, which knows a process by its ID and its start time."""
import socket

import psutil


def spawn():
    child = psutil.Popen(["sleep", "infinity"])
    return child, child.create_time()


def tend():
    listed = psutil.Process().children()
    assert {child.pid for child in listed} == {child.pid for child, _ in children}, listed
    for child, started in children:
        assert child.is_running(), f"{child} is taken for dead"
        assert psutil.Process(child.pid).create_time() == started, f"{child} has another start time"
        child.suspend()
        while child.status() != psutil.STATUS_STOPPED:
            pass
        child.resume()
    # The first three last throughout.
    youngest, started = children.pop()
    youngest.terminate()
    assert youngest.wait() == -15
    children.append(spawn())
    assert children[-1][1] >= started, "a child started before the one that it replaces"
    return len(listed)


children = [spawn() for _ in range(4)]
listener = socket.create_server(("", 5000))
while True:
    with listener.accept()[0] as client, client.makefile("rw") as lines:
        for _ in lines:
            print(tend(), file=lines, flush=True)
