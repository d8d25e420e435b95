"""A worker extension for vLLM, whose methods `POST /collective_rpc` can call."""

import time


class Pacing:
    _pacing = None

    def pace(self, seconds):
        """Makes each step of the engine take this much longer, so that a test can act in mid-turn."""
        if self._pacing:
            self._pacing.remove()
        self._pacing = self.get_model().register_forward_pre_hook(lambda *_: time.sleep(float(seconds)))
