"""What each kernel is told. A record is written as 64-bit slots, and the kernel reads it back by these annotations."""

from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_args

from numpy.typing import NDArray

from unmoor.model.spec import Activation

if TYPE_CHECKING:
    # An array on the host; in a kernel, a bare address with C's arithmetic and no bounds.
    Pointer = Any
else:
    Pointer = NDArray

Floats = Annotated[Pointer, "f32"]
Ints = Annotated[Pointer, "i32"]
Longs = Annotated[Pointer, "i64"]
Weights = Annotated[Pointer, "weights"]  # these two take their element from the kernel's format
Inputs = Annotated[Pointer, "inputs"]

ACTIVATIONS: tuple[Activation | None, ...] = (None, *get_args(Activation))
SOURCE_DTYPES = ("float32", "float16", "bfloat16")
ROUNDINGS = (None, "int8", "fp8")
NO_NORM, RMS_NORM, LAYER_NORM = range(3)


class Value(NamedTuple):
    """A value of the graph. Its rows are padded with zeros."""

    data: Floats
    stride: int
    width: int


class Rows(NamedTuple):
    """The rows that an op works on: the step's, or those routed to one expert."""

    size: Longs
    numbers: Ints
    shares: Floats


class Norm(NamedTuple):
    kind: int
    eps: float
    weight: Floats
    bias: Floats


class Tiles(NamedTuple):
    """A product's left operand, as `[tile][chunk][row][one vector of words]`."""

    data: Inputs
    scales: Floats
    sums: Ints
    stride: int  # elements for each row
    run: int  # inputs that share a scale, or 0 if the whole row is rotated and shares one


class Matrix(NamedTuple):
    """A product's right operand, as `[panel][word of depth][output]`."""

    data: Weights
    scales: Floats
    panels: int
    panel_size: int  # in elements
    depth: int


class Pack(NamedTuple):
    sources: Longs  # the address of each output's weights
    source_dtype: int
    matrix: Matrix
    like: Inputs  # only its element matters


class Normalize(NamedTuple):
    x: Value
    out: Value
    rows: Rows
    norm: Norm


class Prepare(NamedTuple):
    x: Value
    out: Tiles
    rows: Rows
    norm: Norm
    depth: int
    smoothing: Floats  # or 0
    rounding: int  # as the checkpoint prescribes
    unit: float  # of that rounding, or 0 to follow each row


class Multiply(NamedTuple):
    x: Tiles
    matrix: Matrix
    bias: Floats
    out: Value
    rows: Rows
    band: int  # most rows in one task
    upcoming: Longs  # for each panel, the address of the one that the same thread is likely to read next
    activation: int
    gated: int
    add: int


class Select(NamedTuple):
    x: Value
    rows: Rows


class Route(NamedTuple):
    scores: Value
    rows: Rows
    routed: Rows  # one after another for all the experts
    capacity: int  # room for each
    active: int
    renormalize: int


class Step(NamedTuple):
    """Where each of a step's rows belongs."""

    positions: Ints
    tables: Ints  # where the row's sequence starts in `blocks`
    ends: Ints  # the row after its span's last
    blocks: Ints


class Turns(NamedTuple):
    """Rotary positions: for each row, a cosine and a sine for each channel of a head."""

    cos: Floats
    sin: Floats
    frequencies: Floats
    sides: Floats  # 1 if a channel's partner lies above it, -1 if below, 0 if it does not turn
    distance: int
    stride: int


class Turn(NamedTuple):
    turns: Turns
    step: Step


class Attend(NamedTuple):
    x: Value
    out: Value
    step: Step
    turns: Turns
    items: Ints  # where each task starts
    item_count: Longs
    cache: Weights  # this layer's part of the first block; `[block][layer][head][keys, values]`
    like: Inputs  # only its element matters
    block_stride: int
    head_stride: int
    heads: int
    kv_heads: int
    head_size: int
    depth: int  # the head size, padded
    q_norm: Norm
    k_norm: Norm
    scale: float
    key_unit: float  # what 1 stands for in the cache
    value_unit: float
    window: int
    causal: int


class Pick(NamedTuple):
    """See `protocol.Pick`. An address of 0, and a count or id of -1, stand for None."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    random: float
    logprobs: int
    forced: int
    allowed: Ints
    adjusted: int
    ids: Ints
    weaken: Floats
    offsets: Floats


class Sample(NamedTuple):
    logits: Value
    picks: Longs
    token_ids: Ints  # for each row, the chosen token and then the likeliest ones
    logprobs: Floats
    stride: int


class Instruction(NamedTuple):
    """One op of a program. It has `parts` tasks for every `grain` of what `size` holds when its turn comes."""

    kernel: int  # 0 ends the program
    record: Longs
    size: Longs
    grain: int
    parts: int


class Crew(NamedTuple):
    """What the threads share. Each cell has a cache line of its own."""

    current: Longs  # the address of the running instruction, or 0
    unfinished: Longs
    queues: Longs
    threads: int


QUEUE_STRIDE = 16
