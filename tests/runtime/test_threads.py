import subprocess
import sys

# In a process of its own: forking pytest would copy whatever other tests have left running.
FORKING = """
import os
import numpy as np
from tensorgraft.transfer import TransferManager

transfers = TransferManager("cpu")

def round_trip():
    return transfers.from_device(transfers.to_device_async(np.arange(3)).result(20)).tolist()

round_trip()
if os.fork() == 0:
    print(round_trip(), flush=True)
    os._exit(0)
os.wait()
"""


def test_background_work_goes_on_in_a_forked_child():
    result = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, check=True)
    assert result.stdout == "[0, 1, 2]\n"
