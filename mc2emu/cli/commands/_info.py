"""mc2emu info"""

from __future__ import annotations

import platform
from importlib import metadata

from mc2emu._version import __version__
from mc2emu.algorithms import BUILTIN
from mc2emu.cli._output import print_fields, print_json
from mc2emu.cli.commands._options import JSON
from mc2emu.cli.launch._mpiexec import find_mpiexec
from mc2emu.formats._format import FORMAT_NAMES
from mc2emu.formats._kernel import kernel_path
from mc2emu.machines._files import BUILTIN_MACHINES
from mc2emu.runtime.transports._mpi import MpiSetupError, library


def info(as_json: bool = JSON) -> None:
    """Show versions, the MPI library, the kernel path in use, formats, algorithms and machines."""
    versions = {"mc2emu": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("numpy", "ml_dtypes", "mpi4py")}
    mpi: dict[str, str] = {}
    try:
        found = library()
        mpi |= {"name": f"{found.vendor} {found.version}", "library": str(found.path)}
        mpi["mpiexec"] = str(find_mpiexec())
    except MpiSetupError as error:
        mpi["problem"] = str(error)

    if as_json:
        algorithms = {name: algorithm.ops for name, algorithm in BUILTIN.items()}
        facts = {"versions": versions, "mpi": mpi, "kernel_path": kernel_path()}
        names = {"formats": FORMAT_NAMES, "algorithms": algorithms, "machines": [*BUILTIN_MACHINES]}
        print_json(facts | names)
        return
    print_fields(
        {
            **versions,
            **{f"MPI {key}": value for key, value in mpi.items()},
            "kernel path": kernel_path(),
            "KG formats": " ".join(name for name in FORMAT_NAMES if not name.startswith("mx")),
            "MX formats": " ".join(name for name in FORMAT_NAMES if name.startswith("mx")),
            "any other": "nvfp4, names such as uint6_fp16_g32 or int4_sr, and file.py:name",
            "algorithms": " ".join(BUILTIN),
            "machines": " ".join(BUILTIN_MACHINES),
        }
    )
