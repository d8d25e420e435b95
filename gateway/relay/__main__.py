import asyncio

from gateway.process import Launch, run_child
from gateway.relay.app import App
from gateway.relay.context import running_relay
from gateway.serving import serve


async def main(launch: Launch, stop: asyncio.Event) -> None:
    async with running_relay(launch) as relay:
        await serve(App(relay), launch.listener(), stop, launch.settings.shutdown_timeout_s)


run_child(main)
