"""Real processes on the test's database."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count

import psutil
from django.conf import settings as django_settings
from django.db import connection

from django_moul.models import Node
from tests.events import until


class Process(subprocess.Popen):
    def __init__(self, arguments, log, env):
        self.log = log
        with log.open("wb") as file:
            super().__init__(arguments, stdout=file, stderr=file, env=env, start_new_session=True)

    @property
    def output(self):
        return self.log.read_text()

    @property
    def nodes(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children()
        return []

    def signal_all(self, number):
        """As if the whole machine froze, thawed or lost power."""
        nodes = self.nodes
        self.send_signal(number)
        for node in nodes:
            with suppress(psutil.NoSuchProcess):
                node.send_signal(number)

    def stop(self):
        self.terminate()
        return self.wait(60)


class Site:
    """Keyword arguments are settings for the process; MOUL's keys are added to the test's own."""

    def __init__(self, folder):
        self.folder, self.processes, self.numbers = folder, [], count()

    @property
    def database(self):
        """A copy of the DATABASES entry, for a test to vary."""
        keys = ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT")
        return {key: connection.settings_dict[key] for key in keys}

    def python(self, *arguments, **settings):
        return self.run(sys.executable, "-u", *arguments, **settings)

    def run(self, *command, env=None, **settings):
        settings = {"DATABASES": {"default": self.database}} | settings
        settings["MOUL"] = django_settings.MOUL | settings.get("MOUL", {})
        env = os.environ | {"TEST_SETTINGS": json.dumps(settings)} | (env or {})
        log = self.folder / f"process-{next(self.numbers)}.log"
        self.processes.append(Process(list(map(str, command)), log, env))
        return self.processes[-1]

    def call(self, function, *arguments, **settings):
        """Call a module-level function, with arguments that repr() spells out."""
        module = function.__module__
        call = f"import {module}; {module}.{function.__name__}(*{arguments!r})"
        return self.python("-c", f"import django; django.setup(); {call}", **settings)

    def worker(self, *arguments, **settings):
        return self.python("-m", "django", "moul_worker", *arguments, **settings)

    def ready_worker(self, *arguments, **settings):
        def is_ready():
            return Node.objects.filter(pid__in=[node.pid for node in process.nodes]).exists()

        process = self.worker(*arguments, **settings)
        until(lambda: is_ready() or process.poll() is not None)
        assert process.poll() is None, process.output
        return process

    def burst(self, *arguments, **settings):
        process = self.worker("--burst", *arguments, **settings)
        assert process.wait(100) == 0, process.output
        return process

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                nodes = process.nodes
                process.signal_all(signal.SIGKILL)
                process.wait()
                until(lambda nodes=nodes: not any(map(is_alive, nodes)))
            print(f"--- {' '.join(process.args[2:])}\n{process.output[-5000:]}")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


WINDOWS = """
import os, signal, subprocess, sys

sys.modules["fcntl"] = None
del os.fork, os.forkpty, os.register_at_fork, os.mkfifo, os.getuid, os.killpg, os.getpgrp
del os.memfd_create, os.chown
del signal.SIGHUP, signal.SIGCHLD, signal.pthread_sigmask


class Popen(subprocess.Popen):
    terminate = subprocess.Popen.kill

    def __init__(self, *arguments, pass_fds=(), **options):
        assert not pass_fds, "A child inherits only its standard streams."
        super().__init__(*arguments, **options)


subprocess.Popen = Popen
"""


def without_posix(folder):
    """The environment of a Python that lacks what Windows lacks, and where to terminate kills."""
    (folder / "sitecustomize.py").write_text(WINDOWS)
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.getcwd()])}
