"""usage: forwarder.py PORT FILE. Like a Service, it leads each new connection to the port in the file."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path


async def copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


async def forward(reader, writer):
    with suppress(OSError, ValueError):
        answers, requests = await asyncio.open_connection("127.0.0.1", int(Path(sys.argv[2]).read_text()))
        await asyncio.gather(copy(reader, requests), copy(answers, writer))
    writer.close()


async def main():
    await (await asyncio.start_server(forward, "127.0.0.1", int(sys.argv[1]))).serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
