"""The magics that start ranks, run cells on them and move variables."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import traitlets
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from nbdist.errors import UsageError
from nbdist.notebook.magics import status
from nbdist.notebook.magics.flags import Flags
from nbdist.notebook.session import Session
from nbdist.notebook.tracebacks import briefly
from nbdist.world import cells, options


def _option(text: str) -> Any:
    return traitlets.Any(None, help=text).tag(config=True)


@magics_class
class DistributedMagics(Magics):
    num_processes = _option("How many ranks to start.")
    gpus = _option("Which of the visible GPUs to use, as in '0,1'.")
    backend = _option("The process group's backend.")
    start_method = _option("auto, fork or spawn.")
    timeout = _option("The limit for a whole cell, as in 90 or '5m'.")
    collective_timeout = _option("How long a rank waits for a peer that is still computing.")
    check = _option("Whether collectives are checked.")
    check_finite = _option("Whether to find the first NaN or infinity that enters a collective.")
    count_branches = _option("Whether branches are counted, to tell where ranks parted.")
    log_dir = _option("A folder for one whole log file per rank.")
    cpu_affinity = _option("Whether each rank is pinned to the cores nearest its GPU.")
    attach = _option("The connection file for ranks that join from elsewhere.")
    host = _option("The address on which to wait for them.")

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._session = Session.of(shell)
        self._session.configured = lambda: {
            each.name: getattr(self, each.name) for each in dataclasses.fields(options.Options)
        }

    @cell_magic
    @briefly
    def distributed(self, line: str, cell: str) -> None:
        """%%distributed -n 2
        x = torch.ones(1)
        dist.all_reduce(x)

        Run the cell on the ranks, with every collective checked. The ranks start on first use, see what the
        notebook has defined, and keep their variables. Each has `rank`, `local_rank`, `world_size`, `device`,
        `torch` and `dist`.

        -n N                    How many ranks to start. Refused if a different number is running.
        --ranks 0,2-3           Run on these ranks only.
        --timeout T             Limit the cell: seconds, or 90s, 5m, 1h.
        --collective-timeout T  Limit a wait for a peer that is still computing.
        --no-check              Do not check collectives.
        --check-finite          Name the first rank to bring NaN or infinity into a collective.
        --no-count-branches     Do not count branches, which tell where ranks parted.

        On first use, the flags of %dist_init work here too.
        """
        flags = Flags("%%distributed").with_world_options()
        flags.add_argument("--ranks")
        self._run(flags.read(line), cell)

    @cell_magic
    @briefly
    def rank(self, line: str, cell: str) -> None:
        """%%rank 0
        print(loss)

        Run the cell on some ranks: `0`, `[0,1]` or `0,2-3`. Short for `%%distributed --ranks`, whose other
        flags it takes.
        """
        flags = Flags("%%rank").with_world_options()
        flags.add_argument("ranks")
        self._run(flags.read(line), cell)

    def _run(self, flags: dict[str, Any], cell: str) -> None:
        session = self._session
        ranks = options.parse_numbers(flags.pop("ranks")) if "ranks" in flags else None
        settings = session.settings(flags)
        prepared = cells.prepare(cell, f"Cell In[{session.execution_count}]", session.first_line_of(cell))
        if ranks and session.world is None:
            session.refuse_unknown_ranks(ranks, settings)
        session.ensure(flags, lasting=False)._run(prepared, ranks, settings)

    @line_magic
    @briefly
    def dist_init(self, line: str) -> None:
        """%dist_init -n 4 --timeout 5m

        Start ranks: by default one for each visible GPU, or two on the CPU.

        -n N                    How many.
        -g 0,1                  Which of the visible GPUs to use.
        --backend B             gloo, nccl, or another of torch's.
        --start-method M        auto, fork or spawn.
        --timeout T             Limit each cell: seconds, or 90s, 5m, 1h.
        --collective-timeout T  Limit a wait for a peer that is still computing.
        --no-check              Do not check collectives.
        --check-finite          Name the first rank to bring NaN or infinity into a collective.
        --no-count-branches     Do not count branches, which tell where ranks parted.
        --log-dir DIR           Keep one whole log file for each rank.
        --cpu-affinity          Pin each rank to the cores nearest its GPU.
        --attach FILE           Write FILE, and wait for ranks from `torchrun ... -m nbdist.join FILE`.
        --host ADDR             With --attach, listen on ADDR and not on loopback.

        Each can also be set as NBDIST_<OPTION> or with `%config DistributedMagics.<option> = ...`.
        """
        print(status.headline(self._session.ensure(Flags("%dist_init").with_world_options().read(line), lasting=True)))

    @line_magic
    @briefly
    def dist_reset(self, line: str) -> None:
        """%dist_reset

        Replace the ranks with fresh ones, which loses their variables. Flags of %dist_init change the options.
        """
        print(status.headline(self._session.reset(Flags("%dist_reset").with_world_options().read(line))))

    @line_magic
    @briefly
    def dist_status(self, line: str) -> None:
        """%dist_status

        Show each rank, and the backend, start method, devices and threads with the reason for each.
        """
        Flags("%dist_status").read(line)
        session = self._session
        print(status.describe(session.world, session.settings({})) if session.world else "No ranks are running.")

    @line_magic
    @briefly
    def dist_shutdown(self, line: str) -> None:
        """%dist_shutdown

        Stop the ranks, and turn %dist_mode off. Harmless when none run.
        """
        Flags("%dist_shutdown").read(line)
        print("The ranks have stopped." if self._session.world else "No ranks are running.")
        self._session.mode = False
        self._session.shutdown()

    @line_magic
    @briefly
    def dist_mode(self, line: str) -> None:
        """%dist_mode on

        While on, plain cells run on the ranks. A cell that holds a %dist_ magic stays in the kernel, so
        `%dist_mode off` always works.
        """
        flags = Flags("%dist_mode")
        flags.add_argument("state", nargs="?", choices=("on", "off"))
        if state := flags.read(line).get("state"):
            self._session.mode = state == "on"
        print(f"Plain cells run {'on the ranks' if self._session.mode else 'in the kernel'}.")

    @line_magic
    @briefly
    def dist_push(self, line: str) -> None:
        """%dist_push config weights

        Send the kernel's variables to the ranks. Needed only after a change in place: a name that is bound
        again is sent by itself.
        """
        names = line.partition("#")[0].replace(",", " ").split()
        if not names:
            raise UsageError("Name the variables to push, as in `%dist_push config weights`.")
        self._session.running().push(*names)

    @line_magic
    @no_var_expand
    @briefly
    def dist_pull(self, line: str) -> list[Any]:
        """losses = %dist_pull loss.item()

        Evaluate an expression on each rank, and return the values as a list by rank, with tensors on the CPU.
        `%dist_pull --ranks 0 EXPR` asks only some ranks. The list is never sent back unasked.
        """
        match = re.fullmatch(r"\s*(?:--ranks[ =]\s*(\[.*?\]|\S+)\s+)?(.*)", line, re.DOTALL)
        assert match
        if not match.group(2).strip():
            raise UsageError("Give an expression to pull, as in `values = %dist_pull loss.item()`.")
        return self._session.running().pull(match.group(2), ranks=match.group(1))

    @line_magic
    @briefly
    def dist_debug(self, line: str) -> None:
        """%dist_debug

        Open the last failure in the debugger, on every rank that it stopped, starting at the blamed one.
        Commands are pdb's, with `rank N`, `ranks` and `all CMD`.
        """
        Flags("%dist_debug").read(line)
        self._session.running()._debug()
