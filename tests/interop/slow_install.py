"""A `runtime_env` field whose install takes as many seconds as it says, and needs no network."""

import asyncio
import json
import time

from ray._private.runtime_env.plugin import RuntimeEnvPlugin

PLUGINS = json.dumps([{"class": f"{__name__}.SlowInstall"}])


class SlowInstall(RuntimeEnvPlugin):
    name = "install_seconds"

    def __init__(self):
        self._ends = {}  # as with pip and conda, a node installs the same thing only once

    async def create(self, uri, runtime_env, context, logger):
        seconds, now = runtime_env[self.name], time.monotonic()
        await asyncio.sleep(self._ends.setdefault(seconds, now + seconds) - now)
        return 0
