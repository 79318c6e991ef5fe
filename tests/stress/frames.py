"""A minimal HTTP/2 implementation, enough to fill a peer's flow-control windows without opening its own."""

from peer import RECORD

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, CONTINUATION, UNKNOWN = 0, 1, 3, 4, 6, 7, 9, 0xEE
ACK, END_HEADERS, REFUSED_STREAM = 1, 4, 7
FIELD_OVERHEAD = 32


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


NO_WINDOW = frame(SETTINGS, 0, 0, (4).to_bytes(2) + bytes(4))


def headers(stream, fields, size):
    """Encodes a header block of `fields`, padded with 200 more fields to just under `size` bytes."""
    left = size - sum(len(name) + len(value) + FIELD_OVERHEAD for name, value in fields.items())
    value = "v" * min((left - 1) // 200 - FIELD_OVERHEAD - 4, 126)
    fields = fields | {f"x{n:03}": value for n in range(200)}
    block = b"".join(b"\0%c%s%c%s" % (len(n), n.encode(), len(v), v.encode()) for n, v in fields.items())
    starts = range(0, len(block), RECORD)
    return b"".join(
        frame(CONTINUATION if at else HEADERS, END_HEADERS * (at == starts[-1]), stream, block[at : at + RECORD])
        for at in starts
    )


def window(stream, size, sparse):
    """Encodes DATA frames that fill a window of `size` bytes.

    If `sparse`, they begin with small frames that are separated by bytes to which flow control does not apply.
    """
    small = (frame(DATA, 0, stream, bytes(256)) + frame(UNKNOWN, 0, 0, bytes(RECORD))) * (128 * sparse)
    size -= 256 * 128 * sparse
    return small + b"".join(frame(DATA, 0, stream, bytes(min(RECORD, size - at))) for at in range(0, size, RECORD))


async def receive(peer):
    """Reads the next frame, and returns its type, flags, stream and payload. Settings and pings are acknowledged."""
    head = await peer.take(9)
    kind, flags, stream, payload = head[3], head[4], int.from_bytes(head[5:]), await peer.take(int.from_bytes(head[:3]))
    if kind in (SETTINGS, PING) and not flags & ACK:
        await peer.send(frame(kind, ACK, 0, payload if kind == PING else b""))
    return kind, flags, stream, payload


async def until(peer, wanted):
    """Returns the payload of the next frame of type `wanted`, and asserts that no reset comes before it."""
    while True:
        kind, _, _, payload = await receive(peer)
        if kind == wanted:
            return payload
        assert kind not in (RST_STREAM, GOAWAY), (kind, payload)
