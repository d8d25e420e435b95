"""Those of SGLang's routes that Pane calls."""

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from gateway.simulator import prompts
from gateway.simulator.engine import SimulatedEngine
from gateway.simulator.exchange import ResetConnection
from gateway.simulator.protocol import ApiError, Json, RenderRequest, parse
from gateway.simulator.routes import Routes, fields_of, json_response

VERSION = "0.5.23"
_FLUSHED = (
    "Cache flushed.\nPlease check backend logs for more details. "
    "(When there are running or waiting requests, the operation will not be performed.)\n"
)


class SglangRoutes(Routes):
    def __init__(self, engine: SimulatedEngine, reset_connection: ResetConnection) -> None:
        super().__init__(engine, reset_connection)
        self._retracted = False  # whether the paused requests have given up their cache
        self._dev_routes = {}
        self._routes = {
            "/v1/chat/completions": ("POST", self._model_call),
            "/v1/completions": ("POST", self._model_call),
            "/generate": ("POST", self._model_call),
            "/v1/models": ("GET", self._models),
            "/tokenize": ("POST", self._tokenize),
            "/detokenize": ("POST", self._detokenize),
            "/health": ("GET", self._health),
            "/ready": ("GET", self._ready),
            "/model_info": ("GET", self._model_info),
            "/v1/loads": ("GET", self._loads),
            "/openapi.json": ("GET", self._openapi),
            "/pause_generation": ("POST", self._pause),
            "/continue_generation": ("POST", self._resume),
            "/flush_cache": ("GET POST", self._flush_cache),
            "/update_weight_version": ("POST", self._update_weight_version),
            "/update_weights_from_disk": ("POST", self._update_weights_from_disk),
        }

    async def _tokenize(self, request: Request) -> Response:
        options = self.engine.options
        ids = prompts.tokenize(options, self.engine.tokenizer, parse(await request.body(), RenderRequest), {})
        # This length is the tokenizer's, which need not be the server's.
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": 2 * options.max_model_len})

    async def _detokenize(self, request: Request) -> Response:
        fields, tokenizer = await fields_of(request), self.engine.tokenizer
        hidden = tokenizer.hidden_ids if fields.get("skip_special_tokens", True) else ()
        ids = prompts.checked_ids(tokenizer, fields.get("tokens"))
        return json_response({"text": tokenizer.decode(id_ for id_ in ids if id_ not in hidden)})

    async def _ready(self, request: Request) -> Response:
        return Response(status_code=503 if self.engine.pause_mode else 200)

    async def _model_info(self, request: Request) -> Response:
        options = self.engine.options
        if not options.healthy:
            return Response(status_code=503)
        info = {"model_path": options.weights, "served_model_name": options.model}
        parsers = dict.fromkeys(
            ("reasoning_parser", "tool_call_parser"), "qwen3" if options.parsers else None
        )
        return json_response(info | {"weight_version": options.weight_version} | parsers)

    async def _loads(self, request: Request) -> Response:
        return json_response(
            {"version": VERSION, "loads": list(map(self._load, range(self.engine.options.ranks)))}
        )

    def _load(self, rank: int) -> Json:
        engine = self.engine
        return {
            "dp_rank": rank,
            "num_running_reqs": sum(each.rank == rank for each in engine.running),
            "num_waiting_reqs": sum(each.rank == rank for each in engine.waiting),
            "max_total_num_tokens": engine.options.block_size * engine.options.kv_blocks,
            "token_usage": engine.cache.usage,
            "total_prefill_uncached_tokens": engine.counts["prompt_tokens"] - engine.counts["cached_tokens"],
            "decode_moments": [float(engine.counts["sampled_tokens"])],
        }

    async def _openapi(self, request: Request) -> Response:
        return json_response({"paths": {path: {} for path in self._routes}})

    async def _pause(self, request: Request) -> Response:
        mode = (await fields_of(request)).get("mode", "abort")
        if mode not in ("abort", "retract", "in_place"):
            raise ApiError(f"Invalid mode: {mode}")
        self._retracted = mode == "retract"
        await self.engine.pause("abort" if mode == "abort" else "keep", clear_cache=False)
        return json_response({"message": "Generation paused successfully.", "status": "ok"})

    async def _resume(self, request: Request) -> Response:
        self.engine.resume()
        return json_response({"message": "Generation continued successfully.", "status": "ok"})

    async def _flush_cache(self, request: Request) -> Response:
        if self.engine.running and not (self.engine.pause_mode and self._retracted):
            return PlainTextResponse("Flush cache failed.\n", 400)
        self.engine.clear_cache()
        return PlainTextResponse(_FLUSHED)

    async def _update_weight_version(self, request: Request) -> Response:
        fields = await fields_of(request)
        if not isinstance(version := fields.get("new_version"), str):
            raise ApiError("new_version must be a string.")
        if fields.get("abort_all_requests", True):
            self.engine.abort_all()
            self.engine.notify()
        self.engine.configure(weight_version=version)
        message = f"Weight version updated to {version}"
        return json_response({"success": True, "message": message, "new_version": version})

    async def _update_weights_from_disk(self, request: Request) -> Response:
        """The model is then listed under the new path, whatever its name was."""
        fields, engine = await fields_of(request), self.engine
        if not isinstance(path := fields.get("model_path"), str):
            raise ApiError("model_path must be a string.")
        await engine.until(lambda: not engine.running or engine.pause_mode is not None)
        engine.configure(weights=path, model=path)
        if fields.get("flush_cache", True):
            engine.clear_cache()
        message = "Succeeded to update model weights."
        if (version := fields.get("weight_version")) is not None:
            engine.configure(weight_version=str(version))
            message += f" Weight version updated to {version}."
        return json_response({"success": True, "message": message, "num_paused_requests": 0})
