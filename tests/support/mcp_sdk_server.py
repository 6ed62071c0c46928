"""An MCP server written with the official SDK. With `oauth` it serves HTTP behind a sign-in, and prints its URL."""

import secrets
import socket
import sys
import time
from typing import Annotated

import anyio
import uvicorn
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from pydantic import BaseModel


class Booking(BaseModel):
    guests: int
    outside: bool


class AnyPort(OAuthClientInformationFull):
    def validate_redirect_uri(self, redirect_uri):
        return redirect_uri


class SignIn:
    """Approves everyone. The first access token lasts one request, so that the client must renew it."""

    def __init__(self, resource):
        self.resource, self.clients, self.codes, self.uses = resource, {}, {}, {"fixed-key": 1000}
        self.clients["ours"] = AnyPort(
            client_id="ours", client_secret="shh", redirect_uris=None, token_endpoint_auth_method="client_secret_post"
        )

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        code = secrets.token_hex()
        asked = params.model_dump(exclude={"state", "scopes"})
        self.codes[code] = AuthorizationCode(
            code=code, scopes=[], expires_at=time.time() + 600, client_id=client.client_id, **asked
        )
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.pop(authorization_code, None)

    async def exchange_authorization_code(self, client, authorization_code):
        return self._token(1)

    async def load_refresh_token(self, client, refresh_token):
        return RefreshToken(token=refresh_token, client_id=client.client_id, scopes=[])

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        return self._token(1000)

    async def load_access_token(self, token):
        self.uses[token] = self.uses.get(token, 0) - 1
        valid = self.uses[token] >= 0
        return AccessToken(token=token, client_id="any", scopes=[], resource=self.resource) if valid else None

    def _token(self, uses):
        self.uses[token := secrets.token_hex()] = uses
        return OAuthToken(access_token=token, refresh_token=secrets.token_hex())


def sample(**options):
    server = MCPServer("sample", instructions="Tables are numbered from 1.", log_level="ERROR", **options)
    cancelled = anyio.Event()

    @server.tool()
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @server.tool()
    def book(booking: Annotated[Booking, Resolve(lambda: Elicit("Which table?", Booking))]) -> str:
        """Book a table."""
        return f"{booking.guests} guests, outside: {booking.outside}"

    @server.tool()
    async def grow(context: Context) -> str:
        server.add_tool(lambda: "new", name="sprout")
        await context.notify_tools_changed()
        return "grown"

    @server.tool()
    async def hang(context: Context) -> str:
        try:
            await context.report_progress(1, 2, "halfway")
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    @server.tool()
    async def await_cancel() -> str:
        await cancelled.wait()
        return "it was cancelled"

    return server


if __name__ == "__main__" and sys.argv[1:] == ["oauth"]:
    listener = socket.create_server(("127.0.0.1", 0))
    root = f"http://127.0.0.1:{listener.getsockname()[1]}"
    registration = ClientRegistrationOptions(enabled=True)
    auth = AuthSettings(issuer_url=root, resource_server_url=f"{root}/mcp", client_registration_options=registration)
    app = sample(auth=auth, auth_server_provider=SignIn(f"{root}/mcp")).streamable_http_app()
    print(f"{root}/mcp", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
elif __name__ == "__main__":
    sample().run()
