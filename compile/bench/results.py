"""What a benchmark finds. `--json` writes a `Report` as it stands here."""

from msgspec import Struct


class Run(Struct):
    """One kind of request, repeated for a while."""

    clients: int
    requests: int
    qps: float
    p50_ms: float
    p99_ms: float
    stages_ms: dict[str, float]
    """Medians. `device` is the sum of the `device.KIND` stages."""
    window: str
    """`minute` or `third`: the part of the run that the next two rates cover."""
    first_qps: float | None
    last_qps: float | None
    watts: float | None
    celsius: float | None


class Memory(Struct):
    host_mib: float
    host_peak_mib: float
    gpu_mib: float | None
    """Beyond a bare CUDA context, with the weights. On a Jetson, all that was taken from the board's one memory."""
    torch_imported: bool


class Soak(Struct):
    """Readings after the warm-up, and after each quarter of the requests."""

    requests: int
    host_mib: list[float]
    gpu_mib: list[float]


class Measured(Struct):
    """One engine's figures."""

    startup_seconds: float
    alone: Run
    sustained: Run
    memory: Memory
    reuse: dict[str, Run] = {}
    soak: Soak | None = None
    notes: list[str] = []


class Floor(Struct):
    tflop: float
    tflops: float
    matrix_size: int
    ms: float


class Setting(Struct, kw_only=True):
    """What the reports of all workloads hold."""

    model: str
    hardware: str
    jetson: bool
    power_mode: str | None
    device: str
    dtype: str
    backends: list[str]
    weights_mib: float
    image_tokens: int
    text_tokens: int
    duration_seconds: float
    summary: dict[str, float] = {}
    notes: list[str] = []


class Report(Setting, kw_only=True):
    image: tuple[int, int]
    engines: dict[str, Measured] = {}
    floor: Floor | None = None
