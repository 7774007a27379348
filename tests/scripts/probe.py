"""Needs no framework. It notes what it was given, and then does what PROBE says."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

task = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {})
rank = int(os.environ.get("HOROVOD_RANK") or os.environ.get("RANK") or task["index"])
given = {"arguments": sys.argv[1:], "note": os.environ.get("NOTE"), "data": os.getenv("DDL_DATA")}
print("token:", os.environ.get("TOKEN"), len(os.environ.get("TOKEN", "")))
if os.environ.get("PROBE"):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
Path(f"outputs/given-{rank}.json").write_text(json.dumps(given))
if os.environ.get("PROBE") == "fail" and rank == 1:
    print("rank one gives up", file=sys.stderr)
    sys.exit(3)
if os.environ.get("PROBE"):
    time.sleep(600)
