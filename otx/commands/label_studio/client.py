"""Reading from Label Studio."""

import http.client
import json
from contextlib import closing
from urllib.parse import quote, urljoin, urlsplit

from otx.api.errors import InputError, OTXError

_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_TIMEOUT_SECONDS = 60


class Client:
    """It connects to one address and follows no redirect, so neither a task nor an answer can send the token away."""

    def __init__(self, url: str, token: str) -> None:
        self._home, self._token = urlsplit(url.rstrip("/") + "/"), token
        if self._home.scheme not in _CONNECTIONS or not self._home.hostname or "@" in self._home.netloc:
            raise InputError("--label-studio must be an address without a login, such as http://localhost:8080.")

    def fetch(self, address: str) -> bytes:
        if self._token.count(".") != 2:
            return self._send(address, {"Authorization": f"Token {self._token}"})
        # A personal access token only buys one that lasts a few minutes.
        body, headers = json.dumps({"refresh": self._token}), {"Content-Type": "application/json"}
        access = json.loads(self._send("api/token/refresh/", headers, body))["access"]
        return self._send(address, {"Authorization": f"Bearer {access}"})

    def _send(self, address: str, headers: dict[str, str], body: str | None = None) -> bytes:
        target = urlsplit(urljoin(self._home.geturl(), address))
        if target[:2] != self._home[:2]:
            raise InputError(f"{target.path} is not served by Label Studio. Upload the images, or use its local files.")
        path = quote(target._replace(scheme="", netloc="").geturl(), safe="/?=&%+")
        try:
            with closing(_CONNECTIONS[target.scheme](target.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                connection.request("POST" if body else "GET", path, body, headers)
                if (response := connection.getresponse()).status == 200:
                    return response.read()
                cause = f"status {response.status}"
        except (OSError, http.client.HTTPException) as error:
            cause = str(error)
        raise OTXError(f"Label Studio did not give {target.path} ({cause}). Check its address and its token.")
