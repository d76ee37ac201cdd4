"""Keeps a database for each journal mode in each folder, and commits to them over old and new connections."""
import socket
import sqlite3
import subprocess
import sys

MODES = "delete", "truncate", "persist", "memory", "wal", "off"


class Database:
    def __init__(self, folder, mode):
        self.path, self.mode, self.rows = f"{folder}/{mode}.db", mode, 0
        self.first, self.latest = self.connect(), self.connect()
        self.first.execute("create table t(n integer primary key, filler)")

    def connect(self):
        connection = sqlite3.connect(self.path, timeout=0, isolation_level=None)
        assert connection.execute(f"pragma journal_mode = {self.mode}").fetchone() == (self.mode,)
        return connection

    def insert(self, writer, other):
        writer.execute("begin immediate")
        writer.execute("insert into t values (?, randomblob(2000))", (self.rows,))
        try:
            other.execute("begin immediate")
            raise AssertionError(f"{self.path} has two writers")
        except sqlite3.OperationalError as error:
            assert error.sqlite_errorname == "SQLITE_BUSY", error
        writer.execute("commit")
        self.rows += 1
        assert other.execute("select count(*) from t").fetchone() == (self.rows,), self.path

    def commit(self):
        old, self.latest = self.latest, self.connect()
        for writer, other in (self.first, self.latest), (self.latest, self.first), (old, self.latest), (self.latest, old):
            self.insert(writer, other)
        # Closing a descriptor ends the process's locks, so SQLite must know that these are one file.
        self.first.execute("begin immediate")
        old.close()
        outsider = subprocess.run(["sqlite3", self.path, "begin immediate"], capture_output=True, text=True)
        assert "locked" in outsider.stderr, f"{self.path} has lost its lock"
        self.first.execute("commit")
        return self.rows

    def check(self):
        return self.first.execute("pragma integrity_check").fetchone()[0]


databases = [Database(folder, mode) for folder in sys.argv[1:] for mode in MODES]
listener = socket.create_server(("", 5000))
while True:
    with listener.accept()[0] as client, client.makefile("rw") as lines:
        for line in lines:
            action = {"commit": Database.commit, "check": Database.check}[line.strip()]
            print(*{action(database) for database in databases}, file=lines, flush=True)
