"""Has a stock engine answer the gateway's route for liveness, so that probes work as before."""

from llm_recover.contract.http import LIVENESS_ROUTE, SWITCHED_OFF
from llm_recover.resume.asgi import App, AsgiMessage, Receive, Send


class Liveness:
    """Middleware. It must stand before the engine's check of the key."""

    def __init__(self, app: App) -> None:
        self._app = app

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" and "app" in scope:
            # Only now is all middleware in place, and some may have been added around this.
            application = scope["app"]
            application.middleware_stack = Liveness(application.middleware_stack)
        if scope["type"] != "http" or scope["path"] != LIVENESS_ROUTE:
            await self._app(scope, receive, send)
            return
        headers = [(b"content-length", b"%d" % len(SWITCHED_OFF))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": SWITCHED_OFF.encode()})
