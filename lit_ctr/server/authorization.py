"""The header checks that a request must pass before its body is read."""

import ipaddress
import re
import secrets

from fastapi import HTTPException, Request

TOKEN_VARIABLE = "LIT_CTR_TOKEN"
JSON_MEDIA_TYPE = "application/json"


def authorize_request(request: Request, token: str) -> None:
    """Reject unauthenticated remote requests, and cross-site requests from a browser on this machine.

    A web page can post a form to a loopback address, but not JSON, so the content type check prevents
    cross-site request forgery. With DNS rebinding, the page's domain is in the `Host` header.

    Args:
        request: The incoming request.
        token: The expected bearer token. If it is empty, the `Host` header must be a loopback name.

    Raises:
        HTTPException: 401 for a wrong token, 403 for a wrong host, or 415 for a wrong content type.
    """
    headers = request.headers
    if token:
        if not is_authenticated(request, token) and request.scope["path"] != "/health":
            detail = "The bearer token is missing or invalid. Send the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
    elif not is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
        detail = f"The Host header must be localhost or a loopback address, unless {TOKEN_VARIABLE} is set."
        raise HTTPException(403, detail)
    media_type = headers.get("content-type", "").split(";")[0].strip().lower()
    if request.method == "POST" and media_type != JSON_MEDIA_TYPE:
        raise HTTPException(415, f"The body must be JSON, sent with Content-Type: {JSON_MEDIA_TYPE}.")


def is_authenticated(request: Request, token: str) -> bool:
    """Return whether `request` has the bearer token `token`, or `token` is empty."""
    scheme, _, credentials = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    return not token or (
        scheme.lower() == b"bearer" and secrets.compare_digest(credentials.strip(), token.encode())
    )


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
