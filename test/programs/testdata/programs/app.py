"""Counts requests in memory that the workers share, under a file lock."""
import fcntl
import mmap

hits = memoryview(mmap.mmap(-1, 8)).cast("Q")
lock = open("/tmp/lock", "w")


def app(environ, start_response):
    body = b"ok"
    fcntl.lockf(lock, fcntl.LOCK_EX)
    if environ["PATH_INFO"] == "/hit":
        hits[0] += 1
    else:
        body = b"%d" % hits[0]
    fcntl.lockf(lock, fcntl.LOCK_UN)
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
