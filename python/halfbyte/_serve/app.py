"""The routes."""

import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from halfbyte._serve import access
from halfbyte._serve.engine import Engine
from halfbyte._serve.errors import ApiError
from halfbyte._serve.exchange import Exchange
from halfbyte._serve.metrics import Metrics
from halfbyte._serve.served_model import ServedModel

_ROUTES = "/v1/models, /v1/chat/completions, /v1/completions, /health and /metrics"


def create_app(model: ServedModel, engine: Engine, workers: Executor, api_key: str | None) -> FastAPI:
    metrics = Metrics(engine)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "halfbyte"}
    card["max_model_len"] = model.max_context  # vLLM's name

    async def check_access(request: Request) -> None:
        if api_key is None:
            access.refuse_web_pages(request.headers)
        else:
            access.require_key(request.headers, api_key)

    async def open_exchange(request: Request) -> AsyncIterator[Exchange]:
        """FastAPI resumes this once the reply is sent, or has failed."""
        status = 500
        try:
            with engine.admit() as ticket:
                exchange = Exchange(request, model, ticket, workers, metrics)
                try:
                    yield exchange
                finally:
                    exchange.close()
                status = exchange.status
        except ApiError as error:
            status = error.status
            raise
        finally:
            metrics.requests.labels(status).inc()

    guarded = APIRouter(dependencies=[Depends(check_access)])

    @guarded.post("/v1/chat/completions")
    async def chat(exchange: Annotated[Exchange, Depends(open_exchange)]) -> Response:
        return await exchange.respond(model.chat)

    @guarded.post("/v1/completions")
    async def completion(exchange: Annotated[Exchange, Depends(open_exchange)]) -> Response:
        return await exchange.respond(model.completion)

    @guarded.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @guarded.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        model.require_name(name)
        return card

    @guarded.get("/metrics")
    async def show_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _refuse))
    app.include_router(guarded)
    if api_key is not None:  # a page then gets no further than its key allows
        app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["GET", "POST"], allow_headers=["*"])

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    headers = getattr(error, "headers", None)
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: this server has {_ROUTES}")
    elif not isinstance(error, ApiError):  # uvicorn logs it
        error = ApiError(500, "the server failed; its log has the cause")
    return JSONResponse(error.body(), error.status, headers)
