"""The variables that take a build's own downloads through the site's proxy, or stop them."""

from __future__ import annotations

import os
import re

_SETTINGS = re.compile(
    r"(?i:(https?|ftp|all|no|cargo_http)_proxy)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|GIT_SSL_CA(INFO|PATH)|CARGO_HTTP_CAINFO|NODE_EXTRA_CA_CERTS|PIP_CERT|RUSTUP_DIST_SERVER"
)
# eb has no switch for this. A client gives up on such a proxy before it opens a socket.
_OFFLINE = {f"{scheme}_proxy": "offline://offline" for scheme in ("http", "https", "ftp")}


def variables(*, offline: bool = False) -> dict[str, str]:
    """Return the caller's settings for proxies and certificate authorities."""
    if offline:
        return {**_OFFLINE, "no_proxy": "localhost,127.0.0.1,::1"}  # tests start servers
    return {name: value for name, value in os.environ.items() if _SETTINGS.fullmatch(name)}
