"""Holding a trainer's logprobs against the sampler's."""

from starlette.routing import Route

ROUTES: list[Route] = []
