"""Every test sees four CPU devices, a cache of its own and seeded property tests."""

import os
from pathlib import Path

import hypothesis
import jax

jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("RNNJAX_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache" / "rnnjax"))

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")
