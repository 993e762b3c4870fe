"""The layers of one conversion, which end their steps together with those on other ranks.

Whether a collective starts must never depend on what one rank alone has done, such as evaluating
or skipping a layer. So a step is ended by the optimizer that owns the model's parameters, and
then for all its layers, whether they have run or not.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fp8ext._distributed import collectives
from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._native.threads import values_of

# The groups that communicate, in the order in which they came to, which is the same on all ranks.
ACTIVE: weakref.WeakValueDictionary[int, AmaxReductionGroup] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class AmaxReductionGroup:
    """The layers whose amaxes go into one all-reduce. Their scaling states join it themselves."""

    def __init__(
        self, model: nn.Module | None, process_group: ProcessGroup, description: Sequence[str]
    ) -> None:
        self.process_group = process_group
        self.description = description  # a line for each layer
        self.ran_backward = False  # on this rank, since the last step
        self.has_stepped = False
        self.is_suspended = False  # the ranks may take different numbers of steps
        self.gathers_in_fp8 = False  # the hooks of the model's parallel styles have been adjusted
        self.by_index: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._model = None if model is None else weakref.ref(model)
        self._has_optimizer = False
        self._checked: list[Sequence[ProcessGroup]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return AmaxReductionGroup, (None, None, self.description)  # no process group can be saved

    def __deepcopy__(self, memo: dict[int, Any]) -> AmaxReductionGroup:
        return AmaxReductionGroup(memo.get(id(self.model)), self.process_group, self.description)

    @property
    def model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    @property
    def members(self) -> list[Any]:
        """The layers' scaling states, in the same order on all ranks."""
        return [state for _, state in sorted(self.by_index.items()) if state.group is self]

    def activate(self) -> None:
        if self not in values_of(ACTIVE):
            ACTIVE[next(_numbers)] = self

    def check_ranks_agree(self, groups: Sequence[ProcessGroup], device: torch.device) -> None:
        """Raise on every rank if they converted different layers, or in different ways."""
        if groups not in self._checked:
            device = collectives.comm_device(groups[0], device)
            collectives.check_same_on_all_ranks("fp8ext.convert", self.description, groups, device)
            self._checked.append(groups)

    def has_any_of(self, param_ids: set[int]) -> bool:
        """Return whether the converted model has any of these parameters."""
        model = self.model
        return model is not None and any(id(param) in param_ids for param in model.parameters())

    def is_stepped_by(self, param_ids: set[int]) -> bool:
        """Return whether the step of an optimizer with these parameters ends that of the layers."""
        if self.has_any_of(param_ids):
            self._has_optimizer = True
            return True
        # No optimizer has shown itself for a frozen model, or one with master weights elsewhere.
        return self.ran_backward and not self._has_optimizer
