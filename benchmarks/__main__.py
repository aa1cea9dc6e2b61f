"""Backline beside its peers. Run `python -m benchmarks [SUITE ...]`; the default suite is `memory`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.harness import Row, argument_parser, report

HOW = {"add": "add", "tasks": "100 tasks adding", "add_many": "add_many"}
RATE, PEERS = "benchmarks.jobs:rate", "benchmarks.peers:"


def latency_rows(store: str, peers: dict[str, tuple[str, dict[str, object]]]) -> list[Row]:
    rows = [Row(f"{name} latency", PEERS + case, kwargs, unit="µs") for name, (case, kwargs) in peers.items()]
    ours = "benchmarks.jobs:latency", {"store": store}, None, "µs"
    return rows + [Row(f"{store} latency, to {name}", *ours, f"{name} latency", 1, True) for name in peers]


def backlog_rows(store: str, backlog: int, jobs: int) -> list[Row]:
    case, size = "benchmarks.jobs:rate_with_backlog", {"store": store, "jobs": jobs}
    none, large = {**size, "backlog": 0}, {**size, "backlog": backlog}
    rows = [
        Row(f"{store}, no backlog", case, none, "rate"),
        Row(
            f"{store}, backlog of {backlog:,}", case, large, "rate", peer=f"{store}, no backlog", target=0.75
        ),
    ]
    reads = () if store == "memory" else ("open", "counts", "look-up", "find")
    return rows + [Row(f"{store} {read}, backlog of {backlog:,}", case, large, read, "ms") for read in reads]


def memory() -> list[Row]:
    features = {
        "serial": "concurrency=1",
        "instance": "a typed payload",
        "typed": "a typed payload from a dict",
        "middleware": "a middleware",
        "timeout": "a timeout",
        "listener": "a listener",
    }
    return [
        Row("pool", "benchmarks.pool:rate"),
        Row("huey", PEERS + "huey_rate", {"store": "memory", "jobs": 30_000}),
        Row("taskiq", PEERS + "taskiq_rate", {"jobs": 10_000}),
        *(
            Row(f"{HOW[how]}, to {peer}", RATE, {"how": how}, peer=peer, target=target)
            for peer, targets in (("pool", (1.75, 1.5, 2.5)), ("huey", (5, 5, 8)))
            for how, target in zip(HOW, targets, strict=True)
        ),
        Row("map", RATE, {"how": "map"}, peer="pool", target=1.75),
        *(
            Row(f"add with {label}", RATE, {"feature": name}, peer="pool", target=1)
            for name, label in features.items()
        ),
        Row("pool whose handler yields", PEERS + "pool_with_yielding_handler"),
        Row(
            "add with a handler that yields",
            RATE,
            {"feature": "yields"},
            peer="pool whose handler yields",
            target=1,
        ),
        Row("add with spans and metrics", RATE, {"feature": "telemetry", "jobs": 5_000}, peer="pool"),
        *latency_rows(
            "memory", {"pool": ("pool_latency", {}), "huey": ("huey_latency", {"store": "memory"})}
        ),
        *backlog_rows("memory", 1_000_000, 200_000),
        Row(
            "a waiting job",
            "benchmarks.jobs:bytes_for_a_waiting_job",
            unit="bytes",
            target=400,
            lower_is_better=True,
        ),
        Row("import trio", "benchmarks.jobs:import_time", {"module": "trio"}, unit="ms"),
        Row(
            "import backline",
            "benchmarks.jobs:import_time",
            {"module": "backline"},
            None,
            "ms",
            "import trio",
            1.5,
            True,
        ),
    ]


def durable(
    store: str, peer: str, sizes: tuple[int, int, int], targets: tuple[float, float, float]
) -> list[Row]:
    apart = "benchmarks.jobs:across_processes", {"store": store, "jobs": sizes[2]}
    return [
        *(
            Row(
                f"{store} {HOW[how]}",
                RATE,
                {"store": store, "how": how, "jobs": jobs},
                peer=peer,
                target=target,
            )
            for how, jobs, target in zip(HOW, sizes, targets, strict=True)
        ),
        Row(f"{store} map", RATE, {"store": store, "how": "map", "jobs": sizes[1]}, peer=peer),
        Row(
            f"{store}, handlers busy for 0.2 ms",
            RATE,
            {"store": store, "how": "add_many", "jobs": 4_000, "feature": "busy"},
        ),
        Row(f"{store} add, worker in another process", *apart, "add", peer=peer),
        Row(f"{store} add_many, worker in another process", *apart, "add_many", peer=peer),
        Row(f"{store} wake-up of another process", *apart, "latency", "µs"),
    ]


def sqlite() -> list[Row]:
    return [
        Row("SqliteHuey", PEERS + "huey_rate", {"store": "sqlite", "jobs": 3_000}),
        *durable("sqlite", "SqliteHuey", (4_000, 40_000, 50_000), (1.5, 15, 20)),
        *latency_rows("sqlite", {"SqliteHuey": ("huey_latency", {"store": "sqlite"})}),
        *backlog_rows("sqlite", 1_000_000, 50_000),
    ]


def files() -> list[Row]:
    return [
        Row("FileHuey", PEERS + "huey_rate", {"store": "files", "jobs": 4_000}),
        *durable("files", "FileHuey", (4_000, 4_000, 4_000), (0.7, 1, 1)),
        *latency_rows("files", {"FileHuey": ("huey_latency", {"store": "files"})}),
        *backlog_rows("files", 100_000, 4_000),
    ]


def redis() -> list[Row]:
    costs = {"cpu": "µs", "traffic": "bytes", "memory": "bytes", "saturation": "jobs/s"}
    return [
        Row("bullmq", PEERS + "bullmq", {"how": "add", "jobs": 4_000}),
        Row("bullmq addBulk", PEERS + "bullmq", {"how": "add_many", "jobs": 4_000}),
        Row("streaq on trio", PEERS + "streaq_rate", {"jobs": 1_000}),
        *durable("redis", "bullmq", (5_000, 30_000, 50_000), (2, 8, 10)),
        *latency_rows("redis", {"bullmq": ("bullmq", {"how": "latency", "jobs": 300})}),
        *(
            Row(
                f"Redis {cost}, {HOW[how]}",
                "benchmarks.jobs:redis_cost",
                {"how": how, "jobs": jobs},
                cost,
                unit,
            )
            for how, jobs in (("add", 5_000), ("add_many", 50_000))
            for cost, unit in costs.items()
        ),
        *backlog_rows("redis", 1_000_000, 50_000),
    ]


def graphs() -> list[Row]:
    rows = []
    for store, jobs in ("memory", 100_000), ("sqlite", 100_000), ("files", 10_000), ("redis", 100_000):

        def row(
            shape: str, size: int, peer: str | None = None, target: float | None = None, store: str = store
        ) -> Row:
            arguments = {"store": store, "shape": shape, "jobs": size}
            return Row(
                f"{store} {shape}, {size:,}", "benchmarks.graphs:rate", arguments, peer=peer, target=target
            )

        plain, serial = row("plain", jobs), row("serial", jobs // 10)
        rows += [plain, serial]
        for shape, peer in ("chain", serial), ("fan-out", plain), ("fan-in", plain):
            rows += [row(shape, jobs // 10), row(shape, jobs, peer.name, 0.5)]
        adds = {"store": store, "jobs": 50_000 if store == "memory" else 2_000}
        rows += [
            Row(f"{store} add alone", "benchmarks.jobs:adding_rate", {**adds, "how": "add"}),
            Row(
                f"{store} merge",
                "benchmarks.jobs:adding_rate",
                {**adds, "how": "merge"},
                peer=f"{store} add alone",
                target=1,
            ),
        ]
    return rows


SUITES: dict[str, Callable[[], list[Row]]] = {
    suite.__name__: suite for suite in (memory, sqlite, files, redis, graphs)
}


def bars(peers: dict[str, str], row_name: str) -> dict[str, str]:
    return peers | {f"Backline, {how}": row_name.format(how) for how in HOW.values()}


PANELS = {
    "In memory": bars({"Hand-written trio pool": "pool", "huey": "huey", "taskiq": "taskiq"}, "{}, to pool"),
    "SQLite": bars({"huey": "SqliteHuey"}, "sqlite {}"),
    "Files": bars({"huey, which does not sync": "FileHuey"}, "files {}"),
    "Redis": bars(
        {"bullmq": "bullmq", "bullmq addBulk": "bullmq addBulk", "streaq": "streaq on trio"}, "redis {}"
    ),
}

if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(SUITES)}")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the headline rows as an SVG")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    summaries = report([row for name in arguments.suites or ["memory"] for row in SUITES[name]()], arguments)
    if arguments.chart:
        arguments.chart.write_text(draw(PANELS, summaries))
