"""Runs each line from a client as a cell of a Jupyter kernel, and answers with its value. It interrupts a cell that prints."""
import socket

from jupyter_client.manager import start_new_kernel

manager, kernel = start_new_kernel(startup_timeout=600)


def run(cell):
    answers = []

    def hear(message):
        kind, content = message["msg_type"], message["content"]
        if kind == "execute_result":
            answers.append(content["data"]["text/plain"])
        elif kind == "error":
            answers.append(content["ename"])
        elif kind == "stream" and content["text"].strip():
            answers.append(repr(content["text"]))
        elif kind == "stream":
            manager.interrupt_kernel()

    kernel.execute_interactive(cell, output_hook=hear, stop_on_error=False)
    return answers


listener = socket.create_server(("", 5000))
while True:
    with listener.accept()[0] as client, client.makefile("rw") as lines:
        for line in lines:
            print(*run(line), file=lines, flush=True)
