"""The calls on a front's list of its shards."""

from urllib.parse import quote

import msgspec

from gateway.client.connection import HttpRequest, Steps, decoding


class ListedShard(msgspec.Struct):
    shard_id: str
    url: str
    up: bool


def listed_shards(front_url: str) -> Steps[list[ListedShard]]:
    reply = yield HttpRequest(f"{front_url}/admin/shards")
    with decoding("the list of shards"):
        return msgspec.json.decode(reply.content, type=list[ListedShard])


def give_up(front_url: str, shard_id: str) -> Steps[None]:
    yield HttpRequest(f"{front_url}/admin/shards/{quote(shard_id, safe='')}", method="DELETE")
