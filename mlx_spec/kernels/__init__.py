"""The operations in which a model spends its time, and the backends that run them.

Each operation has a reference implementation in this folder, which uses only MLX's built-in operations and defines
what the operation computes. The `cpu` and `metal` packages replace these with custom kernels. Start at `backend.py`.
"""

import pkgutil

# An installed copy of the package is searched as well. The reason is given in mlx_spec/__init__.py.
__path__ = pkgutil.extend_path(__path__, __name__)
