"""HTTP connections to the services that we call ourselves: the control plane and a witness."""

import ipaddress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from sanning_anchor.errors import ConfigurationError

if TYPE_CHECKING:
    import urllib3


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def pool_for(url: "urllib3.util.Url", **options: Any) -> "urllib3.PoolManager":
    """Goes through the proxy that the environment names, which urllib3 leaves to its caller."""
    # Imported late, as most programs that load this module make no request.
    from urllib.request import getproxies, proxy_bypass

    import urllib3

    host, proxy = url.host or "", getproxies().get(url.scheme or "")
    if not proxy or is_loopback(host) or proxy_bypass(host):
        return urllib3.PoolManager(**options)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    try:
        login = urllib3.util.parse_url(proxy).auth
        headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
        return urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
    except ValueError:
        # urllib3's own message may quote the password.
        raise ConfigurationError(
            f"{url.scheme}_proxy must be like http://user:password@host:port, percent-encoded"
        ) from None
