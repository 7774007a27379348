"""ResNet-50 on the CPU in fp32: our whole loop, under Horovod, with metrics and a checkpoint.

Beside it, the plain loop (eager PyTorch, or Keras's fit) and a bare loop with our tuning.
"""

from turns import Contender, parser, race, ratios, spread


def main() -> None:
    options = parser(__doc__, batch=16, turns=9).parse_args()
    saving = ["--checkpoint-every", options.turns * options.steps // 2 + 3]  # once, in the middle
    for framework in options.frameworks:
        rows = {loop: Contender(framework, loop) for loop in ("plain", "bare")}
        seconds = race(rows | {"ours": Contender(framework, "ours", flags=saving)}, options)
        print(framework)
        for name, each in seconds.items():
            print(f"  {name:6} {spread([options.batch / one for one in each])} images/s")
        print(f"  ours / plain {spread(ratios(seconds['plain'], seconds['ours']))}")
        print(f"  ours / bare  {spread(ratios(seconds['bare'], seconds['ours']), '.3f')}")
        whole = sum(seconds["bare"]) / sum(seconds["ours"])
        print(f"  ours / bare  {whole:.3f} over all turns, the checkpoint's among them", flush=True)


if __name__ == "__main__":
    main()
