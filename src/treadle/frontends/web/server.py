"""The page's routes, and its server. A handler's signature says what its query or form holds."""

import hashlib
import socket
from collections.abc import Callable
from inspect import signature
from typing import Any, get_origin

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from treadle import Agent, ConfigError, TreadleError
from treadle.frontends.web.actions import Actions, Outcome
from treadle.frontends.web.guard import Guard
from treadle.frontends.web.rendering import STATIC, TEMPLATES
from treadle.frontends.web.screens import Screens, Values
from treadle.host import Background


def serve(agent: Agent, guard: Guard, listener: socket.socket) -> None:
    background = Background(agent.cwd)
    screens, actions = Screens(agent, background), Actions(agent, background)
    of_thread = (actions.send, actions.answer, actions.stop, actions.resume, actions.undo)
    of_copy = (actions.land, actions.resolve, actions.discard)
    routes = [
        _screen("/", screens.board),
        _screen("/attention", screens.attention),
        _screen("/new", screens.new),
        _screen("/cost", screens.cost),
        _screen("/threads/{id}", screens.thread),
        _screen("/threads/{id}/earlier", screens.earlier),
        _screen("/threads/{id}/changes", screens.changes),
        _screen("/threads/{id}/files", screens.files),
        _screen("/threads/{id}/undo", screens.undo),
        _screen("/threads/{id}/cost", screens.thread_cost),
        _action("/new", actions.start),
        *(_action(f"/threads/{{id}}/{action.__name__}", action) for action in (*of_thread, *of_copy)),
        Mount("/static", StaticFiles(directory=STATIC)),
    ]
    failures: dict[Any, Any] = dict.fromkeys((TreadleError, OSError, 404), _failure)
    app = Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, guard)], exception_handlers=failures)
    # The access log would hold the secret.
    config = uvicorn.Config(app, ws="none", access_log=False, log_level="warning", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


def _screen(path: str, values: Callable[..., Values]) -> Route:
    def endpoint(request: Request) -> Response:
        page = _page(request, values.__name__, _call(values, request, request.query_params))
        tag = f'"{hashlib.sha256(page.encode()).hexdigest()}"'
        unchanged = request.headers.get("if-none-match") == tag
        return HTMLResponse(None if unchanged else page, 304 if unchanged else 200, {"ETag": tag})

    return Route(path, endpoint)


def _action(path: str, action: Callable[..., Outcome]) -> Route:
    async def endpoint(request: Request) -> Response:
        outcome = await run_in_threadpool(_call, action, request, QueryParams(await request.body()))
        return JSONResponse(outcome._asdict())

    return Route(path, endpoint, methods=["POST"])


def _call(handler: Callable[..., Any], request: Request, fields: QueryParams) -> Any:
    """Call the handler with the path's and the fields' values, each as its annotation says. A blank one is absent."""
    arguments = dict(request.path_params)
    for name, parameter in signature(handler).parameters.items():
        if name not in arguments and fields.get(name, "").strip():
            given = fields.getlist(name) if get_origin(parameter.annotation) is tuple else fields[name]
            try:
                arguments[name] = msgspec.convert(given, parameter.annotation, strict=False)
            except msgspec.ValidationError:
                raise ConfigError(f"`{name}` cannot be {fields[name]}.") from None
        elif name not in arguments and parameter.default is parameter.empty:
            raise ConfigError(f"The {name} is empty.")
    return handler(**arguments)


def _failure(request: Request, error: Exception) -> Response:
    said, code = (str(error), 400) if isinstance(error, TreadleError | OSError) else ("There is no such page.", 404)
    if request.method == "POST":
        return JSONResponse(Outcome(said)._asdict(), code)
    return HTMLResponse(_page(request, "failure", {"problem": said}), code)


def _page(request: Request, name: str, values: Values) -> str:
    return TEMPLATES.get_template(f"{name}.html").render(values, root=request.scope["root_path"], screen=name)
