"""A real RTSP server on loopback, and cameras that publish to it."""

import socket
import subprocess
import time
from contextlib import ExitStack, suppress

from tests.videos import PASSWORD, program

SETTINGS = """
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
readTimeout: 120s
authInternalUsers: [{{user: admin, pass: {password}, permissions: [{{action: publish}}, {{action: read}}]}}]
paths: {{all_others: }}
"""


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen."
        time.sleep(0.05)
    return result


class Server(ExitStack):
    def __init__(self, folder):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._log, settings = folder / "mediamtx.log", folder / "mediamtx.yml"
        settings.write_text(SETTINGS.format(port=self.port, password=PASSWORD))
        with self._log.open("w") as log:
            self._start([program("mediamtx"), settings], stdout=log, cwd=folder)
        try:
            until(self._listens)
        except BaseException:
            self.close()
            raise

    def url(self, camera):
        return f"rtsp://admin:{PASSWORD}@127.0.0.1:{self.port}/{camera}"

    def publish(self, clip, *cameras):
        """A process for each, which sends the clip round and round at its own pace."""
        before = self._published()
        command = [program("ffmpeg"), "-nostdin", "-v", "quiet", "-re", "-stream_loop", "-1", "-i", clip, "-c", "copy"]
        started = [self._start([*command, "-f", "rtsp", "-rtsp_transport", "tcp", self.url(one)]) for one in cameras]
        until(lambda: self._published() >= before + len(cameras))
        return started

    def _published(self):
        return self._log.read_text().count("is publishing to path")

    def _listens(self):
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def _start(self, command, **options):
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process
