"""Which sequences hold which blocks of the KV cache, and which blocks hold a prefix that can be used again."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

# The block before (for a first block, the salt) and a block's own tokens. A dict compares these, not only their hash.
Prefix = tuple[int | str | None, tuple[int, ...]]


@dataclass(slots=True)
class Lease:
    """The blocks that one sequence holds, in order."""

    salt: str | None = None
    blocks: list[int] = field(default_factory=list)
    published: int = 0  # this many of the first blocks are full, and may be shared

    def prefix(self, number: int, tokens: list[int], size: int) -> Prefix:
        return self.blocks[number - 1] if number else self.salt, tuple(tokens[number * size : (number + 1) * size])


class BlockPool:
    """A block is held, idle (unheld, but with a prefix worth keeping), free, or as yet untouched.

    Whoever holds a published block holds the ones before it, and releases the last first. So a block is always
    evicted before the one that its prefix names, and a prefix never names a block that has since been reused.
    """

    def __init__(self, count: int, size: int, idle_limit: int) -> None:
        self.count, self.size = count, size
        self.held = 0
        # A touched block is committed memory. Past this many idle ones, evict rather than touch another.
        self._idle_limit = idle_limit
        self._holders: list[int] = []  # for each touched block
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blocks: dict[Prefix, int] = {}
        self._prefixes: dict[int, Prefix] = {}

    def find(self, tokens: list[int], within: int, salt: str | None) -> Lease:
        """The cached blocks that the first `within` tokens start with. They are not held until `acquire`."""
        lease = Lease(salt)
        for number in range(within // self.size):
            if (block := self._blocks.get(lease.prefix(number, tokens, self.size))) is None:
                break
            lease.blocks.append(block)
        lease.published = len(lease.blocks)
        return lease

    def acquire(self, found: Lease, length: int, spare: int) -> bool:
        """Holds what was found and room for `length` tokens in all, if that leaves `spare` blocks to others."""
        shared = sum(self._holders[block] > 0 for block in found.blocks)
        if self.held + -(-length // self.size) - shared + spare > self.count:
            return False
        for block in found.blocks:
            self._hold(block)
        return self.grow(found, length)

    def grow(self, lease: Lease, length: int) -> bool:
        """Makes room for `length` tokens, or changes nothing."""
        missing = -(-length // self.size) - len(lease.blocks)
        if self.held + missing > self.count:
            return False
        for _ in range(missing):
            lease.blocks.append(self._take())
        return True

    def publish(self, lease: Lease, tokens: list[int], computed: int) -> None:
        """Offers the blocks that are full of computed tokens to later sequences."""
        for number in range(lease.published, computed // self.size):
            own, prefix = lease.blocks[number], lease.prefix(number, tokens, self.size)
            block = self._blocks.setdefault(prefix, own)
            self._prefixes[block] = prefix
            if block != own:  # another sequence computed the same tokens first
                self._hold(block)
                self._drop(own)
                lease.blocks[number] = block
            lease.published = number + 1

    def release(self, lease: Lease) -> None:
        while lease.blocks:
            self._drop(lease.blocks.pop())
        lease.published = 0

    def audit(self, leases: Iterable[Lease]) -> None:
        """Asserts that the books agree with all the leases that there are."""
        holders = Counter(block for lease in leases for block in lease.blocks)
        assert holders == {block: count for block, count in enumerate(self._holders) if count}
        assert self.held == len(holders) and len(self._holders) <= self.count
        assert sorted([*holders, *self._idle, *self._free]) == list(range(len(self._holders)))
        assert self._blocks == {prefix: block for block, prefix in self._prefixes.items()}
        assert all(block in self._prefixes for block in self._idle) and self._prefixes.keys().isdisjoint(self._free)
        assert all(block in self._prefixes for block, count in holders.items() if count > 1)
        assert all(before in self._prefixes for before, _ in self._blocks if isinstance(before, int))

    def _take(self) -> int:
        if self._free:
            block = self._free.pop()
        elif len(self._holders) < self.count and len(self._idle) <= self._idle_limit:
            block = len(self._holders)
            self._holders.append(0)
        else:
            block = next(iter(self._idle))
            del self._blocks[self._prefixes.pop(block)]
        self._hold(block)
        return block

    def _hold(self, block: int) -> None:
        if not self._holders[block]:
            self.held += 1
            self._idle.pop(block, None)
        self._holders[block] += 1

    def _drop(self, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            self.held -= 1
            if block in self._prefixes:
                self._idle[block] = None
            else:
                self._free.append(block)
