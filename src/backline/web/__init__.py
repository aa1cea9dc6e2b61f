"""The dashboard: an ASGI app to mount, and a server for it. It needs the `web` extra."""

from importlib.util import find_spec

if _missing := [name for name in ("anyio", "hypercorn", "jinja2", "starlette") if not find_spec(name)]:
    raise ImportError(
        f"the dashboard needs {', '.join(_missing)}; install Backline with its `web` extra, as backline[web]"
    )

from ._app import Dashboard, create_app
from ._server import serve

__all__ = ["Dashboard", "create_app", "serve"]
