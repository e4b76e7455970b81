import os

# Parallel test workers share the cores, and OpenMP's idle threads would otherwise spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
