"""The CPU backend: C++ kernels, and the Python code that launches them.

Importing this package must not import MLX, because `library.preload_blas` has to run before MLX is loaded.
"""

import pkgutil

# An installed copy of the package is searched as well. The reason is given in mlx_spec/__init__.py.
__path__ = pkgutil.extend_path(__path__, __name__)
