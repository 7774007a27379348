"""The nodes of a job: separate folders, real processes, and a blob mount for each."""

import os
import signal
import subprocess
import threading
import time
import traceback
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
from azure.core.exceptions import AzureError, ResourceNotFoundError

from projects import BIN, TESTS


class Mount:
    """As with BlobFuse, a file goes up only once it is closed, and others' files appear late."""

    def __init__(self, container, prefix, folder, only=("",)):
        self.container, self.prefix, self.folder, self.only = container, prefix, folder, only
        self.known = {}  # the blob's etag and the file's stamp, when the two were last the same
        folder.mkdir(parents=True)
        self.pull()

    def stamp(self, name):
        with suppress(FileNotFoundError):
            status = (self.folder / name).stat()
            return status.st_mtime_ns, status.st_size
        return None

    def push(self, open_files):
        walk = (Path(at, name) for at, _, names in os.walk(self.folder) for name in names)
        stamps = {
            name: self.stamp(name) for name in (str(f.relative_to(self.folder)) for f in walk)
        }
        being_written = open_files()
        for name in sorted(filter(stamps.get, stamps), key=stamps.get):
            is_changed = stamps[name] != self.known.get(name, (None, None))[1]
            if is_changed and str(self.folder / name) not in being_written:
                with suppress(FileNotFoundError):
                    content = (self.folder / name).read_bytes()
                    blob = self.container.get_blob_client(self.prefix + name)
                    self.known[name] = (
                        blob.upload_blob(content, overwrite=True)["etag"],
                        stamps[name],
                    )
        for name in self.known.keys() - stamps.keys():
            del self.known[name]
            with suppress(ResourceNotFoundError):
                self.container.delete_blob(self.prefix + name)

    def pull(self):
        listed = [b for part in self.only for b in self.container.list_blobs(self.prefix + part)]
        etags = {blob.name[len(self.prefix) :]: blob.etag.strip('"') for blob in listed}
        for name in etags.keys() | self.known.keys():
            etag, stamp = self.known.get(name, ("", None))
            if stamp != self.stamp(name) or etag.strip('"') == etags.get(name):
                continue
            if name not in etags:
                (self.folder / name).unlink()
                del self.known[name]
                continue
            with suppress(AzureError, FileNotFoundError):  # it has been replaced or removed since
                content = self.container.download_blob(self.prefix + name).readall()
                (temporary := self.folder.with_name(f".{self.folder.name}")).write_bytes(content)
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                if stamp == self.stamp(name):
                    temporary.replace(self.folder / name)
                    self.known[name] = etags[name], self.stamp(name)


class Execution:
    """One job of a service. A subclass's `run` starts its processes, and says how it has ended."""

    def __init__(self, azure, time_limit):
        self.azure, self.time_limit = azure, time_limit
        self.state, self.detail, self.ending = "queued", "", None
        self.mounts, self.tag, self.attempts = [], uuid.uuid4().hex, 0
        self.thread = threading.Thread(target=self.live, daemon=True)
        self.thread.start()

    def live(self):
        try:
            while self.is_held() and not self.ending:
                time.sleep(0.1)
            outcome = self.ending or "requeued"
            while outcome == "requeued":
                self.attempts += 1
                self.folder = self.azure.folder / f"job-{self.tag[:8]}-{self.attempts}"
                self.mounts, self.deadline = [], time.monotonic() + self.time_limit
                outcome = self.run()
                self.ending = None
            self.state = outcome
        except Exception:
            self.azure.server.errors.append(traceback.format_exc())
            self.send(signal.SIGKILL)  # or the job would keep its ports from the next tests
            self.state = "failed"

    def end(self, how, number=signal.SIGKILL):
        self.ending, self.signal = how, number

    def variables(self, node):
        (scratch := self.folder / f"node-{node}" / "tmp").mkdir(parents=True, exist_ok=True)
        return self.azure.trust | {
            "PATH": f"{BIN}:{self.azure.node_programs}:/usr/bin:/bin",
            "HOME": str(scratch),
            "TMPDIR": str(scratch),
            "PYTHONPATH": str(TESTS / "guard"),
            "GUARD_LOG": os.environ["GUARD_LOG"],
            "STAND_IN_JOB": self.tag,
        }

    def start(self, command, folder, variables):
        with (self.folder / "output").open("ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, cwd=folder, env=variables, **options)

    def processes(self):
        everyone = psutil.process_iter(["environ"], ad_value=None)
        return [p for p in everyone if (p.info["environ"] or {}).get("STAND_IN_JOB") == self.tag]

    def open_files(self):
        found = set()
        for process in self.processes():
            with suppress(psutil.Error):
                found |= {file.path for file in process.open_files() if file.mode != "r"}
        return found

    def send(self, number):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def attend(self, started):
        """Until all have ended, one has failed, or the service ends them."""
        self.state, warned = "running", False
        while not any(statuses := [each.poll() for each in started]) and None in statuses:
            if time.monotonic() > self.deadline:
                self.end("timed out")
            if self.ending and self.signal == signal.SIGKILL:
                break
            if self.ending and not warned:
                warned = not self.send(self.signal)
            for mount in self.mounts:
                mount.push(self.open_files)
                mount.pull()
            time.sleep(0.4)
        self.send(signal.SIGSTOP)
        for mount in self.mounts:
            mount.push(self.open_files)
        self.send(signal.SIGKILL)
        for each in started:
            each.wait()
        return self.ending or ("failed" if any(statuses) else "completed")
