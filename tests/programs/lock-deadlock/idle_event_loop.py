"""A task waits on a queue whose producer has finished. The event loop's own socket is no download."""

# ends: hang

import asyncio
import sys


async def main():
    episodes = asyncio.Queue()
    for episode in range(5 if "--fixed" in sys.argv else 4):
        episodes.put_nowait(episode)
    for _ in range(5):
        await episodes.get()  # blame


asyncio.run(main())
