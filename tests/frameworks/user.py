"""Runs under the frameworks' Python: calls the agent of the recipe in the given file, with what is the user's own."""

import asyncio
import inspect
import os
import runpy
import sys
import tempfile
from types import SimpleNamespace


def look(path: str) -> str:
    """Reads a file.

    Args:
        path: The name of the file.
    """
    return "".join(f"Line {number} of {path} is in order.\n" for number in range(40))


async def look_async(path: str) -> str:
    return look(path)


look_async.__name__, look_async.__doc__ = look.__name__, look.__doc__

if __name__ == "__main__":
    recipe, name = sys.argv[1:]
    own = {"look": look_async if name == "inspect-ai" else look, "tools": [], "new_folder": tempfile.mkdtemp}
    if agent := runpy.run_path(recipe, own).get("agent"):
        # The driver sets no variables for a function, so the recipe must not depend on them.
        base_url, key, _ = map(os.environ.pop, ("OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_API_BASE"))
        result = agent(SimpleNamespace(model="sim", base_url=base_url, api_key=key), os.environ["PANE_TASK"])
        print(asyncio.run(result) if inspect.iscoroutine(result) else result)
