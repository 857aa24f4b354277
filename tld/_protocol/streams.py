"""Reads frames from asyncio streams."""

import asyncio

from tld._protocol import wire


async def receive(
    reader: asyncio.StreamReader, limit: int = wire.MAX_FRAME_BYTES
) -> tuple[int, object]:
    """Returns the next request id and message. Raises EOFError when the peer has gone."""
    try:
        length = wire.body_length(await reader.readexactly(wire.HEADER_BYTES), limit)
        return wire.decode_frame(await reader.readexactly(length))
    except ConnectionError as error:
        raise EOFError(str(error)) from None
