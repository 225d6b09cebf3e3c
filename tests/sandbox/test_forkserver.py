import os

import psutil
import pytest

from tests.court import court_for
from tests.models import wait_until
from tests.repos import ADD, RUN_ADD


@pytest.mark.no_gpu
def test_server_is_replaced_when_its_compiling_half_dies(tmp_path):
    with court_for(tmp_path, {"ops.py": ADD, "main.py": RUN_ADD}) as court:
        server = court.backend._server
        pid = server._process.pid
        (half,) = [each for each in psutil.Process(pid).children() if os.getpgid(each.pid) == pid]
        half.kill()
        wait_until(lambda: not server.alive)
        version = court.lab.fresh({})
        ((launch,),) = version.launches(court.site("add"), court.profile.device).values()
        version.close()
        assert launch.compiled.num_warps == 4
