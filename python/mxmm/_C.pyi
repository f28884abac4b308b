from collections.abc import Sequence
from enum import Enum

class FormatInfo:
    name: str
    code_bits: int
    scale_bits: int
    block: int
    block_rows: int
    dense: bool
    k_multiple: int

class Problem:
    invariant: bool
    invariant_in_n: bool
    def __init__(
        self,
        x_format: int,
        w_format: int,
        batches: int,
        m: int,
        n: int,
        k: int,
        w_aligned: bool = True,
        scales_aligned: bool = True,
        transposed: bool = False,
        w_row_scales: bool = False,
        quantizes_x: bool = False,
        grouped: bool = False,
        fast_accum: bool = False,
        w_contiguous: bool = True,
    ) -> None: ...

class Device:
    arch: int
    sms: int
    shared_bytes: int
    shared_bytes_per_sm: int
    has_wgmma: bool
    block_scaled_mma: bool
    idle_sms: int
    largest_cluster: int
    def __init__(
        self,
        arch: int,
        sms: int,
        shared_bytes: int,
        shared_bytes_per_sm: int,
        has_wgmma: bool = False,
        block_scaled_mma: bool = False,
        idle_sms: int = 0,
        largest_cluster: int = 8,
    ) -> None: ...

class Kernel(Enum):
    general = 0
    decode = 1
    tile = 2
    transposed = 3
    fp8_tile = 4
    hopper = 5
    blackwell_tile = 6
    blackwell_decode = 7
    few_rows = 8
    decode_row = 9

class Native(Enum):
    absent = 0
    off = 1
    unchecked = 2
    agreed = 3
    disagreed = 4

class Deal:
    pair: int
    workers: int
    sharers: int
    band: int
    prefetch: int
    cluster: int

class Plan:
    kernel: Kernel
    tokens: int
    stages: int
    overlap: bool
    split: int
    stripes: int
    prefetch_kib: int
    lead: int
    tall: bool
    reorders_x: bool
    x_stages: int
    deal: Deal
    def __init__(self, integers: Sequence[int]) -> None: ...
    def integers(self) -> list[int]: ...

class Way(Enum):
    slices = 0
    expand = 1
    halves = 2
    fold = 3
    planes = 4
    swap = 5
    torch = 6

class Detour:
    way: Way
    batches: int
    tokens: int
    outputs: int
    by_torch: bool
    def __init__(self, integers: Sequence[int]) -> None: ...
    def integers(self) -> list[int]: ...

formats: list[FormatInfo]
cuda_targets: str
cpu_instruction_set: str  # reading either of these first runs the CPU code's check
cpu_finding: str
blackwell_model: bool
detour_integers: int
workspace_bytes: int

def choose(problem: Problem, device: Device) -> Plan: ...
def rounding_pays(exact: Problem, rounded: Problem, device: Device) -> bool: ...
def choose_or_recall(problem: Problem, device: Device) -> Plan: ...
def every_plan(problem: Problem, device: Device) -> list[Plan]: ...
def obstacle(problem: Problem, device: Device, plan: Plan) -> str | None: ...
def describe(problem: Problem, plan: Plan) -> str: ...
def choose_detour(problem: Problem, device: Device) -> Detour | None: ...
def every_detour(problem: Problem, device: Device) -> list[Detour]: ...
def sized_detour(problem: Problem, way: Way, by_torch: bool) -> Detour: ...
def describe_detour(problem: Problem, device: Device, detour: Detour) -> str: ...
def native_status(device_index: int) -> tuple[Native, str]: ...
def shared_bytes(problem: Problem, plan: Plan) -> int: ...
