import os

import pytest

pytest.register_assert_rewrite("jobs", "torch_jobs")

os.environ.update(TUTTI_INTERFACES="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TUTTI_TIMEOUT="120")
os.environ["TUTTI_TABLE"] = "off"
os.environ.pop("TUTTI_AS_GLOO", None)
