"""What an app's own back end has to do: know who is calling, limit what they send, and carry the bytes."""

import hmac
import secrets
from dataclasses import asdict
from importlib.resources import files

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedkeel.devices import Server

_BYTES = "application/octet-stream"
_SCRIPT = "text/javascript"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; img-src data:",
    "X-Content-Type-Options": "nosniff",
}


class Logins:
    """A stand-in for your app's: anybody may join, but nobody can take another's id."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(32)

    def _token(self, device: str) -> str:
        return f"{device}.{hmac.digest(self._secret, device.encode(), 'sha256').hex()}"

    def new(self) -> dict[str, str]:
        device = f"tab-{secrets.token_hex(4)}"
        return {"device": device, "token": self._token(device)}

    def device_of(self, call: Request) -> str:
        token = call.headers.get("Authorization", "").removeprefix("Bearer ")
        device = token.partition(".")[0]
        if not hmac.compare_digest(token.encode(), self._token(device).encode()):
            raise HTTPException(401)
        return device


async def _body(call: Request, most_bytes: int) -> bytearray:
    """It counts what arrives, since a stated length may be absent."""
    body = bytearray()
    try:
        async for chunk in call.stream():
            if len(body) + len(chunk) > most_bytes:
                raise HTTPException(413, headers={"Connection": "close"})
            body += chunk
    except ClientDisconnect:
        raise HTTPException(400) from None
    return body


def _fixed(path: str, content: bytes, kind: str) -> Route:
    return Route(path, lambda call: Response(content, headers=_HEADERS, media_type=kind))


def back_end(server: Server, wasm: bytes) -> Starlette:
    logins = Logins()

    # Starlette runs a plain function on a thread, so a large model's bytes do not hold up its event loop.
    def request(call: Request) -> Response:
        content = server.request(logins.device_of(call))
        return Response(status_code=204) if content is None else Response(content, media_type=_BYTES)

    async def reply(call: Request) -> Response:
        device = logins.device_of(call)
        receipt = await run_in_threadpool(server.reply, device, await _body(call, server.largest_reply))
        return JSONResponse(asdict(receipt))

    def status(call: Request) -> Response:
        """Not all of it: the metrics may name other devices, and an error may name files."""
        found = server.status()
        shown = {key: found[key] for key in ("status", "round", "rounds", "replies", "needed")}
        return JSONResponse(shown | {"accuracy": found["metrics"].get("test_accuracy")})

    own = files(__package__)
    routes = [
        Route("/join", lambda call: JSONResponse(logins.new()), methods=["POST"]),
        Route("/request", request, methods=["POST"]),
        Route("/reply", reply, methods=["POST"]),
        Route("/status", status),
        _fixed("/plan.bin", server.plan, _BYTES),
        _fixed("/fedkeel.wasm", wasm, "application/wasm"),
        _fixed("/fedkeel.mjs", (files("fedkeel.ondevice") / "runtime" / "fedkeel.mjs").read_bytes(), _SCRIPT),
        _fixed("/", (own / "page.html").read_bytes(), "text/html"),
        _fixed("/page.css", (own / "page.css").read_bytes(), "text/css"),
        *(_fixed(f"/{name}", (own / name).read_bytes(), _SCRIPT) for name in ("page.js", "worker.js")),
    ]
    # Otherwise another site could reach it, by pointing a name of its own at this machine.
    only_loopback = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Starlette(routes=routes, middleware=[only_loopback])
