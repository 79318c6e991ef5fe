"""A middleware service that redacts a list of words, or denies traffic that contains one.

docs/middleware-services.md explains how to run it. It needs:

pip install grpcio grpcio-tools    # and 'pyjwt[crypto]', for --weir-key
"""

import argparse
import asyncio
import re
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]

# grpcio compiles middleware.proto, which it looks for on the module path.
sys.path.append(str(Path(__file__).resolve().parents[2] / "proto"))
pb, rpc = grpc.protos_and_services("middleware.proto")

MAX_PAYLOAD = 4 * 1024 * 1024
# The largest payload and its envelope together are more than gRPC accepts by default.
MAX_MESSAGE = 4_493_376


class Rules:
    """The validated `config` of a policy's entry: the words to look for, and what to do about them."""

    def __init__(self, config: Any) -> None:
        settings = dict(config.items())
        words = settings.pop("words", [])
        self.mode = settings.pop("mode", "redact")
        if settings or self.mode not in ("redact", "deny"):
            raise ValueError("the keys are `words` and `mode`, which is redact or deny")
        if isinstance(words, str | float | bool | None) or not all(isinstance(word, str) and word for word in words):
            raise ValueError("`words` is a list of words")
        # With no words, the pattern is (?!), which never matches.
        self.pattern = re.compile(b"|".join(re.escape(word.encode()) for word in words) or b"(?!)", re.IGNORECASE)

    def evaluate(self, payload: bytes) -> tuple[dict[str, Any], bytes | None]:
        """Returns the fields that HTTP and WebSocket results share, and the redacted payload if it changed."""
        redacted, count = self.pattern.subn(b"[REDACTED]", payload)
        if count == 0:
            return {"decision": pb.DECISION_ALLOW}, None
        findings = [pb.Finding(type="word", count=count, severity="low")]
        if self.mode == "deny":
            return {"decision": pb.DECISION_DENY, "reason_code": "listed_word", "findings": findings}, None
        return {"decision": pb.DECISION_ALLOW, "findings": findings}, redacted


class Guard:
    """Implements the four methods of the SupervisorMiddleware service."""

    def __init__(self, weir_key: bytes | None, audience: str) -> None:
        self.weir_key = weir_key
        self.audience = audience

    async def authenticate(self, context: Any) -> None:
        """Aborts the call unless it has a valid caller token. Without --weir-key, every call is accepted."""
        if self.weir_key is None:
            return
        import jwt  # type: ignore[import-not-found, unused-ignore]

        token = dict(context.invocation_metadata()).get("authorization", "").removeprefix("Bearer ")
        try:
            jwt.decode(token, self.weir_key, ["EdDSA"], audience=self.audience, issuer="openshell-gateway:weir")
        except jwt.InvalidTokenError:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "no valid caller token")

    async def Describe(self, _: Any, context: Any) -> Any:
        await self.authenticate(context)
        operations = (
            pb.SUPERVISOR_MIDDLEWARE_OPERATION_HTTP_REQUEST,
            pb.SUPERVISOR_MIDDLEWARE_OPERATION_WEBSOCKET_MESSAGE,
        )
        phase = pb.SUPERVISOR_MIDDLEWARE_PHASE_PRE_CREDENTIALS
        bindings = [pb.MiddlewareBinding(operation=o, phase=phase, max_payload_bytes=MAX_PAYLOAD) for o in operations]
        return pb.MiddlewareManifest(
            name="word guard", service_version="1", bindings=bindings, expected_audience=self.audience
        )

    async def ValidateConfig(self, request: Any, context: Any) -> Any:
        await self.authenticate(context)
        try:
            Rules(request.config)
        except ValueError as error:
            return pb.ValidateConfigResponse(valid=False, reason=str(error))
        return pb.ValidateConfigResponse(valid=True)

    async def EvaluateHttpRequest(self, request: Any, context: Any) -> Any:
        await self.authenticate(context)
        # weir does not decompress bodies, and words cannot be found in a compressed one.
        if any(header.name == "content-encoding" for header in request.headers):
            return pb.HttpRequestResult(decision=pb.DECISION_DENY, reason_code="compressed")
        fields, body = Rules(request.config).evaluate(request.body)
        mark = pb.WriteHeader(
            name="x-openshell-middleware-guard", value="checked", on_existing=pb.EXISTING_HEADER_ACTION_OVERWRITE
        )
        mutations = [pb.HeaderMutation(write=mark)]
        return pb.HttpRequestResult(**fields, body=body, has_body=body is not None, header_mutations=mutations)

    async def EvaluateWebSocketSession(self, events: AsyncIterator[Any], context: Any) -> AsyncIterator[Any]:
        await self.authenticate(context)
        # The preflight comes first. `session_start` and `session_end` get no answer.
        async for event in events:
            if event.HasField("preflight"):
                rules = Rules(event.preflight.config)
                decision = pb.WebSocketPreflightDecision(action=pb.WEB_SOCKET_PREFLIGHT_ACTION_INSPECT)
                yield pb.WebSocketSessionEventResult(preflight_decision=decision)
            elif event.HasField("message"):
                fields, redacted = rules.evaluate(event.message.text.encode())
                text = None if redacted is None else redacted.decode()
                result = pb.WebSocketMessageResult(**fields, sequence=event.message.sequence, text=text)
                yield pb.WebSocketSessionEventResult(message_result=result)


async def main() -> None:
    parser = argparse.ArgumentParser(description="A middleware service that redacts or denies a list of words.")
    parser.add_argument("--listen", default="127.0.0.1:50051", metavar="ADDR")
    parser.add_argument("--tls", nargs=2, type=Path, metavar=("KEY", "CERTIFICATE"), help="serve TLS")
    parser.add_argument("--weir-key", type=Path, metavar="PEM", help="require tokens from `weir middleware key`")
    parser.add_argument("--audience", default="urn:openshell:extension:middleware:guard")
    args = parser.parse_args()

    server = grpc.aio.server(options=[("grpc.max_receive_message_length", MAX_MESSAGE)])
    guard = Guard(args.weir_key.read_bytes() if args.weir_key else None, args.audience)
    rpc.add_SupervisorMiddlewareServicer_to_server(guard, server)
    if args.tls:
        credentials = grpc.ssl_server_credentials([tuple(file.read_bytes() for file in args.tls)])
        port = server.add_secure_port(args.listen, credentials)
    else:
        port = server.add_insecure_port(args.listen)
    await server.start()
    print(f"listening on port {port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main())
