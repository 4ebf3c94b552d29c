"""GPT-2's way of writing bytes as printable characters."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = {byte: 0x100 + index for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))}
_RESTORED = {character: byte for byte, character in _MOVED.items()}


def piece_of(spelling: bytes) -> str:
    return spelling.decode("latin-1").translate(_MOVED)


def bytes_of(piece: str) -> bytes:
    try:
        return piece.translate(_RESTORED).encode("latin-1")
    except UnicodeEncodeError:  # a token that was put in the vocabulary as plain text
        return piece.encode()
