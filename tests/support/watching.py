"""`gradpool watch` as a real process, and what its page is given."""

import json
import urllib.request

from support.processes import Process
from support.servers import eventually

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url):
    with _DIRECT.open(url, timeout=30) as response:
        return response.read()


class Watch(Process):
    """Has printed its `url` once constructed."""

    def __init__(self, *args, command="watch", **options):
        super().__init__(command, *args, **options)
        try:
            self.url = self.read_line().strip()
            assert self.url.startswith("http://127.0.0.1:"), self.url + self.log
        except BaseException:
            self.kill()
            raise

    def servers(self):
        return json.loads(fetch(self.url + "samples"))["servers"]

    def samples(self, shard=0):
        return self.servers()[shard]["samples"]

    def reported(self, worker, name="loss"):
        news = [each["news"][worker] for each in self.samples() if worker in each["news"]]
        return [report[name] for *_, report in news if name in report]

    def sees(self, worker, value):
        """Waits for a worker's report of that loss."""
        eventually(lambda: value in self.reported(worker))
