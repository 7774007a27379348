"""ResNet-50 on 2 workers with a core each, beside the same two with no communication.

Over loopback a sum is work for the same cores, so the backward pass can hide none of it. --link
slows the network down instead, and shows how much of that wait is hidden.
"""

import shlex

from turns import Contender, parser, race, ratios, spread

STRATEGIES = ("horovod", "native")


def behind_link(rate: str) -> list[str]:
    """A command's prefix. The rate is for both directions together."""
    limit = f"tc qdisc add dev lo root tbf rate {shlex.quote(rate)} burst 1mb latency 50ms"
    script = f'ip link set lo up && {limit} && exec "$@"'
    return ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh"]


def main() -> None:
    flags = parser(__doc__, batch=16, turns=5)
    flags.add_argument("--link", metavar="RATE", help="such as 2gbit; needs unshare, ip and tc")
    flags.add_argument("--strategies", nargs="+", default=STRATEGIES)
    options = flags.parse_args()
    prefix = behind_link(options.link) if options.link else []
    for framework in options.frameworks:
        rows = {"apart": Contender(framework, "apart", "native", 2)}
        for name in options.strategies:
            rows[name] = Contender(framework, "ours", name, 2, (), prefix)
            if options.link:
                rows[f"{name} fp16"] = Contender(
                    framework, "ours", name, 2, ["--fp16-allreduce"], prefix
                )
                rows[f"{name} sums"] = Contender(framework, "sums", name, 2, (), prefix)
        seconds = race(rows, options)
        apart = seconds["apart"]
        print(framework)
        for name, each in seconds.items():
            line = f"  {name:13} {spread(each)} s a step"
            if name != "apart" and not name.endswith("sums"):
                line += f", {spread(ratios(apart, each), '.0%')} of the speed apart"
            if sums := seconds.get(f"{name} sums"):
                hidden = [1 - (b - a) / s for a, b, s in zip(apart, each, sums, strict=True)]
                line += f", {spread(hidden, '.0%')} of the sums hidden"
            print(line, flush=True)


if __name__ == "__main__":
    main()
