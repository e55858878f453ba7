"""Has torchft's tests of its Gloo group test Tutti's."""

import torchft.process_group
from tutti_ccl.torchft import ProcessGroupTutti

torchft.process_group.ProcessGroupGloo = ProcessGroupTutti
