"""vLLM's routes."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.simulator import prompts, token_route
from gateway.simulator.engine import SimulatedEngine
from gateway.simulator.exchange import ResetConnection, SimulatedExchange
from gateway.simulator.protocol import ApiError, Json, RenderRequest, parse
from gateway.simulator.replies import VERSION

Handler = Callable[[Request], Awaitable[ASGIApp]]


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def fields_of(request: Request) -> Json:
    return parse(await request.body() or b"{}", Json)


def _flag(request: Request, name: str, default: bool) -> bool:
    return request.query_params.get(name, str(default)).lower() in ("true", "1")


class Routes:
    def __init__(self, engine: SimulatedEngine, reset_connection: ResetConnection) -> None:
        self.engine = engine
        self.tap: list[SimulatedExchange] = []
        self._reset_connection = reset_connection
        self._started_at = round(time.time(), 2)
        self._routes: dict[str, tuple[str, Handler]] = {
            "/v1/chat/completions": ("POST", self._model_call),
            "/v1/completions": ("POST", self._model_call),
            "/v1/chat/completions/render": ("POST", self._render),
            token_route.GENERATE_PATH: ("POST", self._model_call),
            "/v1/chat/completions/derender": ("POST", self._derender),
            "/v1/models": ("GET", self._models),
            "/tokenize": ("POST", self._tokenize),
            "/detokenize": ("POST", self._detokenize),
            "/health": ("GET", self._health),
            "/version": ("GET", self._version),
            "/metrics": ("GET", self._metrics),
        }
        self._dev_routes: dict[str, tuple[str, Handler]] = {
            "/pause": ("POST", self._pause),
            "/resume": ("POST", self._resume),
            "/is_paused": ("GET", self._is_paused),
            "/reset_prefix_cache": ("POST", self._reset_prefix_cache),
            "/collective_rpc": ("POST", self._collective_rpc),
            "/update_weight_version": ("POST", self._update_weight_version),
            "/weight_info": ("GET", self._weight_info),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == self.engine.options.unreachable_path:
            await self._reset_connection(scope)
            return
        try:
            response = await self._route(Request(scope, receive))
        except ApiError as error:
            response = json_response(error.body_for(self.engine.options.engine), error.status)
        except ClientDisconnect:
            return
        await response(scope, receive, send)

    async def _route(self, request: Request) -> ASGIApp:
        options, path = self.engine.options, request.scope["path"]
        guarded = options.api_key and path.startswith("/v1")
        if guarded and request.headers.get("authorization") != f"Bearer {options.api_key}":
            return json_response({"error": "Unauthorized"}, 401)
        if path == options.forbidden_path:
            return json_response({"error": "Forbidden"}, 403)
        route = self._routes.get(path) or (self._dev_routes.get(path) if options.dev_mode else None)
        served = {"/metrics": options.metrics, "/tokenize": options.tokenize, "/detokenize": options.tokenize}
        if path.endswith("render") or path == token_route.GENERATE_PATH:
            served[path] = options.scale_out
        if route is None or not served.get(path, True):
            return json_response({"detail": "Not Found"}, 404)
        methods, handler = route
        if request.method not in methods.split():
            return json_response({"detail": "Method Not Allowed"}, 405)
        return await handler(request)

    async def _model_call(self, request: Request) -> SimulatedExchange:
        exchange = SimulatedExchange(self.engine, request, await request.body(), self._reset_connection)
        if self.engine.options.tap:
            self.tap.append(exchange)
        return exchange

    async def _render(self, request: Request) -> Response:
        return json_response(
            token_route.render(self.engine.options, self.engine.tokenizer, await request.body())
        )

    async def _derender(self, request: Request) -> Response:
        return json_response(
            token_route.derender(self.engine.options, self.engine.tokenizer, await request.body())
        )

    async def _models(self, request: Request) -> Response:
        options = self.engine.options
        card = {
            "id": options.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": options.engine,
        }
        card |= {"root": options.model, "parent": None, "max_model_len": options.max_model_len}
        cards = [card]
        for name, _, path in (adapter.partition("=") for adapter in options.adapters):
            cards.append(card | {"id": name, "root": path, "parent": options.model, "max_model_len": None})
        last_keys: Json = {} if options.is_sglang else {"permission": []}
        return json_response({"object": "list", "data": [card | last_keys for card in cards]})

    async def _tokenize(self, request: Request) -> Response:
        options, tokenizer = self.engine.options, self.engine.tokenizer
        body = parse(await request.body(), RenderRequest)
        prompts.check_model(options, body.model)
        body.add_generation_prompt |= options.tokenize_always_prompts
        ids = prompts.tokenize(options, tokenizer, body, {})
        names = [tokenizer.decode([id_]) for id_ in ids] if body.return_token_strs else None
        return json_response(
            {"count": len(ids), "max_model_len": options.max_model_len, "tokens": ids, "token_strs": names}
        )

    async def _detokenize(self, request: Request) -> Response:
        fields, tokenizer = await fields_of(request), self.engine.tokenizer
        prompts.check_model(self.engine.options, fields.get("model"))
        return json_response(
            {"prompt": tokenizer.decode(prompts.checked_ids(tokenizer, fields.get("tokens")))}
        )

    async def _health(self, request: Request) -> Response:
        self.engine.counts["health_calls"] += 1
        return Response(status_code=200 if self.engine.options.healthy else 503)

    async def _version(self, request: Request) -> Response:
        return json_response({"version": VERSION})

    async def _metrics(self, request: Request) -> Response:
        options = self.engine.options
        started = [
            "# TYPE process_start_time_seconds gauge",
            f"process_start_time_seconds {self._started_at}",
        ]
        lines = started if options.start_time_metric else []
        for family in zip(*map(self._series, range(options.ranks)), strict=True):
            lines.append(f"# TYPE vllm:{family[0][0]} {family[0][1]}")
            lines += [f"vllm:{name}{{{labels}}} {float(value)}" for name, _, labels, value in family]
        return PlainTextResponse("\n".join(lines) + "\n")

    def _series(self, rank: int) -> list[tuple[str, str, str, float]]:
        engine, options = self.engine, self.engine.options
        model = f'engine="{rank}",model_name="{options.model}"'
        cache = (
            f'block_size="{options.block_size}",enable_prefix_caching="True",engine="{rank}",'
            f'kv_cache_size_tokens="{options.block_size * options.kv_blocks}",'
            f'num_gpu_blocks="{options.kv_blocks}"'
        )
        return [
            ("num_requests_running", "gauge", model, sum(each.rank == rank for each in engine.running)),
            ("num_requests_waiting", "gauge", model, sum(each.rank == rank for each in engine.waiting)),
            ("kv_cache_usage_perc", "gauge", model, engine.cache.usage),
            ("prefix_cache_queries_total", "counter", model, 0 if rank else engine.counts["prompt_tokens"]),
            ("prefix_cache_hits_total", "counter", model, 0 if rank else engine.counts["cached_tokens"]),
            ("generation_tokens_total", "counter", model, engine.counts["sampled_tokens"]),
            ("cache_config_info", "gauge", cache, 1),
        ]

    async def _pause(self, request: Request) -> Response:
        mode = request.query_params.get("mode", "abort")
        if mode not in ("abort", "wait", "keep"):
            raise ApiError(f"Invalid pause mode: {mode}", param="mode")
        await self.engine.pause(mode, _flag(request, "clear_cache", True))
        return json_response({"status": "paused"})

    async def _resume(self, request: Request) -> Response:
        self.engine.resume()
        return json_response({"status": "resumed"})

    async def _is_paused(self, request: Request) -> Response:
        return json_response({"is_paused": self.engine.pause_mode is not None})

    async def _reset_prefix_cache(self, request: Request) -> Response:
        success = not self.engine.running or _flag(request, "reset_running_requests", False)
        if success:
            self.engine.clear_cache()
        return json_response({"success": success})

    async def _collective_rpc(self, request: Request) -> Response:
        match await fields_of(request):
            case {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}:
                self.engine.configure(weights=path)
                return json_response({"results": [None]})
        raise ApiError("The simulator's only method is reload_weights, with kwargs.weights_path.")

    async def _update_weight_version(self, request: Request) -> Response:
        version = (await fields_of(request)).get("new_version")
        if not isinstance(version, str):
            raise ApiError("new_version must be a string.", param="new_version")
        self.engine.configure(weight_version=version)
        return json_response({"success": True, "new_version": version})

    async def _weight_info(self, request: Request) -> Response:
        return json_response({"weight_version": self.engine.options.weight_version})
