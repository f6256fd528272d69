"""An engine over HTTP, with the same methods as one in process."""

import functools
import json
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from typing import Any, Self

from samegrad.serving.engine import ROUTES
from samegrad.serving.errors import EngineError

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class EngineClient:
    """`client.generate(text=...)` posts to `url/generate`. Fields go by keyword."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")

    @property
    def url(self) -> str:
        return self._url

    def __getattr__(self, route: str) -> Any:
        if route not in ROUTES:
            raise AttributeError(f"An engine has no {route!r}. It has {', '.join(ROUTES)}.")
        return functools.partial(self._post, route)

    def _post(self, route: str, /, **fields: Any) -> Any:
        body = json.dumps(fields, default=str).encode()
        request = urllib.request.Request(f"{self.url}/{route}", body, {"Content-Type": "application/json"})
        try:
            with _DIRECT.open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                ours = error.headers.get_content_type() == "application/json"
                raise EngineError(json.load(error).get("message") if ours else str(error)) from None
        except OSError as error:
            raise EngineError(f"The engine at {self.url} does not answer: {error}") from None


class EngineServer(EngineClient):
    """Starts `samegrad serve`, without waiting for it. It ends at `close()`, or with this process."""

    def __init__(self, model: str, *, tp: int = 1, dtype: str = "auto", port: int = 0) -> None:
        super().__init__("")
        options = ["--tp", str(tp), "--dtype", dtype, "--port", str(port), "--exit-with-stdin"]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", "samegrad", "serve", str(model), *options]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, start_new_session=True)

    @property
    def url(self) -> str:
        """Waits until the server is ready."""
        assert self.process.stdout is not None
        while not self._url.startswith("http://"):
            if self._log.closed:
                raise EngineError("This engine is closed.")
            self._url = self.process.stdout.readline().decode().strip()
            if not self._url and self.process.poll() is not None:
                self._log.seek(0)
                raise EngineError(f"The engine did not start: {self._log.read()[-2000:].strip()}")
        return self._url

    def close(self) -> None:
        if not self._log.closed:
            self.process.terminate()
            try:
                self.process.communicate(timeout=10)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.communicate()
            self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
